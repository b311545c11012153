"""The command that turns other projects' files into recipes."""

import sys
from enum import Enum
from typing import Annotated

from typer import Argument, Option


class Kind(str, Enum):
    VLLM_RECIPE = "vllm-recipe"


def import_(
    kind: Annotated[Kind, Argument(help="The file's format.")],
    file: Annotated[str, Argument(help="A model file of vllm-project/recipes.")],
    hardware: Annotated[str, Option(metavar="ID", help="Such as h200, gb300 or mi325x.")],
    variant: Annotated[str, Option(metavar="NAME", help="The checkpoint, such as nvfp4.")] = "",
    strategy: Annotated[str, Option(metavar="NAME", help="Such as pd_cluster; by default the recommended one.")] = "",
    feature: Annotated[list[str] | None, Option(metavar="NAME[=MODE]", help="Turn a feature on.")] = None,
    without: Annotated[list[str] | None, Option(metavar="NAME", help="Turn a feature off.")] = None,
    nodes: Annotated[int | None, Option(min=1, max=16, help="Nodes for the worker, or for each pool.")] = None,
) -> None:
    """Print a recipe made from a model file of vLLM's recipe collection.

    \b
      srtslurm import vllm-recipe models/zai-org/GLM-5.2.yaml --hardware mi325x --feature spec_decoding > glm.yaml
    """
    from srtslurm.convert.vllm_choice import ImportOptions
    from srtslurm.convert.vllm_format import read
    from srtslurm.convert.vllm_recipe import convert

    imported = convert(read(file), ImportOptions(hardware, variant, strategy, feature or (), without or (), nodes))
    print(imported.text, end="")
    print(*imported.messages, sep="\n", file=sys.stderr)


COMMANDS = [import_]

"""Options that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

from srtslurm.recipe.findings import Finding

if TYPE_CHECKING:  # at run time it would load YAML for every command
    from srtslurm.recipe.edits import Edit

Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting in every point.")]
Unsets = Annotated[list[str] | None, Option("--unset", metavar="KEY", help="Remove a setting from every point.")]
Files = Annotated[list[str] | None, Option("--file", "-f", metavar="FILE", help="A recipe file, as srtctl takes it.")]
Defaults = Annotated[
    list[str] | None, Option("--defaults", metavar="FILE", help="Settings that go beneath each recipe's.")
]
MaxGpus = Annotated[int | None, Option("--max-gpus", min=1, metavar="N", help="Leave out points with more GPUs.")]
Local = Annotated[bool, Option("--local", help="Run on this machine, one job after another.")]
Simulate = Annotated[bool, Option("--simulate", help="Put the simulator in place of engines and containers.")]
Pack = Annotated[bool, Option("--pack", help="Let points of one size share a job and a model load.")]
NoPreflight = Annotated[bool, Option("--no-preflight", help="Skip the checks of paths, images and limits.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="RUN", help="A new folder for the run.")]


class _Placed(str):
    """An option's value, which knows its place on the command line."""

    place = 0


class OrderedCommand(TyperCommand):
    """Keeps the order in which --set and --unset were typed. The parser gathers each option's values apart."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)
        rest = super().parse_args(ctx, args)
        if ctx.params.get("sets") and ctx.params.get("unsets"):
            values = {name: [_Placed(text) for text in ctx.params[name]] for name in ("sets", "unsets")}
            waiting = {name: iter(texts) for name, texts in values.items()}
            _, _, order = self.make_parser(ctx).parse_args(typed)
            for place, option in enumerate(order):
                if option.name in waiting:
                    next(waiting[option.name]).place = place
            ctx.params.update(values)
        return rest


def typed_edits(sets: list[str] | None, unsets: list[str] | None) -> "list[Edit]":
    """The edits of a command line, in the order in which they were typed."""
    from srtslurm.recipe.edits import parse_set, parse_unset

    edits = [(text, parse_set(text)) for text in sets or ()] + [(text, parse_unset(text)) for text in unsets or ()]
    edits.sort(key=lambda each: getattr(each[0], "place", 0))
    return [edit for _, edit in edits]


def show_findings(findings: Iterable[Finding]) -> None:
    sys.stderr.write("".join(f"{finding}\n" for finding in findings))

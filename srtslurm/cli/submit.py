"""The command that submits a sweep."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from srtslurm import api
from srtslurm.benchmarks.pipeline import asks_for_evaluation
from srtslurm.cli import progress
from srtslurm.cli.extend import summarize
from srtslurm.cli.options import (
    Defaults,
    Local,
    MaxGpus,
    NoPreflight,
    Output,
    Pack,
    Sets,
    Simulate,
    Unsets,
    typed_edits,
)
from srtslurm.cli.terminal import print_data, print_message
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.recipe.edits import Edit, from_mapping

Tags = Annotated[str, typer.Option(metavar="A,B", help="Labels to keep with the run.")]
SetupScript = Annotated[str, typer.Option(metavar="NAME", help="A script in configs/ to run ahead of each worker.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the jobs end; exit 1 if a point failed.")]


def submit(
    files: Annotated[list[str], typer.Argument(metavar="FILE[:SELECTOR]", help="Recipe files.")],
    sets: Sets = None,
    unsets: Unsets = None,
    defaults: Defaults = None,
    max_gpus: MaxGpus = None,
    local: Local = False,
    simulate: Simulate = False,
    pack: Pack = False,
    wait: Wait = False,
    output: Output = None,
    extend: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Add to this run, measuring only what it lacks.")
    ] = None,
    hold_on_failure: Annotated[
        float,
        typer.Option(metavar="MINUTES", min=0, max=10080, help="Keep a failed point's nodes, for `srtslurm shell`."),
    ] = 0,
    server: Annotated[
        str, typer.Option(metavar="URL|RUN", help="Run only the benchmark, against a server that is already up.")
    ] = "",
    tags: Tags = "",
    setup_script: SetupScript = "",
    no_preflight: NoPreflight = False,
) -> None:
    """Check every point, freeze the run, submit its jobs, and print its folder.

    \b
      srtslurm submit configs/gb300-fp4-glm5-8k1k.yaml --local --simulate
      srtslurm submit 'sweep.yaml:*lowlat' --set benchmark.isl=4096 --pack --wait
      srtslurm submit sweep.yaml --extend outputs/sweep-20270101-120000
    """
    if extend and output:
        raise typer.BadParameter("--extend adds to a run where it is; drop --output")
    if asks_for_evaluation(os.environ):
        print_message("warning: only `apply` reads RUN_EVAL and EVAL_ONLY; here the recipe runs as it is written")
    edits = all_edits(sets, unsets, setup_script)
    options = BatchOptions(split_tags(tags), hold_on_failure_s=60 * hold_on_failure)
    with _without_collecting():
        sweep = api.plan_edited(
            files, edits, local=local, simulate=simulate, server=server, defaults=defaults or (), max_gpus=max_gpus
        )
        run = api.freeze(sweep, output, options, extend=extend, pack=pack, preflight=not no_preflight)
    progress.show_warnings(run)
    if run.growth:
        print_message(summarize(run.growth))
    print_data(str(run.path))
    raise typer.Exit(0 if progress.drive(run, submit=True, wait=wait) else 1)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A large sweep is millions of objects that all stay, and the collector would search them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def all_edits(sets: list[str] | None, unsets: list[str] | None, setup_script: str) -> list[Edit]:
    edits = typed_edits(sets, unsets)
    if setup_script:
        edits += from_mapping({"setup_script": setup_script})
    return edits


def split_tags(tags: str) -> list[str]:
    return [tag.strip() for tag in tags.split(",") if tag.strip()]


COMMANDS = [submit]

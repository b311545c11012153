"""`submit`, and `apply`, its twin for pipelines that were written for srtctl."""

import os
from pathlib import Path
from typing import Annotated

import typer

from srtslurm import api
from srtslurm.cli import progress
from srtslurm.cli.options import Local, NoPreflight, Output, Pack, Sets, Simulate, Unsets, typed_edits
from srtslurm.cli.terminal import print_data, print_message
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.recipe.edits import Edit, from_mapping
from srtslurm.site.site import load_cluster

Tags = Annotated[str, typer.Option(metavar="A,B", help="Labels to keep with the run.")]
SetupScript = Annotated[str, typer.Option(metavar="NAME", help="A script in configs/ to run ahead of each worker.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the jobs end; exit 1 if a point failed.")]


def submit(
    files: Annotated[list[str], typer.Argument(metavar="FILE[:SELECTOR]", help="Recipe files.")],
    sets: Sets = None,
    unsets: Unsets = None,
    local: Local = False,
    simulate: Simulate = False,
    pack: Pack = False,
    wait: Wait = False,
    output: Output = None,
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
    """
    edits = _edits(sets, unsets, setup_script)
    sweep = api.plan_edited(files, edits, local=local, simulate=simulate, server=server)
    run = api.freeze(sweep, output, BatchOptions(_split_tags(tags)), pack=pack, preflight=not no_preflight)
    progress.show_warnings(run)
    print_data(str(run.path))
    raise typer.Exit(0 if progress.drive(run, submit=True, wait=wait) else 1)


def apply(
    file: Annotated[str, typer.Option("--file", "--config", "-f", metavar="FILE[:SELECTOR]", help="The recipe.")],
    sets: Sets = None,
    unsets: Unsets = None,
    simulate: Simulate = False,
    wait: Wait = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="In place of outputs/.")] = None,
    tags: Tags = "",
    setup_script: SetupScript = "",
    no_preflight: NoPreflight = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,  # we never ask
) -> None:
    """Submit as `srtctl apply` does: print `Job <id>`, and keep the log and results in outputs/<id>/logs/.

    \b
      srtslurm apply -f recipe.yaml --tags gb300,nightly
    """
    cluster = load_cluster()
    if output:
        cluster = cluster.model_copy(update={"output_dir": str(output)})
    sweep = api.plan_edited([file], _edits(sets, unsets, setup_script), cluster=cluster, simulate=simulate)
    title = os.environ.get("RUNNER_NAME", "")  # CI runners cancel their leftovers by this name
    options = BatchOptions(_split_tags(tags), title, links=True)
    run = api.freeze(sweep, None, options, pack=False, preflight=not no_preflight)
    progress.show_warnings(run)
    print_message(f"Run: {run.path}")

    def announce(name: str, job_id: str) -> None:
        print_data(f"Job {job_id} submitted: {name}")

    raise typer.Exit(0 if progress.drive(run, submit=True, wait=wait, on_submit=announce) else 1)


def _edits(sets: list[str] | None, unsets: list[str] | None, setup_script: str) -> list[Edit]:
    edits = typed_edits(sets, unsets)
    if setup_script:
        edits += from_mapping({"setup_script": setup_script})
    return edits


def _split_tags(tags: str) -> list[str]:
    return [tag.strip() for tag in tags.split(",") if tag.strip()]


COMMANDS = [submit, apply]

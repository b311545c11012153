"""`submit`, and `apply`, its twin for pipelines that were written for srtctl."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.checks import load_points
from srtslurm.cli.options import Local, Pack, Sets, Simulate, Unsets
from srtslurm.jobs import bundle, display, doctor, slurm
from srtslurm.jobs.status import Run
from srtslurm.planning.records import PlannedPoint
from srtslurm.recipe import load_cluster
from srtslurm.recipe.cluster import Cluster

Tags = Annotated[str, typer.Option(metavar="A,B", help="Labels to keep with the run.")]
SetupScript = Annotated[str, typer.Option(metavar="NAME", help="A script in configs/ to run ahead of each worker.")]
NoPreflight = Annotated[bool, typer.Option("--no-preflight", help="Skip the checks of paths, images and limits.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the jobs end; exit 1 if a point failed.")]


def submit(
    files: Annotated[list[str], typer.Argument(metavar="FILE[:SELECTOR]...")],
    sets: Sets = None,
    unsets: Unsets = None,
    local: Local = False,
    simulate: Simulate = False,
    pack: Pack = False,
    wait: Wait = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="RUN", help="A new folder.")] = None,
    tags: Tags = "",
    setup_script: SetupScript = "",
    no_preflight: NoPreflight = False,
) -> None:
    """Check every point, freeze the run, submit its jobs, and print its folder.

    Example: srtslurm submit configs/gb300-fp4-glm5-8k1k.yaml --local --simulate
    """
    points, cluster = _checked(files, sets, unsets, setup_script, local, simulate, pack, no_preflight)
    path = output or bundle.default_path(points, cluster)
    folder = bundle.write(path, points, cluster, local=local, pack=pack, tags=_tags(tags))
    print(folder.path, flush=True)
    raise typer.Exit(0 if display.drive(Run(folder), submit=True, wait=wait) else 1)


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

    Example: srtslurm apply -f recipe.yaml --tags gb300,nightly
    """
    points, cluster = _checked([file], sets, unsets, setup_script, False, simulate, False, no_preflight)
    if output:
        cluster = cluster.model_copy(update={"output_dir": str(output)})
    title = os.environ.get("RUNNER_NAME", "")  # CI runners cancel their leftovers by this name
    path = bundle.default_path(points, cluster)
    folder = bundle.write(path, points, cluster, tags=_tags(tags), title=title, links=True)
    display.say(f"Run: {folder.path}")

    def announce(name: str, job_id: str) -> None:
        print(f"Job {job_id} submitted: {name}", flush=True)

    raise typer.Exit(0 if display.drive(Run(folder), submit=True, wait=wait, announce=announce) else 1)


def _checked(
    files: list[str],
    sets: list[str] | None,
    unsets: list[str] | None,
    setup_script: str,
    local: bool,
    simulate: bool,
    pack: bool,
    no_preflight: bool,
) -> tuple[list[PlannedPoint], Cluster]:
    cluster = load_cluster()
    edits = [*(sets or []), *([f"setup_script={json.dumps(setup_script)}"] if setup_script else [])]
    points = load_points(files, cluster, sets=edits, unsets=unsets or [], simulate=simulate, local=local)
    if not local:
        slurm.require()
    doctor.preflight(points, cluster, local=local, pack=pack, skip=no_preflight or not cluster.preflight)
    return points, cluster


def _tags(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]


COMMANDS = [submit, apply]

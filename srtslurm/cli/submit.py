"""`submit`, and `apply`, its twin for pipelines that were written for srtctl."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.cli.options import Local, NoPreflight, Output, Pack, Sets, Simulate, Unsets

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
    from srtslurm.jobs import display
    from srtslurm.jobs.submission import Request
    from srtslurm.site.site import load_cluster

    cluster, edits = load_cluster(), _edits(sets, setup_script)
    request = Request(files, edits, unsets or (), local, simulate, pack, server, not no_preflight, output, tags)
    run = request.freeze(request.points(cluster), cluster)
    display.tell(str(run.folder.path))
    raise typer.Exit(0 if display.drive(run, submit=True, wait=wait) else 1)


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
    from srtslurm.jobs import display
    from srtslurm.jobs.submission import Request
    from srtslurm.site.site import load_cluster

    cluster = load_cluster().model_copy(update={"output_dir": str(output)} if output else {})
    request = Request(
        [file],
        _edits(sets, setup_script),
        unsets or (),
        simulate=simulate,
        preflight=not no_preflight,
        tags=tags,
        title=os.environ.get("RUNNER_NAME", ""),  # CI runners cancel their leftovers by this name
        links=True,
    )
    run = request.freeze(request.points(cluster), cluster)
    display.say(f"Run: {run.folder.path}")

    def announce(name: str, job_id: str) -> None:
        display.tell(f"Job {job_id} submitted: {name}")

    raise typer.Exit(0 if display.drive(run, submit=True, wait=wait, announce=announce) else 1)


def _edits(sets: list[str] | None, setup_script: str) -> list[str]:
    return [*(sets or []), *([f"setup_script={json.dumps(setup_script)}"] if setup_script else [])]


COMMANDS = [submit, apply]

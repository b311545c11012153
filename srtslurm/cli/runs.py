"""Commands on a run that exists: status, logs, wait, cancel and resume."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.jobs import control, display, slurm
from srtslurm.jobs.status import Run
from srtslurm.text import inert, table

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that submit printed, or one point's.")]


def status(
    path: RunPath, as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per point.")] = False
) -> None:
    """Show each point's state, and for a failure its step, node, first error and likely fix. Exit 1 if there is one.

    \b
      srtslurm status outputs/sweep-20270101-120000
    """
    run = Run.open(path)
    jobs = run.survey()
    points = display.points_of(jobs)
    if as_json:
        for name, point in points.items():
            print(json.dumps({"name": name, **dataclasses.asdict(point)}))
    else:
        rows = [(name, point.job_id, point.status, point.detail) for name, point in points.items()]
        print(table([("point", "job", "status", ""), *rows]), *map(inert, display.problems(points)), sep="\n")
        display.say(display.summary(run, jobs))
    well = all(point.status in ("ok", "pending", "queued", "running") for point in points.values())
    raise typer.Exit(0 if well else 1)


def logs(
    path: RunPath,
    point: Annotated[str, typer.Argument(help="A point's name, part of it, or a glob.")] = "",
    step: Annotated[str, typer.Argument(help="The same for a step.")] = "",
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How much of each log's end to show.")] = 40,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the jobs end.")] = False,
) -> None:
    """Show the end of each job's log and of the step that failed, or of the steps that you name.

    \b
      srtslurm logs outputs/sweep-20270101-120000 '*' decode -f
    """
    from srtslurm.jobs.logs import show

    show(Run.open(path), point, step, lines, follow)


def wait(path: RunPath) -> None:
    """Show progress until the run's jobs end. Exit 0 only if every point is ok.

    \b
      srtslurm wait outputs/sweep-20270101-120000 && srtslurm results outputs/sweep-20270101-120000
    """
    raise typer.Exit(0 if display.drive(Run.open(path), submit=False, wait=True) else 1)


def cancel(path: RunPath) -> None:
    """Stop the run's jobs, keeping what they have measured.

    \b
      srtslurm cancel outputs/sweep-20270101-120000
    """
    cancelled, left = control.cancel(Run.open(path))
    display.say(f"Cancelled {', '.join(cancelled)}" if cancelled else "Nothing was running")
    if left:
        display.say(f"Not yet stopped: {', '.join(left)}")
        raise typer.Exit(1)


def resume(
    path: RunPath, wait: Annotated[bool, typer.Option("--wait", help="Show progress until the jobs end.")] = False
) -> None:
    """Run the measurements that are missing, from the frozen recipes. Jobs that are still alive are left alone.

    \b
      srtslurm resume outputs/sweep-20270101-120000 --wait
    """
    run = Run.open(path)
    if not run.local:
        slurm.require()
    again = control.resume(run)
    if not again:
        display.say("Nothing to submit: each job is complete, queued or running")
    raise typer.Exit(0 if display.drive(run, submit=bool(again), wait=wait) else 1)


COMMANDS = [status, logs, wait, cancel, resume]

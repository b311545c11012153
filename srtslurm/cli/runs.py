"""Commands on a run that exists: status, logs, wait, cancel and resume."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.api import Run
from srtslurm.cli import progress
from srtslurm.cli.terminal import print_message
from srtslurm.rundir.status import Status
from srtslurm.text import table

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that submit printed, or one point's.")]


def status(
    path: RunPath, as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per point.")] = False
) -> None:
    """Show each point's state, and for a failure its step, node, first error and likely fix. Exit 1 if there is one.

    \b
      srtslurm status outputs/sweep-20270101-120000
    """
    run = Run(path)
    points = run.status()
    progress.show_damage(run)
    if as_json:
        for name, point in points.items():
            print(json.dumps({"name": name, **dataclasses.asdict(point)}))
    else:
        rows = [(name, point.job_id, str(point.status), point.detail) for name, point in points.items()]
        print(table([("point", "job", "status", ""), *rows]), *progress.describe_problems(points), sep="\n")
        print_message(progress.summarize(run, points))
    healthy = (Status.OK, Status.PENDING, Status.QUEUED, Status.RUNNING)
    raise typer.Exit(0 if all(point.status in healthy or point.replaced for point in points.values()) else 1)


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
    from srtslurm.cli.logs import show

    show(Run(path).tracker(), point, step, lines, follow)


def wait(path: RunPath) -> None:
    """Show progress until the run's jobs end. Exit 0 only if every point is ok.

    \b
      srtslurm wait outputs/sweep-20270101-120000 && srtslurm results outputs/sweep-20270101-120000
    """
    raise typer.Exit(0 if progress.drive(Run(path), submit=False, wait=True) else 1)


def cancel(path: RunPath) -> None:
    """Stop the run's jobs, keeping what they have measured.

    \b
      srtslurm cancel outputs/sweep-20270101-120000
    """
    run = Run(path)
    cancellation = run.cancel()
    progress.show_damage(run)
    if cancellation.cancelled:
        print_message(f"Cancelled {', '.join(cancellation.cancelled)}")
    elif not cancellation.still_running:
        print_message("Nothing was running")
    if cancellation.still_running:
        print_message(f"Not yet stopped: {', '.join(cancellation.still_running)}")
        raise typer.Exit(1)


def resume(
    path: RunPath, wait: Annotated[bool, typer.Option("--wait", help="Show progress until the jobs end.")] = False
) -> None:
    """Run the measurements that are missing, from the frozen recipes. Jobs that are still alive are left alone.

    \b
      srtslurm resume outputs/sweep-20270101-120000 --wait
    """
    run = Run(path)
    again = run.request_missing()
    progress.show_damage(run)
    if not again and not run.is_search:
        print_message("Nothing to submit: each job is complete, queued or running")
    raise typer.Exit(0 if progress.drive(run, submit=bool(again) or run.is_search, wait=wait) else 1)


COMMANDS = [status, logs, wait, cancel, resume]

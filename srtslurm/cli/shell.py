"""The command that opens a shell where a step runs."""

import os
from typing import Annotated

import typer

from srtslurm.api import Run
from srtslurm.cli.logs import matching
from srtslurm.cli.runs import RunPath
from srtslurm.cli.terminal import print_message
from srtslurm.errors import UserError, did_you_mean
from srtslurm.jobs.status import PointStatus
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import read_state
from srtslurm.rundir.status import Status


def shell(
    path: RunPath,
    point: Annotated[str, typer.Argument(help="A point's name, or enough of it.")],
    step: Annotated[str, typer.Argument(help="The same for a step; by default the one that failed, or a worker.")] = "",
    command: Annotated[
        str, typer.Option("--command", "-c", metavar="TEXT", help="Run this in the shell, and exit with its status.")
    ] = "",
) -> None:
    """Open a shell on a live step's node, in its container and with its variables.

    \b
      srtslurm shell outputs/sweep-20270101-120000 1p3d decode-0
    """
    run = Run(path)
    points = run.status()
    name = _only("point", point, list(points))
    status = points[name]
    if status.status is not Status.RUNNING and not status.held:
        hint = "; `submit --hold-on-failure MINUTES` keeps a failed point's nodes" if status.status.ended else ""
        raise UserError(f"{name} is {status.status}, and a shell needs its job to be running{hint}")
    folder = run.tracker().folder.point(name)
    suffix = folder.shell_script("").name
    steps = [each.name.removesuffix(suffix) for each in folder.scripts.glob(f"*{suffix}")]
    if not steps:
        raise UserError(f"{name} has no step to enter: none has started yet, or an earlier release submitted it")
    chosen = _only("step", step, steps) if step else _default_step(folder, status, steps)
    if not command:
        print_message(f"Entering {chosen} of {name}. {folder.script(chosen)} runs the step again.")
    arguments = ["sh", "-c", command] if command else []
    os.execvp("bash", ["bash", str(folder.shell_script(chosen)), *arguments])


def _only(kind: str, pattern: str, names: list[str]) -> str:
    found = matching(pattern, names)
    if not found:
        raise UserError(f"no {kind} matches {pattern!r}; {did_you_mean(pattern, names)}")
    if len(found) > 1:
        raise UserError(f"{pattern!r} matches {len(found)} {kind}s; name one of: {', '.join(found[:20])}")
    return found[0]


def _default_step(folder: PointDir, status: PointStatus, steps: list[str]) -> str:
    if status.failure and status.failure.step in steps:
        return status.failure.step
    state = read_state(folder)
    roles = {name: step.role for name, step in state.steps.items()} if state else {}
    workers = [name for name in steps if roles.get(name) in ("decode", "agg")]
    return min(workers or steps)


COMMANDS = [shell]

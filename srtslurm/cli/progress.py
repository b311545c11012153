"""A run's state in words, and seeing a run through from a terminal."""

import os
import shlex
import signal
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from srtslurm.api import Run
from srtslurm.cli.terminal import print_message
from srtslurm.errors import UserError
from srtslurm.jobs.launch import OnSubmit
from srtslurm.jobs.status import PointStatus
from srtslurm.rundir.status import Status
from srtslurm.text import inert

# Short of a new status, a point's progress is shown no more often than this.
TERMINAL_INTERVAL_S = 5
LOG_INTERVAL_S = 300


def describe_problems(points: Mapping[str, PointStatus]) -> Iterator[str]:
    for name, point in points.items():
        if point.replaced:
            continue
        if point.failure:
            where = " on ".join(filter(None, [point.failure.step, point.failure.node]))
            yield inert(": ".join(filter(None, [name, where, point.failure.error])))
            if point.failure.fix:
                yield inert(f"  fix: {point.failure.fix}")
        if point.held:
            yield f"  `srtslurm shell RUN {shlex.quote(inert(name))} STEP` opens a shell where it failed"
        for mismatch in point.mismatches:
            yield inert(f"{name}: differs from the recipe's identity: {mismatch}")


def describe(point: PointStatus) -> str:
    if point.detail:
        return inert(f"{point.status} ({point.detail})")
    return str(point.status)


def summarize(run: Run, points: Mapping[str, PointStatus]) -> str:
    counts = Counter("replaced" if point.replaced else point.status.value for point in points.values())
    text = ", ".join(f"{count} {status}" for status, count in counts.items())
    if run.simulated:
        text += " (simulated)"
    if run.dry_run:
        return f"{text}; this is a dry run's output, and nothing was submitted"
    if not run.is_search and any(point.resumable for point in points.values()):
        return f"{text}; {command(run, 'resume')} runs what is missing"
    return text


def command(run: Run, name: str) -> str:
    return f"`srtslurm {name} {shlex.quote(str(run.path))}`"


def show_warnings(run: Run) -> None:
    if run.warnings:
        print_message("\n".join(run.warnings))


def show_damage(run: Run) -> None:
    for error in run.damaged:
        print_message(inert(f"warning: {error}"))


def announce(name: str, job_id: str) -> None:
    if job_id.isdecimal():  # a local job shows in the progress at once
        print_message(f"Submitted {name} as job {job_id}")


def interrupt_on_termination() -> None:
    """Treat being told to end, or losing the terminal, like Ctrl-C."""
    for kind in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(kind) != signal.SIG_IGN:  # as under nohup
            signal.signal(kind, signal.default_int_handler)


def drive(run: Run, *, submit: bool, wait: bool, on_submit: OnSubmit = announce) -> bool:
    """Submit what is due, or wait, or both, and return whether all went well. Local jobs that we start end with us."""
    owns_jobs = submit and run.local
    interrupt_on_termination()
    try:
        held = 0
        if submit and not run.local:
            held = run.submit_due(on_submit)
        if wait or owns_jobs:
            return _watch(run, on_submit)
        if held:
            print_message(
                f"{held} more are held back by max_queued_jobs; {command(run, 'wait')} submits them as room appears"
            )
        return True
    except KeyboardInterrupt:
        if owns_jobs:
            print_message("Stopping")
            run.cancel()
            print_message(f"Stopped; {command(run, 'resume')} continues")
        else:
            print_message(f"Interrupted. Submitted jobs keep running: {command(run, 'cancel')} stops them")
            print_message(f"{command(run, 'resume')} submits any that are missing")
        return False
    except (UserError, OSError) as error:
        if not submit or not run.path.exists():
            raise
        raise UserError(
            f"{error}\nSubmitted jobs keep running; then {command(run, 'resume')} submits the rest"
        ) from None


def _watch(run: Run, on_submit: OnSubmit) -> bool:
    progress = _ProgressLines(run.local)
    ok = run.wait(progress.show, on_submit)
    show_damage(run)
    if run.is_search:
        from srtslurm.cli.tune import show_answers

        show_answers(run.path)
    else:
        print_message("\n".join([*describe_problems(progress.points), summarize(run, progress.points)]))
    return ok


class _ProgressLines:
    """A line for each change of status, and now and then one for a point's progress."""

    def __init__(self, local: bool) -> None:
        self.points: dict[str, PointStatus] = {}
        self._not_shown = (Status.PENDING, Status.QUEUED) if local else (Status.PENDING,)
        self._interval_s = TERMINAL_INTERVAL_S if os.isatty(2) else LOG_INTERVAL_S
        self._shown: dict[str, PointStatus] = {}
        self._shown_at: dict[str, float] = {}

    def show(self, points: dict[str, PointStatus]) -> None:
        self.points = points
        done = sum(point.status.ended for point in points.values())
        for name, point in points.items():
            if not point.replaced and point.status not in self._not_shown and self._is_news(name, point):
                print_message(f"{time.strftime('%H:%M:%S')} [{done}/{len(points)}] {name}: {describe(point)}")
                if point.held or point.status is Status.QUEUED:  # these wait for the user, not for the end
                    for line in describe_problems({name: point}):
                        print_message(line)
                self._shown[name] = point
                self._shown_at[name] = time.monotonic()

    def _is_news(self, name: str, point: PointStatus) -> bool:
        shown = self._shown.get(name)
        if (
            shown is None
            or shown.status is not point.status
            or shown.failure != point.failure
            or shown.held != point.held
        ):
            return True
        return shown.detail != point.detail and time.monotonic() - self._shown_at[name] > self._interval_s

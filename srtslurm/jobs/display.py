"""A run's state in words, and seeing a run through from a terminal."""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator

from srtslurm.errors import UserError
from srtslurm.jobs import control
from srtslurm.jobs.status import JobStatus, PointStatus, Run

# Short of a new status, a point's progress is told no more often than this.
TERMINAL_EVERY_S, LOG_EVERY_S = 5, 300


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone, and the clean-up must go on
        print(text, file=sys.stderr, flush=True)


def tell(text: str) -> None:
    """For data. That nobody reads it any more, as after `| head`, must not stop a submission half way."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def points_of(jobs: dict[str, JobStatus]) -> dict[str, PointStatus]:
    return {name: point for job in jobs.values() for name, point in job.points.items()}


def problems(points: dict[str, PointStatus]) -> Iterator[str]:
    for name, point in points.items():
        if failure := point.failure:
            where = " on ".join(filter(None, [failure.get("step"), failure.get("node")]))
            yield ": ".join(filter(None, [name, where, failure.get("error")]))
            if failure.get("fix"):
                yield f"  fix: {failure['fix']}"
        for mismatch in point.mismatches:
            yield f"{name}: differs from the recipe's identity: {mismatch}"


def summary(run: Run, jobs: dict[str, JobStatus]) -> str:
    counts = Counter(point.status for point in points_of(jobs).values())
    text = ", ".join(f"{count} {status}" for status, count in counts.items())
    text += " (simulated)" if run.manifest["simulated"] else ""
    if run.manifest["dry_run"]:
        return f"{text}; this is a dry run's output, and nothing was submitted"
    missing = any(not job.ok and not job.active for job in jobs.values())
    return f"{text}; {command(run, 'resume')} runs what is missing" if missing else text


def command(run: Run, name: str) -> str:
    return f"`srtslurm {name} {shlex.quote(str(run.folder.path))}`"


def announce(name: str, job_id: str) -> None:
    if job_id.isdecimal():  # a local job shows in the progress at once
        say(f"Submitted {name} as job {job_id}")


def drive(run: Run, *, submit: bool, wait: bool, announce: control.Announce = announce) -> bool:
    """Submit what is due, or wait, or both. False if something went wrong. Local jobs that we start end with us."""
    owner = submit and run.local
    for kind in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(kind) != signal.SIG_IGN:  # as under nohup
            signal.signal(kind, signal.default_int_handler)
    try:
        held = control.submit_due(run, announce) if submit and not run.local else 0
        if wait or owner:
            return _watch(run, announce)
        if held:
            say(f"{held} more are held back by max_queued_jobs; {command(run, 'wait')} submits them as room appears")
        return True
    except KeyboardInterrupt:
        if owner:
            say("Stopping")
            control.cancel(run)
            say(f"Stopped; {command(run, 'resume')} continues")
        else:
            say(f"Interrupted. Submitted jobs keep running: {command(run, 'cancel')} stops them")
            say(f"{command(run, 'resume')} submits any that are missing")
        return False
    except (UserError, OSError) as error:
        raise UserError(
            f"{error}\nSubmitted jobs keep running; then {command(run, 'resume')} submits the rest"
        ) from None


def _watch(run: Run, announce: control.Announce) -> bool:
    shown: dict[str, tuple[PointStatus, float]] = {}
    every_s = TERMINAL_EVERY_S if os.isatty(2) else LOG_EVERY_S
    for jobs in control.follow(run, announce):
        points = points_of(jobs)
        done = sum(point.status not in ("pending", "queued", "running", "unknown") for point in points.values())
        for name, point in points.items():
            before, since = shown.get(name, (PointStatus(""), 0))
            news = point.status != before.status or (point != before and time.monotonic() - since > every_s)
            if news and point.status != "pending" and not (run.local and point.status == "queued"):
                detail = f" ({point.detail})" if point.detail else ""
                say(f"{time.strftime('%H:%M:%S')} [{done}/{len(points)}] {name}: {point.status}{detail}")
                shown[name] = point, time.monotonic()
    say("\n".join([*problems(points), summary(run, jobs)]))
    return all(job.ok for job in jobs.values())

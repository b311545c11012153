"""Showing a run's logs, as `tail` would."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from srtslurm.cli.terminal import print_message
from srtslurm.errors import UserError, did_you_mean
from srtslurm.jobs import control
from srtslurm.jobs.status import JobStatus, Tracker, points_of, tail
from srtslurm.rundir.layout import RunDir


def show(tracker: Tracker, point: str, step: str, lines: int, follow: bool) -> None:
    names = [name for job in tracker.jobs for name in tracker.members[job]]
    chosen = matching(point or "*", names)
    if not chosen:
        raise UserError(f"no point matches {point!r}; {did_you_mean(point, names)}")
    wanted = set(chosen)
    tracker = Tracker(tracker.run, [job for job in tracker.jobs if wanted.intersection(tracker.members[job])])
    run = tracker.folder
    polls = control.follow(tracker, submit=False) if follow else [tracker.poll()]
    offsets: dict[Path, int] = {}
    last = None
    for jobs in polls:
        for path in _paths(run, jobs, chosen, step):
            text = _unseen(path, offsets, lines)
            if not text:
                continue
            if path != last:
                print(f"==> {path.relative_to(run.path)} <==")
            print(text, end="", flush=True)
            last = path
    if not offsets:
        steps = {path.stem for name in chosen for path in run.point(name).logs.glob("*.log")}
        if step and steps:
            raise UserError(f"no step matches {step!r}; {did_you_mean(step, steps)}")
        print_message("No logs yet: no job has started")


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a pattern means: a whole name, a glob, or part of a name."""
    names = sorted(names)
    if pattern in names:
        return [pattern]
    if re.search(r"[*?[]", pattern):
        return fnmatch.filter(names, pattern)
    return [name for name in names if pattern in name]


def _paths(run: RunDir, jobs: dict[str, JobStatus], chosen: list[str], step: str) -> list[Path]:
    paths = []
    if not step:
        paths += [run.job(name).log(job.submission.job_id) for name, job in jobs.items()]
    points = points_of(jobs)
    for name in chosen:
        logs = {path.stem: path for path in run.point(name).logs.glob("*.log")}
        failure = points[name].failure
        if step:
            paths += [logs[each] for each in matching(step, logs)]
        elif failure and failure.step in logs:
            paths.append(logs[failure.step])
    return paths


def _unseen(path: Path, offsets: dict[Path, int], lines: int) -> str:
    """The end of a log at first, and from then on the whole lines that it has gained."""
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return ""
    if offsets.get(path, size + 1) > size:  # new, or begun again by another attempt
        offsets[path] = size
        return "".join(f"{line}\n" for line in tail(path, lines))
    with path.open("rb") as file:
        file.seek(offsets[path])
        gained = file.read()
    whole = gained[: gained.rfind(b"\n") + 1]
    offsets[path] += len(whole)
    return whole.decode(errors="replace")

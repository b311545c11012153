"""Showing a run's logs, as `tail` would."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from srtslurm.errors import UserError, did_you_mean
from srtslurm.jobs import control
from srtslurm.jobs.display import points_of, say
from srtslurm.jobs.status import JobStatus, Run, tail


def show(run: Run, point: str, step: str, lines: int, follow: bool) -> None:
    names = [name for job in run.jobs for name in run.members[job]]
    chosen = _matching(point or "*", names)
    if not chosen:
        raise UserError(f"no point matches {point!r}; {did_you_mean(point, names)}")
    run.jobs = [job for job in run.jobs if not set(run.members[job]).isdisjoint(chosen)]
    offsets: dict[Path, int] = {}
    last = None
    for jobs in control.follow(run, None) if follow else [run.survey()]:
        for path in _paths(run, jobs, chosen, step):
            if text := _unseen(path, offsets, lines):
                heading = f"==> {path.relative_to(run.folder.path)} <==\n" if path != last else ""
                print(heading + text, end="", flush=True)
                last = path
    if not offsets:
        steps = {path.stem for name in chosen for path in run.folder.point(name).logs.glob("*.log")}
        if step and steps:
            raise UserError(f"no step matches {step!r}; {did_you_mean(step, steps)}")
        say("No logs yet: no job has started")


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    names = sorted(names)
    if pattern in names:
        return [pattern]
    return fnmatch.filter(names, pattern if re.search(r"[*?[]", pattern) else f"*{pattern}*")


def _paths(run: Run, jobs: dict[str, JobStatus], chosen: list[str], step: str) -> list[Path]:
    paths = [] if step else [run.folder.job(name).log(job.submission.job_id) for name, job in jobs.items()]
    points = points_of(jobs)
    for name in chosen:
        logs = {path.stem: path for path in run.folder.point(name).logs.glob("*.log")}
        failed = {(points[name].failure or {}).get("step", "")} & logs.keys()
        paths += [logs[each] for each in (_matching(step, logs) if step else failed)]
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

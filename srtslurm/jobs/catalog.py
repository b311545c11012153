"""The runs under a folder, each in a line."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs.status import PointStatus, Tracker, points_of
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.points import StoredPoint, read_point, read_state
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.runs import is_run, read_run
from srtslurm.rundir.status import Status

_DEEPEST = 4  # folders below the one that is searched, which may be a whole home


@dataclass(frozen=True)
class RunSummary:
    path: Path
    state: str
    created: str = ""
    points: dict[str, int] = field(default_factory=dict)  # each status, to how many have it
    gpu_hours: float = 0
    tags: tuple[str, ...] = ()
    simulated: bool = False
    error: str = ""  # why it could not be read


def find_runs(folder: Path, depth: int = _DEEPEST) -> Iterator[RunDir]:
    """Links are not followed, since `apply` makes one for each job."""
    try:
        if is_run(RunDir(folder)):
            yield RunDir(folder)
            return
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return
    for name in sorted(names):
        if depth and not name.startswith("."):
            yield from find_runs(folder / name, depth - 1)


def summarize(folder: RunDir) -> RunSummary:
    try:
        run = read_run(folder)
    except (UserError, OSError) as error:
        return RunSummary(folder.path, Status.UNREADABLE.value, error=str(error))
    stored = {name: read_point(folder.point(name)) for names in run.members().values() for name in names}
    statuses = points_of(Tracker(run).poll(known=stored))
    counts = Counter(point.status for point in statuses.values() if not point.replaced)
    return RunSummary(
        folder.path,
        state="dry run" if run.manifest.dry_run else _overall(counts).value,
        created=run.manifest.created,
        points={status.value: count for status, count in counts.items()},
        gpu_hours=sum(_gpu_hours(stored[name], status) for name, status in statuses.items()),
        tags=tuple(dict.fromkeys(tag for batch in run.batches for tag in batch.tags)),
        simulated=run.manifest.simulated,
    )


def _overall(counts: Counter[Status]) -> Status:
    for status in (Status.UNKNOWN, Status.RUNNING, Status.QUEUED, Status.PENDING):
        if status in counts:
            return status
    troubles = [status for status in counts if status is not Status.OK]
    if not troubles:
        return Status.OK
    return troubles[0] if len(troubles) == 1 else Status.FAILED


def _gpu_hours(point: StoredPoint, status: PointStatus) -> float:
    """What the point's nodes were held for, over all its attempts."""
    if point.facts is None or point.facts.server:
        return 0
    seconds = 0.0
    for attempt in (point.folder, *point.folder.earlier_attempts()):
        with contextlib.suppress(DamagedFileError, OSError):
            state = point.state if attempt is point.folder else read_state(attempt)
            if state is None:
                continue
            if state.ended:
                seconds += state.ended - state.started
            elif attempt is point.folder and status.status is Status.RUNNING:
                seconds += time.time() - state.started
            else:  # its supervisor was killed
                seconds += max(0, attempt.state.stat().st_mtime - state.started)
    return seconds * point.facts.nodes * point.facts.gpus_per_node / 3600

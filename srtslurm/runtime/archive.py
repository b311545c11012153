"""Sets an earlier attempt at a point aside, leaving only its finished measurements in place."""

from __future__ import annotations

import os
from pathlib import Path

from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import StoredPoint


def next_attempt(point: PointDir) -> int:
    return 1 + _count_archived(point) + point.state.exists()


def _count_archived(point: PointDir) -> int:
    return sum(attempt.state.exists() for attempt in point.earlier_attempts())


def set_aside(stored: StoredPoint) -> None:
    """state.json moves last, so that if we are killed meanwhile, the next try carries on with the same folder."""
    point = stored.folder
    if not (point.state.exists() or point.measurements.exists()):
        return
    archive = PointDir(point.attempts / str(_count_archived(point) + 1))
    archive.logs.mkdir(parents=True, exist_ok=True)
    finished = [each for each in stored.measurements.values() if stored.is_finished(each.id)]
    _move_all_but({point.measurement(each.id) for each in finished}, point.measurements, archive.measurements)
    staying = {point.logs / name for each in finished for name in (*each.results, *each.attachments)}
    staying.update(point.logs.glob("sweep_*.log"))  # pipelines follow those
    if finished and point.metrics.exists():
        staying.add(point.metrics)
        _drop_cut_line(point.metrics)
    _move_all_but(staying, point.logs, archive.logs)
    if point.state.exists():
        point.state.replace(archive.state)


def _move_all_but(staying: set[Path], source: Path, target: Path) -> None:
    holders = {folder for path in staying for folder in path.parents}
    for entry in list(source.glob("*")):
        if entry in staying:
            continue
        if entry in holders or (entry.is_dir() and (target / entry.name).is_dir()):
            _move_all_but(staying, entry, target / entry.name)
        else:
            target.mkdir(parents=True, exist_ok=True)
            entry.replace(target / entry.name)


def _drop_cut_line(path: Path) -> None:
    """A kill may have cut the last line, and the next one would be joined to it."""
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)

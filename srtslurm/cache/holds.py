"""Notes that keep entries from being pruned while jobs that need them are queued or running."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from srtslurm.cache.entries import digest
from srtslurm.rundir import records
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.ledger import Ledger
from srtslurm.rundir.state import State

LONGEST_S = 30 * 86400  # a job that vanishes leaves no sign that it has ended
_FOLDER = ".holds"


@dataclass(frozen=True)
class Hold:
    run: str  # its folder
    batch: int
    entries: tuple[str, ...]  # whole names, or what they start with
    members: dict[str, list[str]]  # each job, to its points
    since: float  # when the jobs were submitted


def place(root: Path, hold: Hold) -> None:
    root.mkdir(parents=True, exist_ok=True)
    records.write(root / _FOLDER / f"{digest(hold.run, hold.batch, hold.members)}.json", hold)


def active(root: Path) -> list[Hold]:
    holds = []
    for path in (root / _FOLDER).glob("*.json"):
        with contextlib.suppress(OSError, records.DamagedFileError):
            hold = records.read(Hold, path)
            if _is_active(hold):
                holds.append(hold)
    return holds


def remove_ended(root: Path) -> None:
    for path in (root / _FOLDER).glob("*.json"):
        with contextlib.suppress(OSError, records.DamagedFileError):
            if not _is_active(records.read(Hold, path)):
                path.unlink()


def _is_active(hold: Hold) -> bool:
    if time.time() - hold.since > LONGEST_S:
        return False
    run = RunDir(Path(hold.run))
    for job, points in hold.members.items():
        ledger = Ledger(run.job(job))
        wanted = ledger.requested() or ledger.damaged  # a colleague's run may be unreadable
        if wanted and not all(_has_ended(run.point(point).state, hold.since) for point in points):
            return True
    return False


def _has_ended(state_file: Path, since: float) -> bool:
    try:
        state = records.read(State, state_file)
    except (FileNotFoundError, records.DamagedFileError):
        return False
    return state.ended is not None and (state.ended >= since or state.status.finished)

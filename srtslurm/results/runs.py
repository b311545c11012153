"""Run directories, read point by point."""

from collections.abc import Iterator

from srtslurm.errors import UserError
from srtslurm.jobs.quick_reader import is_current
from srtslurm.jobs.status import PointStatus, point_statuses
from srtslurm.results.files import Problems, Row, RowGroup, Scope
from srtslurm.results.listing import ListedSweep
from srtslurm.results.point_reader import PointReader
from srtslurm.results.point_rows import PointRows
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.manifest import Batch
from srtslurm.rundir.points import StoredPoint, read_point
from srtslurm.rundir.runs import StoredRun
from srtslurm.rundir.state import Cause
from srtslurm.rundir.status import Status

UNFINISHED = tuple(status.value for status in Status if not status.ended)
_POINTS_PER_QUESTION = 2500  # unfinished points wait in memory until the scheduler has been asked about them


def point_names(run: StoredRun) -> list[str]:
    """The points of every batch, the first batch's in its sweep's order."""
    later = [name for batch in run.batches for name in batch.point_names()]
    return list(dict.fromkeys([*run.manifest.points, *later]))


def run_rows(run: StoredRun, names: list[str], scope: Scope, problems: Problems) -> Iterator[RowGroup]:
    """The rows of some of a run's points."""
    for error in run.damaged:
        problems.add(error.path, error)
    sweep = ListedSweep(run, scope.replaced)
    batch_labels = {batch.number: _batch_labels(run, batch) for batch in run.batches}
    wanted = [name for name in names if scope.replaced or not run.is_replaced(name)]
    for point, standing, reader in _with_statuses(run, wanted, problems):
        rows = PointRows(point, standing, reader, problems)
        for group in rows.groups(batch_labels.get(point.facts.batch if point.facts else 1, {}), scope.brief):
            yield from sweep.place(point.folder.path.name, group, rows.planned_ids(group))
    sweep.share_accuracy()


def copied_point_rows(folder: PointDir, problems: Problems) -> list[RowGroup]:
    """The rows of a point that was copied out of its run."""
    reader = PointReader()
    point = read_point(folder, reader)
    return PointRows(point, _own_status(point, point.outcome()), reader, problems).groups({}, brief=False)


def _batch_labels(run: StoredRun, batch: Batch) -> Row:
    return {"submitted": run.manifest.created or None, "tags": ",".join(batch.tags) or None}


def _with_statuses(
    run: StoredRun, names: list[str], problems: Problems
) -> Iterator[tuple[StoredPoint, PointStatus, PointReader]]:
    unsettled: dict[str, StoredPoint] = {}
    current_format = is_current(run)
    for name in names:
        reader = PointReader(current_format)
        point = read_point(run.folder.point(name), reader)
        listed = run.as_listed(point)
        if outcome := listed.outcome():
            yield point, _own_status(listed, outcome), reader
        else:
            unsettled[name] = point
        if unsettled and (len(unsettled) == _POINTS_PER_QUESTION or name == names[-1]):
            statuses = _ask_scheduler(run, unsettled, problems)
            for each, point in unsettled.items():
                yield point, statuses.get(each) or _own_status(point, None), PointReader()
            unsettled = {}


def _own_status(point: StoredPoint, outcome: Status | None) -> PointStatus:
    """What the point's own files say has become of it."""
    state = point.state
    status = outcome
    if state is None:
        damage = [Cause(error=str(error)) for error in point.damaged if error.path == point.folder.state]
        if status is None and damage:
            return PointStatus(Status.UNREADABLE, failure=damage[0])
        return PointStatus(status or Status.PENDING)
    if status is Status.OK:
        return PointStatus(status, state.job_id)
    if status is None and state.status is Status.OK:
        status = Status.MISSING
    return PointStatus(status or state.status, state.job_id, state.failure)


def _ask_scheduler(run: StoredRun, points: dict[str, StoredPoint], problems: Problems) -> dict[str, PointStatus]:
    """A job that was killed outright never wrote down that it ended, and a resumed one may be queued again."""
    try:
        return point_statuses(run, points)
    except (UserError, OSError) as error:
        problems.append(f"{run.folder.path}: its jobs could not be looked up, so statuses may be stale: {error}")
        return {}

"""One point, read into a row for every measurement that it planned.

A row takes its labels from the point's facts, its status from the measurement's record, and its figures from the
files that the record names. Nothing else under logs/ is looked at.
"""

from srtslurm.jobs.status import PointStatus
from srtslurm.results import traffic
from srtslurm.results.accuracy import accuracy_labels
from srtslurm.results.advice import advise, most_telling
from srtslurm.results.files import BAD_FILE, WITHIN_POINT, Problems, Row, RowGroup, mark_answer
from srtslurm.results.foreign import without_copies
from srtslurm.results.formats import add_traffic, read_results
from srtslurm.results.labels import fact_labels, failure_labels, load_labels, setting_columns, state_labels
from srtslurm.results.point_reader import PointReader
from srtslurm.results.samples import PointSamples
from srtslurm.results.summary import READINGS, summarize
from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind
from srtslurm.rundir.measurement import ACCURACY_REPORT, Measurement
from srtslurm.rundir.points import StoredPoint
from srtslurm.rundir.state import Phase
from srtslurm.rundir.status import Status

_LOGS = str(WITHIN_POINT.logs)
_RECIPE = str(WITHIN_POINT.recipe)
_DAMAGED = (Status.MISSING, Status.UNREADABLE)


class PointRows:
    """Turns one point into a group of rows for each of its loads."""

    def __init__(self, point: StoredPoint, standing: PointStatus, reader: PointReader, problems: Problems) -> None:
        self._point = point
        self._standing = standing
        self._problems = problems
        self._reader = reader
        self._logs = f"{point.folder.path}/{_LOGS}"
        self._damage = {error.path: problems.add(error.path, error) for error in point.damaged}
        self._labels: Row = {"path": str(point.folder.path), "point_status": standing.status.value}
        if standing.failure:
            self._labels |= failure_labels(standing.failure)

    def groups(self, batch_labels: Row, brief: bool) -> list[RowGroup]:
        self._labels |= batch_labels
        facts = self._point.facts
        if facts is None:
            return [self._unreadable_point()]
        labels = fact_labels(facts) | self._labels | self._accuracy()
        labels["recipe"] = f"{self._point.folder.path}/{_RECIPE}"
        if self._point.state:
            labels |= state_labels(self._point.state)
        swept = setting_columns(facts)
        groups = [
            RowGroup(labels | load_labels(load), self._load_rows(facts, load), swept, facts.deployment, load)
            for load in facts.loads
            if not (load.kind is LoadKind.SCORE and load.evaluation)  # its scores are columns of the other rows
        ]
        if not groups:
            row = self._row(None, self._standing.status, labels.get("point_error"))
            return [RowGroup(labels, [row], swept, facts.deployment)]
        self._add_engine_figures(groups, labels, brief)
        if self._standing.status is not Status.OK:
            self._time_unfinished([row for group in groups for row in group.rows])
        return groups

    def planned_ids(self, group: RowGroup) -> list[str | None]:
        """For each row of a group, the planned measurement that it is, or is a probe of."""
        if self._point.facts and group.load and group.load.kind is LoadKind.SEARCH:
            return [self._point.facts.measurement_id(group.load, None)] * len(group.rows)
        return [row.get("measurement_id") for row in group.rows]

    def _unreadable_point(self) -> RowGroup:
        name = self._point.folder.path.name
        cause = self._damage[self._point.folder.facts]
        labels = self._labels | {"group": name, "zip_index": 0, "name": name, "point": name, "point_error": cause}
        return RowGroup(labels, [self._row(None, Status.UNREADABLE, cause)])

    def _load_rows(self, facts: Facts, load: LoadFacts) -> list[Row]:
        if load.kind is LoadKind.SEARCH:
            return self._search_rows(load, facts.measurement_id(load, None))
        rows = []
        for concurrency in load.concurrencies or (None,):
            measurement_id = facts.measurement_id(load, concurrency)
            record = self._point.measurements.get(measurement_id)
            if record is None:
                rows.append(self._unmeasured(measurement_id, concurrency))
            elif load.kind is LoadKind.COMMAND:
                rows += self._command_rows(load, record)
            else:
                rows.append(self._measured(record))
        return rows

    def _search_rows(self, load: LoadFacts, closing_id: str) -> list[Row]:
        """A row for each probe. Until the search is closed, one more stands for those that it has yet to make."""
        records = self._point.measurements
        probes = [each for each in records.values() if each.load_id == load.id and each.id != closing_id]
        rows = [self._measured(probe) for probe in probes]
        closing = records.get(closing_id)
        if closing is None:
            return [*rows, self._unmeasured(closing_id, None)]
        if not closing.status.finished or not rows:
            return [*rows, self._measured(closing)]
        if not self._point.is_finished(closing_id):
            error = "a probe that the search's answer rests on is gone or damaged"
            return [*rows, self._row(None, Status.MISSING, error) | {"measurement_id": closing_id}]
        mark_answer(rows)
        return rows

    def _command_rows(self, load: LoadFacts, record: Measurement) -> list[Row]:
        """A row for each result that a user's command left, and one that says why if it left none or did not finish."""
        rows = []
        for name in self._figure_files(record):
            for row in self._file_rows(record, name, self._command_status(record, name)):
                row["isl"] = row["sent_isl"]  # where the recipe does not tell them
                row["osl"] = row["sent_osl"]
                add_traffic(row, traffic.of_settings(load.settings))
                rows.append(row)
        if record.status is Status.RUNNING:
            if not rows or self._standing.status.ended:
                rows.append(self._unmeasured(record.id, None))
        elif not rows or record.status not in (Status.OK, Status.DISRUPTED, *_DAMAGED):
            error = record.error or self._labels.get("point_error")
            rows.append(self._row(None, record.status, error) | self._identity(record))
        return rows

    def _command_status(self, record: Measurement, name: str) -> Status:
        """A command that failed at its fifth result has still measured four, so each has its own verdict."""
        if record.status is Status.DISRUPTED and name not in record.undisturbed:
            return record.status
        if record.status in _DAMAGED and not self._is_intact(record, name):
            return record.status
        return Status.OK

    def _is_intact(self, record: Measurement, name: str) -> bool:
        try:
            return self._reader.fingerprint(f"{self._logs}/{name}") == record.results[name]
        except OSError:
            return False

    def _measured(self, record: Measurement) -> Row:
        """The one row of a recorded measurement. Of several results in its files, that is its concurrency's last."""
        rows = [row for name in self._figure_files(record) for row in self._file_rows(record, name, record.status)]
        if not rows:
            return self._row(record.concurrency, record.status, record.error) | self._identity(record)
        if len(rows) > 1:
            rows = [row for row in rows if row["concurrency"] == record.concurrency] or rows
        row = rows[-1]
        row.pop("traffic", None)  # the recipe tells it, and the client's account names paths that differ by job
        if record.concurrency is not None:
            row["concurrency"] = record.concurrency
        return row

    def _figure_files(self, record: Measurement) -> list[str]:
        return without_copies([name for name in record.results if not name.endswith(ACCURACY_REPORT)])

    def _file_rows(self, record: Measurement, name: str, status: Status) -> list[Row]:
        """The results in one of a record's files. Under `ok`, a result that shows failed requests says so itself."""
        path = f"{self._logs}/{name}"
        if status is Status.MISSING:
            return [self._empty_result(record, status, record.error)]
        try:
            rows = read_results(path, self._reader.content(path))
        except BAD_FILE as error:
            if status in (Status.OK, Status.UNREADABLE):
                return [self._empty_result(record, Status.UNREADABLE, self._problems.add(path, error))]
            return [self._empty_result(record, status, record.error)]  # its client was stopped while it wrote
        if status is Status.UNREADABLE:
            self._problems.append(record.error)
            return [self._empty_result(record, status, record.error)]
        for row in rows:
            if told := row.pop("labels", None):
                row |= {name: told[name] for name in ("isl", "osl", "dataset") if name in told}
            row["sent_isl"] = row.pop("isl", None)
            row["sent_osl"] = row.pop("osl", None)
            row |= self._identity(record)
            if record.start_time is not None and record.end_time is not None:
                row["start_time"] = record.start_time
                row["end_time"] = record.end_time
            if status is not Status.OK:
                row["status"] = status.value
                row["error"] = record.error or row.get("error") or self._labels.get("point_error")
        return rows

    def _empty_result(self, record: Measurement, status: Status, error: str) -> Row:
        lengths = {"sent_isl": None, "sent_osl": None}
        return self._row(record.concurrency, status, error) | self._identity(record) | lengths

    def _identity(self, record: Measurement) -> Row:
        return {"measurement_id": record.id, "job_id": record.origin.job_id or None}

    def _unmeasured(self, measurement_id: str, concurrency: int | None) -> Row:
        """The row of a measurement that has no record, which shares the fate of its point."""
        status = self._standing.status
        error = self._labels.get("point_error")
        if self._damage and (cause := self._damage.get(self._point.folder.measurement(measurement_id))):
            status = Status.UNREADABLE
            error = cause
        elif status in (Status.OK, Status.MISSING):
            status = Status.MISSING
            error = "the point ended well, but this measurement is not there"
        return self._row(concurrency, status, error) | {"measurement_id": measurement_id}

    def _row(self, concurrency: int | None, status: Status, error: str | None) -> Row:
        job_id = self._standing.job_id or None
        return {"concurrency": concurrency, "status": status.value, "error": error or None, "job_id": job_id}

    def _accuracy(self) -> Row:
        """The scores of the point's evaluations. One that a later attempt will repeat says nothing of the model."""
        paths = []
        for record in self._point.measurements.values():
            for name in record.results:
                if not name.endswith(ACCURACY_REPORT):
                    continue
                if record.status is Status.UNREADABLE:
                    self._problems.append(record.error)
                elif record.status is not Status.MISSING and (record.status.finished or self._standing.status.ended):
                    paths.append(f"{self._logs}/{name}")
        return accuracy_labels(paths, self._problems) if paths else {}

    def _add_engine_figures(self, groups: list[RowGroup], labels: Row, brief: bool) -> None:
        measured = []
        for group in groups:
            rows = [row for row in group.rows if "result_file" in row]
            measured += [(row, group.labels) for row in (most_telling(rows) if brief else rows)]
        if not measured:
            return
        state = self._point.state
        samples = PointSamples(self._point.folder, self._problems, READINGS)
        if not samples.steps:
            return
        meters = {name for name, step in state.steps.items() if step.role == "power"} if state else set()
        for row, own_labels in measured:
            try:
                row |= summarize(samples.during(row), labels, meters)
                row |= advise(row, own_labels)
            except BAD_FILE as error:
                self._problems.add(row["result_file"], error)

    def _time_unfinished(self, rows: list[Row]) -> None:
        """Give the measurement that is under way, or was cut off, its times so far, by which its samples are found."""
        state = self._point.state
        begun = [mark for mark in state.timeline if mark.phase is Phase.MEASURE] if state else []
        if not state or not begun:
            return
        start = begun[-1].start
        if any(isinstance(row.get("end_time"), float) and row["end_time"] >= start for row in rows):
            return
        later = [mark.start for mark in state.timeline if mark.start > start]
        end = later[0] if later else state.ended or self._last_sampled(start)
        for row in rows:
            unmeasured = row["status"] != "ok" and "result_file" not in row
            if unmeasured and row["concurrency"] in (begun[-1].concurrency, None):
                row.update(start_time=start, end_time=end)
                return

    def _last_sampled(self, start: float) -> float:
        steps = PointSamples(self._point.folder, Problems(), READINGS).steps
        return max([start, *(step[-1].time for step in steps)])

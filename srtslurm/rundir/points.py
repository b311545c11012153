"""Reading a point's folder, and the one answer to what it has measured and what it still owes."""

import os
from dataclasses import dataclass, field, replace
from typing import Any, Optional

from srtslurm.rundir import format1
from srtslurm.rundir.facts import Facts, PlannedMeasurement
from srtslurm.rundir.layout import FACTS, LOGS, MEASUREMENTS, STATE, PointDir
from srtslurm.rundir.measurement import Measurement, unclaimed_results
from srtslurm.rundir.reader import PLAIN_READER, FileReader
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status


@dataclass(frozen=True)
class StoredPoint:
    folder: PointDir
    facts: Optional[Facts]  # None if its file is damaged
    state: Optional[State]  # None until a supervisor has begun the point, or if its file is damaged
    # By id. One whose results are gone or changed has the status that says so.
    measurements: dict[str, Measurement] = field(default_factory=dict)
    damaged: list[DamagedFileError] = field(default_factory=list)

    def missing(self) -> list[PlannedMeasurement]:
        """The planned measurements that are not finished."""
        planned = self.facts.planned() if self.facts else []
        return [each for each in planned if not self.is_finished(each.id)]

    def is_finished(self, measurement_id: str) -> bool:
        measurement = self.measurements.get(measurement_id)
        if measurement is None or not measurement.status.finished:
            return False
        return all(map(self.is_finished, measurement.probes))

    def outcome(self) -> Optional[Status]:
        """The point's status for good, or None while another attempt would have something to do."""
        attempt = self.state.status if self.state else None
        if self.facts is None:
            return Status.UNREADABLE
        if not self.facts.loads:
            return Status.OK if attempt is Status.OK else None
        if not self.measurements or self.missing():
            return None
        if any(each.status is Status.CHECK_FAILED for each in self.measurements.values()):
            return Status.FAILED
        # A point may have other tasks than its loads, such as a service that runs to an end.
        return None if attempt is Status.FAILED else Status.OK


def read_facts(point: PointDir, reader: FileReader = PLAIN_READER) -> Facts:
    return reader.record(Facts, f"{point.path}/{FACTS}", _upgrade_facts)


def read_state(point: PointDir, reader: FileReader = PLAIN_READER) -> Optional[State]:
    """None until a supervisor has begun the point. Raises DamagedFileError."""
    try:
        return reader.record(State, f"{point.path}/{STATE}", _upgrade_state)
    except FileNotFoundError:
        return None


def read_point(point: PointDir, reader: FileReader = PLAIN_READER) -> StoredPoint:
    """Never raises for a damaged file, which costs only what it held."""
    damaged = []
    try:
        state = read_state(point, reader)
    except DamagedFileError as error:
        damaged.append(error)
        state = None
    try:
        facts = read_facts(point, reader)
    except FileNotFoundError:
        return StoredPoint(point, None, state, {}, [*damaged, DamagedFileError(point.facts, "it is not there")])
    except DamagedFileError as error:
        return StoredPoint(point, None, state, {}, [*damaged, error])
    if facts.format == 1:
        found = format1.measurements(point, facts, state, reader)
    else:
        recorded = _read_measurements(f"{point.path}/{MEASUREMENTS}", facts, damaged, reader)
        logs = f"{point.path}/{LOGS}"
        found = [_checked(logs, _with_results_so_far(point, each, recorded), reader) for each in recorded]
    return StoredPoint(point, facts, state, {each.id: each for each in found}, damaged)


def _upgrade_facts(fields: dict[str, Any]) -> dict[str, Any]:
    return fields if "format" in fields else format1.facts(fields)


def _upgrade_state(fields: dict[str, Any]) -> dict[str, Any]:
    return fields if "attempt" in fields else format1.state(fields)


def _read_measurements(
    folder: str, facts: Facts, damaged: list[DamagedFileError], reader: FileReader
) -> list[Measurement]:
    """The records of this point's own deployment and loads. One copied in from another point is not among them."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 - pathlib is slow here
    except OSError:
        return []
    loads = {load.id: load for load in facts.loads}
    found = []
    for name in names:
        if name.startswith("."):
            continue
        try:
            one = reader.record(Measurement, f"{folder}/{name}")
        except FileNotFoundError:  # a new attempt has just set it aside
            continue
        except DamagedFileError as error:
            damaged.append(error)
            continue
        if one.load_id in loads and one.id == facts.measurement_id(loads[one.load_id], one.concurrency):
            found.append(one)
    return found


def _with_results_so_far(point: PointDir, measurement: Measurement, others: list[Measurement]) -> Measurement:
    """A user's command names no files, so until it ends it has all that nothing else has."""
    if measurement.status is not Status.RUNNING:
        return measurement
    return replace(measurement, results=dict.fromkeys(unclaimed_results(point, others), ""))


def _checked(logs: str, measurement: Measurement, reader: FileReader) -> Measurement:
    if not measurement.status.finished:
        return measurement
    for name, expected in measurement.results.items():
        path = f"{logs}/{name}"
        try:
            if reader.fingerprint(path) != expected:
                return replace(measurement, status=Status.UNREADABLE, error=f"{path}: changed since it was measured")
        except FileNotFoundError:
            return replace(measurement, status=Status.MISSING, error=f"{path}: its result is not there")
        except OSError as error:
            return replace(measurement, status=Status.UNREADABLE, error=f"{path}: {error.strerror}")
    return measurement

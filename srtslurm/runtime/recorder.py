"""Writes the record of each of a point's measurements, and tells its clients what is left to measure."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from srtslurm.rundir import control, records, tokens
from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind
from srtslurm.rundir.files import read_json, write_json
from srtslurm.rundir.measurement import Measurement, Origin, fingerprint_of, unclaimed_results
from srtslurm.rundir.points import StoredPoint
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Plan, Step
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.guard import RunGuard
from srtslurm.runtime.joblog import abridge


class Recorder:
    def __init__(self, stored: StoredPoint, facts: Facts, origin: Origin, guard: RunGuard) -> None:
        self._point = stored.folder
        self._facts = facts
        self._origin = origin
        self._guard = guard
        self._loads = {load.id: load for load in facts.loads}
        self._missing = stored.missing()
        self._records = {each.id: each for each in stored.measurements.values() if stored.is_finished(each.id)}
        self._present_before: dict[str, set[str]] = {}  # under logs/ as each open command began, by its load
        self._undisturbed: dict[str, list[str]] = {}  # the results that it had when a server was first lost

    def load(self, load_id: str) -> LoadFacts:
        return self._loads[load_id]

    def loads_left(self) -> list[LoadFacts]:
        return list({each.load.id: each.load for each in self._missing}.values())

    def remaining(self, plan: Plan) -> Plan:
        """The plan without the work that is finished, and with an assignment for each client of ours."""
        left = {load.id for load in self.loads_left()}
        steps = []
        for step in plan.steps:
            if step.load and step.load not in left:
                # It still stands for what it waited for, since later steps wait only for it.
                steps.append(Step(step.name, step.role, (), step.nodes, False, after=(*step.after, *step.go_after)))
            elif step.reports:
                steps.append(self._with_assignment(step))
            else:
                steps.append(step)
        return replace(plan, steps=tuple(steps))

    def _with_assignment(self, step: Step) -> Step:
        concurrencies = [each.concurrency for each in self._missing if each.load.id == step.load]
        earlier = [f"{tokens.LOGS}/{name}" for probe in self._probes(step.load) for name in probe.results]
        assignment = control.Assignment(tuple(filter(None, concurrencies)), tuple(earlier))
        name = f"assignment-{step.load}.json"
        return replace(
            step,
            env={**step.env, control.ASSIGNMENT: f"{tokens.FILES}/{name}"},
            files={**step.files, name: records.encode(assignment).decode()},
        )

    def _probes(self, load_id: str) -> list[Measurement]:
        if self._loads[load_id].kind is not LoadKind.SEARCH:
            return []
        return [each for each in self._records.values() if each.load_id == load_id and each.concurrency]

    def record(self, load: LoadFacts, message: control.Measured, logs: str, disruption: str) -> None:
        """Takes a client's word for a measurement. `logs` is where that client sees the point's logs."""
        self._guard.require_intact()
        concurrency = message.concurrency if load.kind in (LoadKind.LISTED, LoadKind.SEARCH) else None
        results = [str(Path(path).relative_to(logs)) for path in message.results]
        measurement = replace(
            self._blank(load, concurrency, message.status),
            error=message.error,
            attachments=tuple(str(Path(path).relative_to(logs)) for path in message.attachments),
            start_time=message.start_time,
            end_time=message.end_time,
        )
        if disruption and measurement.status.finished:
            measurement = replace(measurement, status=Status.DISRUPTED, error=disruption)
            for name in results:
                _mark_disrupted(self._point.logs / name, disruption)
        self._write(measurement, results)

    def open_command(self, load: LoadFacts) -> None:
        """A user's client names no files, so it is given those that appear while it runs."""
        self._present_before[load.id] = {*self._entries(), *unclaimed_results(self._point, self._records.values())}
        self._write(self._blank(load, None, Status.RUNNING), [])

    def close_command(self, load: LoadFacts, status: Status, disruption: str) -> None:
        results = self._results_so_far(load.id)
        before = self._present_before.pop(load.id)
        measurement = replace(self._blank(load, None, status), attachments=tuple(sorted(self._entries() - before)))
        if disruption:
            undisturbed = tuple(self._undisturbed.get(load.id, ()))
            measurement = replace(measurement, status=Status.DISRUPTED, error=disruption, undisturbed=undisturbed)
        self._write(measurement, results)

    def note_undisturbed(self) -> None:
        """Called as the first server is lost: what each open command has written by then still stands."""
        self._undisturbed = {load_id: self._results_so_far(load_id) for load_id in self._present_before}

    def _results_so_far(self, load_id: str) -> list[str]:
        unclaimed = unclaimed_results(self._point, self._records.values())
        return [name for name in unclaimed if name not in self._present_before[load_id]]

    def open_commands(self) -> list[LoadFacts]:
        return [self._loads[load_id] for load_id in self._present_before]

    def _entries(self) -> set[str]:
        return {path.name for path in self._point.logs.iterdir() if path != self._point.metrics}

    def close_search(self, load: LoadFacts) -> None:
        """Its answer stands only if every probe that led to it does."""
        probes = self._probes(load.id)
        if probes and all(probe.status is Status.OK for probe in probes):
            self._write(replace(self._blank(load, None, Status.OK), probes=tuple(probe.id for probe in probes)), [])

    def has_advanced(self) -> bool:
        """Whether this attempt has finished a measurement, and left none in doubt."""
        own = [each for each in self._records.values() if each.origin == self._origin]
        return bool(own) and all(each.status.finished for each in own)

    def shortfall(self) -> Failure | None:
        """Why the point is not ok though all of its steps have ended, if it is not."""
        if spoilt := [each for each in self._records.values() if each.status is Status.DISRUPTED]:
            names = [_describe(self._loads[each.load_id], each.concurrency) for each in spoilt]
            return Failure(f"{spoilt[0].error}, which spoilt {abridge(names)}", "resume the run to measure again")
        for planned in self._facts.planned():
            name = _describe(planned.load, planned.concurrency)
            found = self._records.get(planned.id)
            if found is None:
                return Failure(f"{name} was not measured", "see its client's log, then resume")
            if found.status is not Status.OK:
                return Failure(f"{name}: {found.error or found.status}", "see its client's log")
        return None

    def _blank(self, load: LoadFacts, concurrency: int | None, status: Status) -> Measurement:
        facts = self._facts
        measurement_id = facts.measurement_id(load, concurrency)
        return Measurement(
            measurement_id, facts.deployment_id, load.id, concurrency, facts.repeat, status, self._origin
        )

    def _write(self, measurement: Measurement, results: list[str]) -> None:
        self._guard.require_intact()
        measurement = replace(measurement, results={name: fingerprint_of(self._point.logs / name) for name in results})
        records.write(self._point.measurement(measurement.id), measurement)
        self._records[measurement.id] = measurement


def _describe(load: LoadFacts, concurrency: int | None) -> str:
    if concurrency is None:
        return load.benchmark
    return f"{load.benchmark} at concurrency {concurrency}"


def _mark_disrupted(path: Path, reason: str) -> None:
    """Where a result states a status of its own, it is corrected for whoever copies the file away from its record."""
    with contextlib.suppress(OSError, ValueError):
        result = read_json(path)
        if isinstance(result, dict) and result.get("status") == Status.OK:
            write_json(path, {**result, "status": Status.DISRUPTED, "reason": reason})

"""Reads format 1 as today's records. Nothing else knows how it differs.

Format 1 has no records of measurements, so they are worked out from the names of the folders and files under logs/.
Such a run resumes under the supervisor that it carries, which goes on writing format 1.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Optional

from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind, content_id
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.measurement import ACCURACY_REPORT, Measurement, Origin, unclaimed_results
from srtslurm.rundir.reader import FileReader
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status

Fields = dict[str, Any]

_KINDS = {
    "custom": LoadKind.COMMAND,
    "manual": LoadKind.COMMAND,
    "mooncake-router": LoadKind.SINGLE,
    **dict.fromkeys(("lm-eval", "gsm8k", "gpqa", "mmlu", "longbenchv2", "verify"), LoadKind.SCORE),
}
_STATUSES = {status.value: status for status in Status}
_STEP_FIELDS = ("role", "started", "ready", "kept")
_CONCURRENCY = re.compile(r"concurrency_(\d+)")
_OUR_RESULT = re.compile(r"results_concurrency_\d+.*\.json")


def facts(old: Fields) -> Fields:
    loads = _loads(old["load"], old["concurrencies"], evaluation=False)
    for each in old.get("evaluations", ()):
        loads += _loads(each["load"], each["concurrencies"], evaluation=True)
    new = {**old, "format": 1, "deployment_id": content_id(old["deployment"]), "loads": loads}
    for role in ("prefill", "decode", "agg"):
        new[role] = {**old[role], "working_gpus": old[role]["gpus_per_worker"], "held_gpus": old[role]["gpus_held"]}
    if "://" in (server := str(old["settings"].get("server"))):
        new["server"] = server.partition(" ")[0]
        new["server_verified"] = "unverified" not in server
    return new


def _loads(settings: Fields, concurrencies: list[int], evaluation: bool) -> list[Fields]:
    kind = _KINDS.get(settings["type"], LoadKind.LISTED if concurrencies else LoadKind.SEARCH)
    ratios = settings.get("prefix_ratios") or [settings.get("prefix_ratio") or 0]
    return [
        {
            "id": content_id(settings, ratio, evaluation),
            "benchmark": settings["type"],
            "kind": kind,
            "settings": settings,
            "concurrencies": concurrencies if kind is LoadKind.LISTED else [],
            "evaluation": evaluation,
            "isl": settings.get("isl"),
            "osl": settings.get("osl"),
            "prefix_ratio": ratio,
            "dataset": settings.get("trace_file") or settings.get("mooncake_workload") or settings.get("dataset_path"),
        }
        for ratio in dict.fromkeys(ratios)
    ]


def state(old: Fields) -> Fields:
    steps = {}
    for name, step in old.get("steps", {}).items():
        steps[name] = {**step, "log_facts": {key: value for key, value in step.items() if key not in _STEP_FIELDS}}
        if name.startswith("power-"):
            steps[name]["role"] = "power"
    return {**old, "steps": steps}


def measurements(point: PointDir, facts: Facts, state: Optional[State], reader: FileReader) -> list[Measurement]:
    files: dict[str, list[str]] = {load.id: [] for load in facts.loads}
    for name in unclaimed_results(point, ()):
        if load := _owner(name, facts):
            files[load.id].append(name)
    logs = _PointReader(point, facts, state, reader)
    return [measurement for load in facts.loads for measurement in logs.measurements(load, files[load.id])]


def _owner(name: str, facts: Facts) -> Optional[LoadFacts]:
    """Each type writes under its own name, except that a user's command may write anywhere."""
    folder = name.partition("/")[0]
    for load in facts.loads:
        if load.benchmark == "sa-bench":
            owns = folder == f"sa-bench_isl_{load.isl or 0}_osl_{load.osl or 0}"
        elif load.benchmark == "router":
            owns = folder == f"router-{load.prefix_ratio}"
        else:
            owns = folder == load.benchmark
        if owns:
            return load
    return next((load for load in facts.loads if load.kind is LoadKind.COMMAND), None)


class _PointReader:
    def __init__(self, point: PointDir, facts: Facts, state: Optional[State], reader: FileReader) -> None:
        self._logs = str(point.logs)
        self._reader = reader
        self._facts = facts
        self._status = state.status if state else Status.PENDING
        self._origin = Origin(job_id=state.job_id if state else "")
        self._disruptions = self._object(str(point.state)).get("disruptions", []) if state and state.disruptions else []

    def measurements(self, load: LoadFacts, names: list[str]) -> list[Measurement]:
        if load.kind is LoadKind.COMMAND:
            return self._command(load, names)
        if load.kind is LoadKind.SCORE:
            return [self._score(load, name) for name in names if name.endswith(ACCURACY_REPORT)]
        by_concurrency: dict[Optional[int], list[str]] = {}
        for name in names:
            concurrency = None if load.kind is LoadKind.SINGLE else _concurrency(name)
            by_concurrency.setdefault(concurrency, []).append(name)
        measured = [self._figures(load, concurrency, each) for concurrency, each in by_concurrency.items()]
        if load.kind is LoadKind.SEARCH and self._status is Status.OK and measured:
            probes = tuple(each.id for each in measured if each.status is Status.OK)
            measured.append(replace(self._record(load, None, Status.OK, []), probes=probes))
        return measured

    def _command(self, load: LoadFacts, names: list[str]) -> list[Measurement]:
        if self._status is not Status.OK and not names:
            return []
        record = self._record(load, None, Status.OK if self._status is Status.OK else Status.RUNNING, names)
        each_alone = [self._unless_disrupted(replace(record, concurrency=_concurrency(name))) for name in names]
        undisturbed = tuple(name for name, alone in zip(names, each_alone) if alone.status is not Status.DISRUPTED)
        return [replace(self._unless_disrupted(record), undisturbed=undisturbed)]

    def _score(self, load: LoadFacts, name: str) -> Measurement:
        report = self._object(f"{self._logs}/{name}")
        if report.get("status") != "COMPLETED":
            status = Status.FAILED
        elif report.get("error"):
            status = Status.CHECK_FAILED
        else:
            status = Status.OK
        return replace(self._record(load, None, status, [name]), error=str(report.get("error") or ""))

    def _figures(self, load: LoadFacts, concurrency: Optional[int], names: list[str]) -> Measurement:
        folder, _, name = f"{self._logs}/{names[0]}".rpartition("/")
        if _OUR_RESULT.fullmatch(name):
            result = self._object(f"{folder}/{name}")
            record = self._record(load, concurrency, _STATUSES.get(str(result.get("status")), Status.UNREADABLE), names)
            if error := result.get("reason") or result.get("error"):
                record = replace(record, error=str(error))
            return self._unless_disrupted(record)
        status = Status.OK if Path(folder, ".done").exists() else Status.FAILED
        window = self._object(f"{folder}/.window.json")
        record = self._record(load, concurrency, status, names)
        record = replace(record, start_time=window.get("start_time"), end_time=window.get("end_time"))
        return self._unless_disrupted(record)

    def _record(self, load: LoadFacts, concurrency: Optional[int], status: Status, names: list[str]) -> Measurement:
        facts = self._facts
        return Measurement(
            facts.measurement_id(load, concurrency),
            facts.deployment_id,
            load.id,
            concurrency,
            facts.repeat,
            status,
            self._origin,
            results=dict.fromkeys(names, ""),
        )

    def _unless_disrupted(self, record: Measurement) -> Measurement:
        """A disruption under a tool that named no concurrencies lists those that were finished before it."""
        if record.status not in (Status.OK, Status.RUNNING):
            return record
        for entry in self._disruptions:
            if "spared" in entry:
                touched = record.concurrency not in entry["spared"]
            else:
                touched = record.concurrency is not None and entry.get("concurrency") == record.concurrency
            if touched:
                return replace(record, status=Status.DISRUPTED, error=f"{entry['step']}: {entry['event']}")
        return record

    def _object(self, path: str) -> Fields:
        try:
            value = self._reader.json(path)
        except (OSError, ValueError):
            return {}
        return value if isinstance(value, dict) else {}


def _concurrency(name: str) -> Optional[int]:
    found = _CONCURRENCY.search(name)
    return int(found[1]) if found else None

"""The writer of format 1, until everything has moved to the typed records."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srtslurm.rundir.files import read_json
from srtslurm.rundir.layout import PointDir

FORMAT = 1
MEASUREMENTS = "*/results_concurrency_*.json"  # under logs/
DISRUPTED = "disrupted"  # the status of a measurement that a restart or a lost worker touched

# A benchmark step prints this and a JSON object such as {"phase": "measure", "concurrency": 64} as each phase begins.
PHASE_MARK = "::srtslurm:: "


@dataclass
class State:
    """One attempt at a point, as its supervisor last saw it. Times are seconds since the epoch."""

    status: str = "running"  # then ok, failed, cancelled, timeout, preempted or node_fail
    job_id: str = ""
    started: float = 0
    ended: float | None = None
    url: str = ""  # set once the deployment is ready
    waiting_for: str = ""
    # {"phase", "start", "concurrency"}; each lasts until the next. Phases: setup, load, warmup, measure, idle, stop.
    timeline: list[dict[str, Any]] = field(default_factory=list)
    failure: dict[str, str] | None = None  # step, node, error, fix
    # {"time", "step", "event", "concurrency"}. A worker was lost or restarted, or was missing as a measurement began.
    # Under a benchmark that names no concurrencies, "spared" lists the measurements that were finished before it.
    disruptions: list[dict[str, Any]] = field(default_factory=list)
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)  # role, started, ready, and the step's log_facts
    provenance: dict[str, Any] = field(default_factory=dict)  # nodes, gpus, driver, images, versions, mismatches
    packed_with: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class OldPoint(PointDir):
    def read_state(self) -> dict[str, Any]:
        """Empty until a supervisor has begun the point."""
        return _read_object(self.state)

    def results(self) -> dict[Path, dict[str, Any]]:
        """Each result under logs/, with its final status. Cut and foreign files are left out."""
        disruptions = self.read_state().get("disruptions", [])
        results = {path: _read_object(path) for path in sorted(self.logs.glob(MEASUREMENTS))}
        return {
            path: {**result, "status": final_status(result, disruptions)}
            for path, result in results.items()
            if isinstance(result.get("max_concurrency"), int)
        }

    def finished(self) -> dict[int, dict[str, Any]]:
        """The measurements that need no repeating, by concurrency."""
        results = self.results().values()
        return {result["max_concurrency"]: result for result in results if result["status"] == "ok"}


def final_status(result: dict[str, Any], disruptions: list[dict[str, Any]]) -> str | None:
    """A result's own status, unless that is ok and the deployment was not whole: the client cannot know that."""
    status: str | None = result.get("status")
    concurrency = result.get("max_concurrency")
    for entry in disruptions if status == "ok" else ():
        if entry.get("concurrency") == concurrency or concurrency not in entry.get("spared", [concurrency]):
            return DISRUPTED
    return status


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = read_json(path)
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}

"""The run directory, which is the database. Each file has one writer, and appears whole or not at all.

run.json                   format, version, created, launcher, simulated, tags, points and jobs (their names)
srtslurm.pyz               the code that the jobs run
jobs/JOB/job.json          spec.Job; beside it job.sbatch, secrets.json, and a record and a log for each submission
points/POINT/point.json    what was planned: planning.records.Facts
points/POINT/recipe.yaml   the resolved recipe, secrets masked
points/POINT/state.json    the newest attempt's State
points/POINT/logs/         STEP.log, metrics.jsonl, and every result
points/POINT/attempts/N/   earlier attempts: state.json, and logs/ less the measurements that were ok
images/                    registry images, imported once for the whole run
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
class PointDir:
    path: Path

    @property
    def facts(self) -> Path:
        return self.path / "point.json"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def state(self) -> Path:
        return self.path / "state.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def metrics(self) -> Path:
        """A line per sample: {"time", "step", "role", "concurrency", "values": {name: number}}."""
        return self.logs / "metrics.jsonl"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts"

    def read_state(self) -> dict[str, Any]:
        """Empty until a supervisor has begun the point."""
        return _read_object(self.state)

    def measurements(self) -> dict[Path, dict[str, Any]]:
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
        results = self.measurements().values()
        return {result["max_concurrency"]: result for result in results if result["status"] == "ok"}


@dataclass(frozen=True)
class JobDir:
    path: Path

    @property
    def spec(self) -> Path:
        return self.path / "job.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def secrets(self) -> Path:
        return self.path / "secrets.json"

    def log(self, job_id: str) -> Path:
        return self.path / f"sweep_{job_id}.log"


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def zipapp(self) -> Path:
        return self.path / "srtslurm.pyz"

    @property
    def images(self) -> Path:
        return self.path / "images"

    def point(self, name: str) -> PointDir:
        return PointDir(self.path / "points" / name)

    def job(self, name: str) -> JobDir:
        return JobDir(self.path / "jobs" / name)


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


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any, mode: int = 0o666) -> None:
    publish(path, json.dumps(value, indent=1).encode(), mode)


def publish(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write, then rename, so that a full disk or a kill never leaves half a file under the real name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""The run directory, which is the database. Each file has one writer, and appears whole or not at all.

    run.json                   format, version, created, launcher, simulated, tags, points and jobs (their names)
    srtslurm.pyz               the code that the jobs run
    jobs/JOB/job.json          spec.Job; beside it job.sbatch, secrets.json, and a record and a log for each submission
    points/POINT/point.json    what was planned: planning.records.Facts
    points/POINT/recipe.yaml   the resolved recipe, secrets masked
    points/POINT/state.json    the newest attempt's State
    points/POINT/logs/         STEP.log, metrics.jsonl, and every result
    points/POINT/attempts/N/   earlier attempts: state.json, and logs/ less the measurements that were ok
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1
MEASUREMENTS = "*/results_concurrency_*.json"  # under logs/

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
    # {"time", "step", "event", "concurrency"}: a worker was lost or restarted. Measurements it touched are marked.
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

    def finished(self) -> dict[int, dict[str, Any]]:
        """The measurements that need no repeating, by concurrency."""
        results = [read_json(path) for path in self.logs.glob(MEASUREMENTS)]
        return {result["max_concurrency"]: result for result in results if result.get("status") == "ok"}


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

    def point(self, name: str) -> PointDir:
        return PointDir(self.path / "points" / name)

    def job(self, name: str) -> JobDir:
        return JobDir(self.path / "jobs" / name)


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

"""The paths of a run directory. Each file has one writer, and appears whole or not at all.

run.json                           manifest.Manifest
srtslurm.pyz                       the code that the first batch's jobs run
batches/N.json                     manifest.Batch, from the second on
batches/HASH.pyz                   the code that a later batch's jobs run, if it differs
environments/ID.json               the variables that a batch was submitted with, less secrets; for the owner alone
jobs/JOB/job.json                  steps.Job; beside it job.sbatch, secrets.json, and a log for each submission
jobs/JOB/submissions/N/            see ledger.py
points/POINT/point.json            facts.Facts
points/POINT/recipe.yaml           the resolved recipe, secrets masked
points/POINT/state.json            the newest attempt's state.State
points/POINT/measurements/ID.json  measurement.Measurement
points/POINT/logs/                 STEP.log, metrics.jsonl, and every result
points/POINT/attempts/N/           earlier attempts, laid out the same, less the measurements that they finished
points/POINT/rerun/                what a client writes when its saved script is run by hand
fetch/N/                           a small run that fills the site's cache before batch N's jobs start
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

# Code that goes through thousands of folders joins these names as strings, since pathlib is slow.
FACTS = "point.json"
RECIPE = "recipe.yaml"
STATE = "state.json"
MEASUREMENTS = "measurements"
LOGS = "logs"
JOB_SPEC = "job.json"
JOB_SCRIPT = "job.sbatch"
JOB_LOG = "sweep_{job_id}.log"


@dataclass(frozen=True)
class PointDir:
    path: Path

    @property
    def facts(self) -> Path:
        return self.path / FACTS

    @property
    def recipe(self) -> Path:
        return self.path / RECIPE

    @property
    def state(self) -> Path:
        return self.path / STATE

    @property
    def measurements(self) -> Path:
        return self.path / MEASUREMENTS

    @property
    def logs(self) -> Path:
        return self.path / LOGS

    @property
    def files(self) -> Path:
        """What steps are given to read."""
        return self.logs / "files"

    @property
    def metrics(self) -> Path:
        """A line per sample: {"time", "step", "role", "concurrency", "values": {name: number}}."""
        return self.logs / "metrics.jsonl"

    @property
    def scripts(self) -> Path:
        return self.logs / "scripts"

    def script(self, step: str) -> Path:
        """Runs the step again."""
        return self.scripts / f"{step}.sh"

    def shell_script(self, step: str) -> Path:
        """Opens a shell where the step runs."""
        return self.scripts / f"{step}.shell.sh"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts"

    def measurement(self, measurement_id: str) -> Path:
        return self.measurements / f"{measurement_id}.json"

    def earlier_attempts(self) -> list["PointDir"]:
        numbers = sorted(int(path.name) for path in self.attempts.glob("*") if path.name.isdecimal())
        return [PointDir(self.attempts / str(number)) for number in numbers]


@dataclass(frozen=True)
class JobDir:
    path: Path

    @property
    def spec(self) -> Path:
        return self.path / JOB_SPEC

    @property
    def script(self) -> Path:
        return self.path / JOB_SCRIPT

    @property
    def secrets(self) -> Path:
        return self.path / "secrets.json"

    @property
    def generated_secrets(self) -> Path:
        return self.path / "generated-secrets.json"

    def log(self, job_id: str) -> Path:
        return self.path / JOB_LOG.format(job_id=job_id)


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
    def batches(self) -> Path:
        return self.path / "batches"

    @cached_property
    def points(self) -> Path:
        return self.path / "points"

    @cached_property
    def jobs(self) -> Path:
        return self.path / "jobs"

    @property
    def fetch(self) -> Path:
        """Holds a small run for each batch that had something to fetch before its jobs could start."""
        return self.path / "fetch"

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def batch(self, number: int) -> Path:
        return self.batches / f"{number}.json"

    def point(self, name: str) -> PointDir:
        return PointDir(self.points / name)

    def job(self, name: str) -> JobDir:
        return JobDir(self.jobs / name)

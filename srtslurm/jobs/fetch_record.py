"""What a batch's fetch run, in RUN/fetch/BATCH, is for and what became of it. See fetch_plan.py."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from srtslurm.rundir import records
from srtslurm.rundir.layout import JobDir, RunDir
from srtslurm.rundir.ledger import Ledger
from srtslurm.rundir.points import read_state
from srtslurm.rundir.runs import is_run
from srtslurm.rundir.state import Cause
from srtslurm.rundir.status import Status


@dataclass(frozen=True)
class CacheNeeds:
    cache_dir: str
    entries: dict[str, list[str]]  # each fetch job, to its entries; * stands for an architecture that is not known


def fetch_run(folder: RunDir, batch: int) -> RunDir:
    return RunDir(folder.fetch / str(batch))


def fetch_runs(folder: RunDir) -> list[Path]:
    return [path for path in folder.fetch.glob("*") if is_run(RunDir(path))]


def needs_file(run: RunDir) -> Path:
    return run.path / "needs.json"


def logs(folder: RunDir, batch: int, job_ids: Collection[str]) -> list[Path]:
    """The logs of those of the batch's fetch jobs that have these ids."""
    jobs = [JobDir(path) for path in fetch_run(folder, batch).jobs.glob("*")] if job_ids else []
    return [job.log(job_id) for job in jobs if (job_id := Ledger(job).latest().job_id) in job_ids]


def failure(folder: RunDir, batch: int) -> Cause | None:
    """Why the batch's latest fetch job failed, if it did."""
    run = fetch_run(folder, batch)
    for job in sorted(run.jobs.glob("*")):
        with contextlib.suppress(OSError, records.DamagedFileError):
            if cause := _failure(run, job.name):
                return cause
    return None


def _failure(run: RunDir, name: str) -> Cause | None:
    job_id = Ledger(run.job(name)).latest().job_id
    state = read_state(run.point(name))
    if state is None:
        log = run.job(name).log(job_id)
        last_words = log.read_text(errors="replace").splitlines()[-1:]
        return Cause(f"fetch job {job_id}", error=last_words[0], fix=f"see {log}") if last_words else None
    if state.status in (Status.OK, Status.RUNNING):
        return None
    cause = state.failure or Cause(error=f"it ended as {state.status}", fix="resume the run")
    step = f"{cause.step} of fetch job {job_id}" if cause.step else f"fetch job {job_id}"
    return Cause(step, cause.node, cause.error, cause.fix.replace("see logs/", f"see {run.point(name).logs}/"))

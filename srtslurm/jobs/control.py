"""Submitting, following, resuming and cancelling a run's jobs. Each is safe while another is at work."""

import contextlib
import dataclasses
import os
import platform
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import local, slurm
from srtslurm.jobs.status import JobStatus, Run
from srtslurm.rundir.layout import JobDir
from srtslurm.rundir.ledger import CLAIM_S, Submission

Announce = Callable[[str, str], None]  # is told the name and id of each job submitted


def submit_due(run: Run, announce: Announce, jobs: dict[str, JobStatus] | None = None) -> int:
    """Submit the jobs that are due, as far as the run's cap allows, and return how many still are.

    A local run has a cap of one, and its supervisor is detached: it outlives the caller unless it is cancelled.
    """
    cap = run.manifest["max_queued_jobs"]
    jobs = run.survey(thorough=bool(cap)) if jobs is None else jobs
    due = [name for name, job in jobs.items() if job.due and not job.active]
    room = len(due)
    if due and cap:
        others = run.survey([name for name in run.members if name not in run.jobs])
        room = max(0, cap - sum(job.active for job in (jobs | others).values()))
    for name in due[:room]:
        with _uninterrupted():
            if job_id := _submit(run, name, jobs[name].submission.number + 1):
                announce(name, job_id)
                if run.manifest["links"]:
                    _link(run, name, job_id)
    return len(due[room:])


def follow(run: Run, announce: Announce | None) -> Iterator[dict[str, JobStatus]]:
    """The jobs' statuses, again and again until all have ended. With `announce`, it also feeds a capped run."""
    capped = bool(run.manifest["max_queued_jobs"]) and not run.manifest["dry_run"]
    jobs: dict[str, JobStatus] = {}
    watched = run.jobs
    while True:
        jobs |= run.survey(watched, thorough=capped)  # under a cap, a job holds its place until it is quite gone
        yield jobs
        if run.local or not shutil.which("squeue"):  # then no answer will come later either
            _require_answers(jobs)
        if not any(job.active or (capped and job.due) for job in jobs.values()):
            return
        if capped and announce:
            submit_due(run, announce, jobs)
        watched = [name for name, job in jobs.items() if job.active or not job.ok]
        time.sleep((0.05 if run.local else 0.5) + min(10, len(watched) / 200))  # spare the file system


def resume(run: Run) -> list[str]:
    """Make due every job that has ended with something missing, and return their names."""
    if run.manifest["dry_run"]:
        raise UserError(f"{run.folder.path} is a dry run's output; start the sweep with `srtslurm submit`")
    jobs = _confirmed(run)
    _require_answers(jobs)
    again = [name for name, job in jobs.items() if not job.ok and not job.active]
    for name in again:
        run.ledger(name).request(jobs[name].submission.number + 1)
    return again


def cancel(run: Run, patience_s: float = 60) -> tuple[list[str], list[str]]:
    """The jobs that were cancelled, and those of them that have not yet stopped."""
    due = [name for name in run.jobs if run.ledger(name).requested() > run.ledger(name).latest().number]
    for name in due:
        run.ledger(name).withdraw()
    jobs = run.survey(thorough=True)
    _require_answers(jobs)
    stopped: list[str] = []
    deadline = time.monotonic() + patience_s
    while (left := [name for name, job in jobs.items() if job.active]) and time.monotonic() < deadline:
        # One that is half submitted has no id yet, and must not hold up the others.
        fresh = [name for name in left if name not in stopped and jobs[name].submission.job_id]
        for name in fresh:
            run.ledger(name).withdraw()
        _stop(run, [jobs[name].submission for name in fresh])
        stopped += fresh
        time.sleep(0.1)
        jobs = run.survey(left, thorough=True)
    return list(dict.fromkeys([*stopped, *due])), left


def _confirmed(run: Run) -> dict[str, JobStatus]:
    """A survey in which no job is half submitted, nor, if a short wait will do, on its way out of the queue."""
    deadline = time.monotonic() + 30
    while True:
        jobs = run.survey(thorough=True)
        unsure = any(job.state == "SUBMITTING" for job in jobs.values())
        if not unsure and not (any(job.leaving for job in jobs.values()) and time.monotonic() < deadline):
            return jobs
        time.sleep(0.2)


def _require_answers(jobs: dict[str, JobStatus]) -> None:
    for job in jobs.values():
        for name, point in job.points.items():
            if point.status == "unknown":
                raise UserError(f"cannot tell whether {name} is still running: {point.detail}")


def _stop(run: Run, submissions: list[Submission]) -> None:
    if run.local:
        for submission in submissions:
            local.cancel(submission)
    elif submissions:
        from srtslurm.jobs import tracking

        tracking.cancel([submission.job_id for submission in submissions])


def _submit(run: Run, name: str, number: int) -> str:
    """The new job's id, or nothing if someone else got there first."""
    if missing := [variable for variable in run.manifest["environment"] if variable not in os.environ]:
        raise UserError(f"the recipe takes {', '.join(missing)} from the environment; export it")
    job, ledger = run.folder.job(name), run.ledger(name)
    if not run.local and str(job.path.parent.parent) != run.manifest["path"]:
        raise UserError(f"the run's scripts expect it at {run.manifest['path']}; move it back there")
    title = run.manifest["title"] or name
    claim = Submission(number, time.time(), "", os.getuid(), str(job.script), title, platform.node())
    if not ledger.claim(claim):
        return ""
    try:
        submission = _start(run, job, claim)
    except (slurm.SlurmError, OSError) as error:
        if not isinstance(error, slurm.NoAnswerError):  # or else it may be queued, and will be found there
            ledger.release(claim)
        raise UserError(f"{name} was not submitted: {error}") from None
    ledger.record(submission)
    if not ledger.requested():  # cancelled in the meantime
        _stop(run, [submission])
    return submission.job_id


def _start(run: Run, job: JobDir, claim: Submission) -> Submission:
    cwd = Path(run.manifest["cwd"]) if Path(run.manifest["cwd"]).is_dir() else job.path
    if not run.local:
        return dataclasses.replace(claim, job_id=slurm.sbatch(job.script, cwd, CLAIM_S - 10))
    job_id = f"local-{os.urandom(4).hex()}"
    process = local.start(run.folder, job, job_id, cwd, Path(run.manifest["tools"]))
    return dataclasses.replace(claim, job_id=job_id, process=process)


def _link(run: Run, name: str, job_id: str) -> None:
    """Pipelines written for srtctl read outputs/<job id>/logs/, and follow sweep_<job id>.log there."""
    point, log = run.folder.point(name), run.folder.job(name).log(job_id)
    link = Path(run.manifest["links"], job_id)
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.is_symlink():  # Slurm has used this id before
        link.unlink()
    link.symlink_to(os.path.relpath(point.path, link.parent.resolve()))
    log.touch()
    (point.logs / log.name).hardlink_to(log)  # unlike a symbolic link, it survives being archived


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and its kin, so that a job that was submitted is also written down."""
    caught: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {kind: signal.signal(kind, lambda number, _: caught.append(number)) for kind in kinds}
    try:
        yield
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
        for number in caught:
            signal.raise_signal(number)

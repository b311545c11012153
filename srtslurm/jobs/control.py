"""Submitting, following, resuming and cancelling a run's jobs. Each is safe while another is at work."""

import contextlib
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import fetch, fetch_record, local, slurm
from srtslurm.jobs.launch import Launcher, OnSubmit
from srtslurm.jobs.status import JobStatus, Tracker
from srtslurm.jobs.tracking import OUT_OF_SIGHT, SUBMITTING
from srtslurm.rundir.files import read_json, write_json
from srtslurm.rundir.layout import JobDir
from srtslurm.rundir.points import read_point
from srtslurm.rundir.status import Status


@dataclass(frozen=True)
class Cancellation:
    cancelled: list[str]  # the names of jobs
    still_running: list[str]


def submit_due(tracker: Tracker, on_submit: OnSubmit | None = None, jobs: dict[str, JobStatus] | None = None) -> int:
    """Submit the jobs that are due, as far as the run's cap allows, and return how many still are.

    A local run has a cap of one, and its supervisor is detached: it outlives the caller unless it is cancelled.
    """
    cap = tracker.max_queued_jobs
    if jobs is None:  # the ledgers are quick to read, and spare reading the points of jobs that are long done
        jobs = tracker.poll([name for name in tracker.jobs if tracker.ledger(name).is_due()], thorough=bool(cap))
    due = [name for name, job in jobs.items() if job.due and not job.active]
    room = len(due)
    if due and cap:
        others = tracker.poll(
            [name for name in tracker.members if name not in jobs and tracker.ledger(name).may_be_live()]
        )
        room = max(0, cap - sum(job.active for job in (jobs | others).values()))
    if due[:room]:
        batches = {tracker.batches[name].number: tracker.batches[name] for name in due[:room]}
        after = {number: fetch.start(tracker.folder, batch) for number, batch in batches.items()}
        Launcher(tracker, on_submit, after).submit({name: jobs[name].submission for name in due[:room]})
    return len(due[room:])


def follow(tracker: Tracker, *, submit: bool, on_submit: OnSubmit | None = None) -> Iterator[dict[str, JobStatus]]:
    """The jobs' statuses, again and again until all have ended. With `submit`, it also feeds a capped run."""
    tracker.keeps_endings = submit
    jobs: dict[str, JobStatus] = {}
    while True:
        tracker.refresh()
        capped = bool(tracker.max_queued_jobs) and not tracker.manifest.dry_run
        watched = [name for name in tracker.jobs if name not in jobs or jobs[name].active or not jobs[name].complete]
        jobs |= tracker.poll(watched, thorough=capped)  # under a cap, a job holds its place until it is quite gone
        yield jobs
        can_ask = not tracker.local and shutil.which("squeue")
        _require_answers(job for job in jobs.values() if not can_ask or job.sighting.state == OUT_OF_SIGHT)
        if submit:
            with contextlib.suppress(slurm.SlurmError):  # a stray ends by itself as soon as it starts
                _stop_strays(jobs.values())
        if not any(job.active or (capped and job.due) for job in jobs.values()):
            return
        if capped and submit:
            submit_due(tracker, on_submit, jobs)
        pause_s = 0.05 if tracker.local else 0.5
        time.sleep(pause_s + min(10, len(watched) / 200))  # spare the file system


def resume(tracker: Tracker) -> list[str]:
    """Make due every job that has ended with something missing, and return their names. A refusal changes nothing."""
    if tracker.manifest.dry_run:
        raise UserError(f"{tracker.folder.path} is a dry run's output; start the sweep with `srtslurm submit`")
    if not tracker.local:
        slurm.require()
    tracker.refresh()
    tracker.keeps_endings = True
    jobs = _poll_until_sure(tracker)
    _require_answers(jobs.values())
    again = [name for name, job in jobs.items() if not job.complete and not job.active]
    for name in again:
        if jobs[name].sighting.state == OUT_OF_SIGHT:
            raise UserError(f"cannot resume {name} from here: {jobs[name].sighting.reason}")
    Launcher(tracker).check(again)
    _stop_strays(jobs.values())
    for name in again:
        if tracker.manifest.format == 1:
            _reopen_points(tracker, name)
        _replace_lost_pythons(tracker.folder.job(name))
        tracker.ledger(name).request(jobs[name].submission.number + 1)
    return again


def cancel(tracker: Tracker, patience_s: float = 60) -> Cancellation:
    tracker.refresh()
    tracker.keeps_endings = True
    withdrawn = []
    for name in tracker.jobs:
        ledger = tracker.ledger(name)
        latest = ledger.latest()
        if ledger.is_due():
            withdrawn.append(name)
            ledger.withdraw()
        elif latest.number and not latest.job_id:  # should Slurm accept it yet, it then ends as it starts
            ledger.withdraw()
    jobs = tracker.poll(thorough=True)
    _require_answers(jobs.values())
    _stop_strays(jobs.values())
    stopped: dict[str, JobStatus] = {}
    deadline = time.monotonic() + patience_s
    while True:
        # One that is half submitted has no id yet, and must not hold up the others.
        fresh = {name: job for name, job in jobs.items() if job.sighting.live and name not in stopped}
        _stop(tracker, fresh)
        stopped |= fresh
        left = [name for name, job in jobs.items() if job.active]
        if not left or time.monotonic() > deadline:
            if len(tracker.jobs) == len(tracker.members):  # one job's cancelling leaves the others their fetch
                for path in fetch_record.fetch_runs(tracker.folder):
                    cancel(Tracker.open(path), patience_s)
            return Cancellation(list(dict.fromkeys([*stopped, *withdrawn])), left)
        time.sleep(0.1)
        jobs = tracker.poll(left, thorough=True)


def drop_replaced(tracker: Tracker) -> None:
    """Take jobs out of the queue that the run no longer wants anything from. Those that have started carry on."""
    jobs = tracker.poll([job for job in tracker.jobs if all(map(tracker.run.is_replaced, tracker.members[job]))])
    with contextlib.suppress(slurm.SlurmError):  # such a job does nothing when it starts
        _stop(tracker, {name: job for name, job in jobs.items() if job.sighting.state == "PENDING"})


def _poll_until_sure(tracker: Tracker) -> dict[str, JobStatus]:
    """Statuses in which no job is half submitted, nor, if a short wait will do, on its way out of the queue."""
    deadline = time.monotonic() + 30
    while True:
        jobs = tracker.poll(thorough=True)
        submitting = any(job.sighting.state == SUBMITTING for job in jobs.values())
        leaving = any(job.leaving for job in jobs.values()) and time.monotonic() < deadline
        if not submitting and not leaving:
            return jobs
        time.sleep(0.2)


def _require_answers(jobs: Iterable[JobStatus]) -> None:
    for job in jobs:
        for name, point in job.points.items():
            if point.status is Status.UNKNOWN:
                raise UserError(f"cannot tell whether {name} is still running: {point.detail}")


def _stop(tracker: Tracker, jobs: Mapping[str, JobStatus]) -> None:
    for name in jobs:
        tracker.ledger(name).withdraw()
    if tracker.local:
        for job in jobs.values():
            local.cancel(job.submission)
    else:
        _scancel((job.sighting.cluster, job.sighting.job_id) for job in jobs.values())


def _stop_strays(jobs: Iterable[JobStatus]) -> None:
    strays = []
    for job in jobs:
        strays += [(stray.cluster, job_id) for stray in job.strays for job_id in (stray.job_id, *stray.duplicates)]
        strays += [(job.sighting.cluster, job_id) for job_id in job.sighting.duplicates]
    _scancel(strays)


def _scancel(jobs: Iterable[tuple[str, str]]) -> None:
    by_cluster: dict[str, list[str]] = {}
    for cluster, job_id in jobs:
        by_cluster.setdefault(cluster, []).append(job_id)
    for cluster, job_ids in by_cluster.items():
        slurm.scancel(job_ids, cluster)


def _reopen_points(tracker: Tracker, job: str) -> None:
    """The supervisor that a format-1 run carries passes over a point whose state is ok, whatever it has lost since."""
    for name in tracker.members[job]:
        point = read_point(tracker.folder.point(name))
        if point.state and point.state.status is Status.OK and point.outcome() is None:
            write_json(point.folder.state, read_json(point.folder.state) | {"status": Status.FAILED})


def _replace_lost_pythons(job: JobDir) -> None:
    """Point a job at today's Pythons where its own have been deleted. It is the one change made to a frozen job."""
    try:
        spec = read_json(job.spec)  # not as a record, since an earlier release may have written it
        lost = [architecture for architecture, path in spec["pythons"].items() if not Path(path).exists()]
    except (OSError, ValueError, LookupError, TypeError):
        return  # its supervisor will name the file
    if not lost:
        return

    from srtslurm.jobs import staging
    from srtslurm.site.site import load_cluster

    current = staging.pythons(load_cluster())
    spec["pythons"] |= {architecture: current[architecture] for architecture in lost if architecture in current}
    write_json(job.spec, spec)

"""What has become of a run's points: their own records, held against what Slurm or this machine says of their jobs."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import fetch_record, local
from srtslurm.jobs.activity import activity
from srtslurm.jobs.reasons import lasting_cause
from srtslurm.jobs.slurm import ENDINGS, GONE
from srtslurm.jobs.tracking import NO_ANSWER, OUT_OF_SIGHT, SUBMITTING, Sighting, SlurmWatcher
from srtslurm.rundir.layout import PointDir, RunDir
from srtslurm.rundir.ledger import CLAIM_S, Ledger, Submission
from srtslurm.rundir.manifest import Batch
from srtslurm.rundir.points import StoredPoint, read_point
from srtslurm.rundir.reader import PLAIN_READER, FileReader
from srtslurm.rundir.records import DamagedFileError, revised
from srtslurm.rundir.runs import StoredRun, is_run, read_run
from srtslurm.rundir.state import Cause, Progress, State
from srtslurm.rundir.status import Status

_MANY_POINTS = 50
STARTED = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT")


@dataclass(frozen=True)
class PointStatus:
    status: Status
    job_id: str = ""
    failure: Cause | None = None
    detail: str = ""  # what it is doing or waiting for
    mismatches: tuple[str, ...] = ()  # between the recipe's identity and what ran
    url: str = ""  # while its deployment is up
    progress: Progress | None = None  # of the measurement under way
    held: bool = False  # it has failed, and its steps are left running to be looked into
    resumable: bool = False  # it has something left to measure, and no job that will
    replaced: bool = False  # the run was extended with a sweep that wants nothing from it


@dataclass(frozen=True)
class PointRecord:
    """The little of a point's folder that its status depends on."""

    state: State | None = None
    outcome: Status | None = None  # None while another attempt would have something to do
    flaw: PointStatus | None = None  # what is wrong with its files or measurements, where its state does not say
    replaced: bool = False


@dataclass(frozen=True)
class JobStatus:
    submission: Submission
    sighting: Sighting  # without a state if the job was never submitted, or there was no need to ask
    complete: bool  # none of its points has anything left to measure
    due: bool  # a submission is wanted and has not been made
    points: dict[str, PointStatus] = field(default_factory=dict)
    strays: tuple[Sighting, ...] = ()  # live jobs that a later submission has replaced

    @property
    def ok(self) -> bool:
        return all(point.status is Status.OK or point.replaced for point in self.points.values())

    @property
    def active(self) -> bool:
        """Whether the job is alive, or may be."""
        if self.sighting.state == OUT_OF_SIGHT:
            return any(point.status is Status.UNKNOWN for point in self.points.values())
        return self.sighting.live or self.sighting.state in (NO_ANSWER, SUBMITTING)

    @property
    def leaving(self) -> bool:
        """Whether something is missing that the job will not supply, although it has not quite ended."""
        if self.complete:
            return False
        if self.sighting.state == "RUNNING":
            return all(point.status.ended for point in self.points.values())
        return self.sighting.state == "COMPLETING"


class Tracker:
    """Reads the status of a run's jobs, or of some of them."""

    def __init__(self, run: StoredRun, only: Iterable[str] | None = None) -> None:
        self.folder = run.folder
        self.manifest = run.manifest
        self.local = run.manifest.launcher == "local"
        self.keeps_endings = False  # commands that act on the run turn this on; reading writes nothing
        self.damaged: dict[Path, DamagedFileError] = {}  # every file that it had to do without
        self._only = None if only is None else list(only)
        self._watcher = SlurmWatcher()
        self._adopt(run)

    @classmethod
    def open(cls, path: Path) -> "Tracker":
        """Track a run's folder, or the job of a point's folder such as outputs/<job id>."""
        path = path.resolve()
        if is_run(RunDir(path)):
            return cls(read_run(RunDir(path)))
        if path.is_dir() and is_run(RunDir(path.parent.parent)):
            run = read_run(RunDir(path.parent.parent))
            jobs = [job for job, points in run.members().items() if path.name in points]
            if jobs:
                return cls(run, jobs)
        raise UserError(f"{path} is not a run; give the folder that `srtslurm submit` printed")

    def _adopt(self, run: StoredRun) -> None:
        self.run = run
        self.members = run.members()
        self._reader = _reader_for(run)
        self.batches: dict[str, Batch] = {job: batch for batch in run.batches for job in batch.members}
        self.jobs = list(self.members) if self._only is None else self._only
        self._note(run.damaged)

    def refresh(self) -> None:
        """Take in the batches that were added since the run was read."""
        if not self.folder.manifest.exists():
            raise UserError(f"{self.folder.path} has been deleted or moved")
        if self.folder.batch(len(self.run.batches) + 1).exists():
            self._adopt(read_run(self.folder))

    @property
    def max_queued_jobs(self) -> int | None:
        return 1 if self.local else self.run.batches[-1].max_queued_jobs

    def ledger(self, job: str) -> Ledger:
        return Ledger(self.folder.job(job), self._reader)

    def poll(
        self,
        jobs: Sequence[str] | None = None,
        *,
        thorough: bool = False,
        known: Mapping[str, StoredPoint] | None = None,
    ) -> dict[str, JobStatus]:
        """The status of each job.

        `thorough` also asks about jobs that were seen to end, or have nothing left to do, yet may still be alive.
        `known` holds points that the caller has read already.
        """
        ledgers = {job: self.ledger(job) for job in (self.jobs if jobs is None else jobs)}
        submissions = {job: ledger.latest() for job, ledger in ledgers.items()}
        points = {job: self._read_points(job, known or {}) for job in ledgers}
        endings = {job: _kept_ending(ledgers[job], each) for job, each in submissions.items() if each.number}
        asked = [job for job in endings if thorough or _needs_asking(points[job], endings[job])]
        replaced = [
            (job, ledgers[job].submission(number)) for job in asked for number in range(1, submissions[job].number)
        ]
        replaced = [(job, earlier) for job, earlier in replaced if earlier.token and not self.local]
        news = [each.state and each.state.status for job in asked for each in points[job].values()]
        seen = self._look([submissions[job] for job in asked] + [earlier for _, earlier in replaced], news)

        sightings = {job: Sighting(ending) for job, ending in endings.items()}
        for job, sighting in zip(asked, seen, strict=False):
            if not submissions[job].job_id and sighting.job_id:  # its submitter has not written the id down
                submissions[job] = revised(submissions[job], job_id=sighting.job_id)
            sightings[job] = self._reconcile(ledgers[job], submissions[job], sighting, endings[job])
            if sightings[job].state in ENDINGS and not _is_complete(points[job]):
                points[job] = self._read_points(job, {}, fresh=True)  # it may have finished while we asked
        strays: dict[str, list[Sighting]] = {}
        for (job, _), sighting in zip(replaced, seen[len(asked) :], strict=True):
            if sighting.live:
                strays.setdefault(job, []).append(sighting)

        statuses = {}
        for job, ledger in ledgers.items():
            status = _judge(ledger, submissions[job], sightings.get(job, Sighting("")), points[job])
            self._blame_fetch(job, status, ledger)
            statuses[job] = revised(status, strays=tuple(strays[job])) if job in strays else status
            self._note(ledger.damaged)
        return statuses

    def _blame_fetch(self, job: str, status: JobStatus, ledger: Ledger) -> None:
        """Slurm cancels a job whose fetch job has failed."""
        cancelled = [name for name, point in status.points.items() if point.status in (Status.CANCELLED, Status.LOST)]
        if self.local or not cancelled or not ledger.requested() or ledger.start(status.submission.number):
            return
        if cause := fetch_record.failure(self.folder, self.batches[job].number):
            for name in cancelled:
                status.points[name] = revised(status.points[name], status=Status.FAILED, failure=cause)

    def _look(self, submissions: list[Submission], news: object) -> list[Sighting]:
        if self.local:
            return [local.look(each) for each in submissions]
        return self._watcher.look(submissions, news)

    def _reconcile(self, ledger: Ledger, submission: Submission, sighting: Sighting, kept: str) -> Sighting:
        """Weigh what was just seen of a job against how it was once seen to end."""
        if not submission.job_id and sighting.state == GONE:
            if time.time() - submission.time < CLAIM_S:
                return Sighting(SUBMITTING, reason="being submitted")
            return sighting  # not kept, as a stalled controller may accept the job yet
        if sighting.state in (GONE, NO_ANSWER, OUT_OF_SIGHT) and kept:
            return Sighting(kept)
        ending = sighting.state if sighting.state in ENDINGS else ""  # a requeued job loses its own
        if self.keeps_endings and ending != kept:
            ledger.keep_ending(submission, ending)
        return sighting

    def _read_points(self, job: str, known: Mapping[str, StoredPoint], fresh: bool = False) -> dict[str, PointRecord]:
        points = {}
        for name in self.members[job]:
            stored = known.get(name)
            folder = stored.folder if stored else self.folder.point(name)
            if fresh:  # NFS may go on showing a file that another host has replaced, until its folder is opened
                with contextlib.suppress(OSError):
                    os.scandir(folder.path).close()
            if not stored and _is_untouched(folder):
                points[name] = PointRecord(replaced=self.run.is_replaced(name))
                continue
            stored = self.run.as_listed(stored or read_point(folder, self._reader))
            self._note(stored.damaged)
            points[name] = PointRecord(stored.state, stored.outcome(), _flaw(stored), self.run.is_replaced(name))
        return points

    def _note(self, damaged: Iterable[DamagedFileError]) -> None:
        self.damaged.update((error.path, error) for error in damaged)


def point_statuses(run: StoredRun, points: Mapping[str, StoredPoint]) -> dict[str, PointStatus]:
    """The status of these points, and of those that share their jobs."""
    jobs = [job for job, names in run.members().items() if any(name in points for name in names)]
    return points_of(Tracker(run, jobs).poll(known=points))


def points_of(jobs: Mapping[str, JobStatus]) -> dict[str, PointStatus]:
    return {name: point for job in jobs.values() for name, point in job.points.items()}


def tail(path: Path, count: int) -> list[str]:
    """The last lines of a log, however large it is."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4096 * count))
            return file.read().decode(errors="replace").splitlines()[-count:]
    except FileNotFoundError:
        return []


def _reader_for(run: StoredRun) -> FileReader:
    if len(run.manifest.points) < _MANY_POINTS:
        return PLAIN_READER

    from srtslurm.jobs.quick_reader import QuickReader, is_current  # importing it takes as long as reading those

    return QuickReader(is_current(run))


def _is_untouched(folder: PointDir) -> bool:
    """Whether no supervisor has begun the point, which spares reading the rest of a large sweep's queued points."""
    try:
        return {"state.json", "measurements", "attempts"}.isdisjoint(os.listdir(folder.path))  # noqa: PTH208 - faster
    except OSError:
        return False


def _flaw(point: StoredPoint) -> PointStatus | None:
    for measurement in point.measurements.values():
        if measurement.status in (Status.MISSING, Status.UNREADABLE):
            return PointStatus(measurement.status, failure=Cause(error=measurement.error))
    if point.damaged:
        return PointStatus(Status.UNREADABLE, failure=Cause(error=str(point.damaged[-1])))
    for measurement in point.measurements.values():
        if measurement.status is Status.CHECK_FAILED:
            return PointStatus(Status.FAILED, failure=Cause(error=measurement.error))
    if point.state and point.state.status is Status.OK and point.outcome() is None:
        return PointStatus(Status.MISSING, failure=Cause(error="a planned measurement has no finished record"))
    return None


def _kept_ending(ledger: Ledger, submission: Submission) -> str:
    ending = ledger.ending(submission)
    return ending if ending in ENDINGS else ""


def _is_complete(points: Mapping[str, PointRecord]) -> bool:
    return all(point.outcome is not None or point.replaced for point in points.values())


def _needs_asking(points: Mapping[str, PointRecord], kept_ending: str) -> bool:
    if any(point.state and point.state.status is Status.RUNNING for point in points.values()):
        return True
    return not kept_ending and any(point.outcome is None for point in points.values())


def _judge(ledger: Ledger, submission: Submission, sighting: Sighting, points: dict[str, PointRecord]) -> JobStatus:
    requested = ledger.requested()
    complete = _is_complete(points)
    job = JobStatus(submission, sighting, complete, due=not complete and requested > submission.number)
    states = {name: each.state for name, each in points.items() if each.state and _is_from(each.state, submission)}
    last = max(states.values(), key=lambda state: state.started, default=None)
    alive = bool(sighting.state) and sighting.state not in ENDINGS
    for name, point in points.items():
        state = states.get(name)
        still_stopping = sighting.live and state is not None and state.status is Status.RUNNING
        if point.outcome is not None and not still_stopping:
            status = _settled(point, point.outcome)
        elif state and state.status is Status.OK and point.flaw and not job.due:
            status = revised(point.flaw, job_id=state.job_id)
        elif state and not submission.number:  # the script was started by hand, so the supervisor's word is all
            status = _as_reported(state)
        elif alive:
            status = _while_alive(state if submission.job_id else None, submission, sighting)
        elif point.replaced and state is None:
            status = PointStatus(Status.CANCELLED)
        elif job.due:
            status = PointStatus(Status.PENDING, detail="not submitted yet")
        elif not submission.number:
            status = PointStatus(Status.CANCELLED)
        elif point.state is None and point.flaw:
            status = revised(point.flaw, job_id=submission.job_id)
        else:
            status = _after_end(ledger, job, state, last, withdrawn=not requested)
        if point.replaced:
            status = revised(status, replaced=True, detail="replaced")
        elif point.outcome is None and not alive:
            status = revised(status, resumable=True)
        job.points[name] = status
    return job


def _is_from(state: State, submission: Submission) -> bool:
    if state.submission:
        return state.submission == submission.number
    return submission.job_id in ("", state.job_id)


def _settled(point: PointRecord, outcome: Status) -> PointStatus:
    status = _as_reported(point.state) if point.state else PointStatus(outcome)
    failure = None
    if outcome is not Status.OK:
        failure = status.failure or (point.flaw.failure if point.flaw else None)
    return revised(status, status=outcome, failure=failure, detail="", url="", progress=None)


def _while_alive(state: State | None, submission: Submission, sighting: Sighting) -> PointStatus:
    if sighting.state in (NO_ANSWER, OUT_OF_SIGHT):
        if state and state.status.ended:
            return _as_reported(state)
        return PointStatus(Status.UNKNOWN, submission.job_id, detail=sighting.reason)
    if sighting.state not in STARTED:
        reason = sighting.state.lower() if sighting.reason in ("", "None") else sighting.reason
        cause = lasting_cause(reason)
        return PointStatus(
            Status.QUEUED, submission.job_id, cause, f"{reason}, which waiting will not clear" if cause else reason
        )
    if state and state.held_until and not state.ended:
        until = time.strftime("%H:%M", time.localtime(state.held_until))
        return revised(_as_reported(state), detail=f"its nodes are held until {until}", held=True)
    if state:
        return _as_reported(state)
    return PointStatus(Status.QUEUED, submission.job_id, detail="its job has started")


def _after_end(ledger: Ledger, job: JobStatus, state: State | None, last: State | None, withdrawn: bool) -> PointStatus:
    """`last` is the state of the point that the job was at when it ended."""
    ending = ENDINGS.get(job.sighting.state, Status.LOST)
    job_id = job.submission.job_id
    if state and state.status.ended:
        # A supervisor sees a signal or a dead step. Slurm knows why.
        overruled = ending is Status.NODE_FAIL or (ending.interrupted and state.status is Status.CANCELLED)
        if overruled and state is last:
            return revised(_as_reported(state), status=ending)
        return _as_reported(state)
    if ending is not Status.LOST:
        return PointStatus(ending, job_id)
    if last and last.status.interrupted:  # the job stopped before this point's turn
        return PointStatus(last.status, job_id)
    if withdrawn:
        return PointStatus(Status.CANCELLED, job_id)
    if not job_id and not last:
        return PointStatus(Status.PENDING, detail="its submission was cut short")
    log = ledger.job.log(job_id)
    last_words = [] if last else tail(log, 1)
    if last_words:
        return PointStatus(Status.FAILED, job_id, Cause("supervisor", error=last_words[0], fix=f"see {log}"))
    error = f"the supervisor ended without a word ({job.sighting.state.lower().replace('_', ' ')})"
    return PointStatus(Status.LOST, job_id, Cause("supervisor", error=error, fix=f"see {log}"))


def _as_reported(state: State) -> PointStatus:
    status = PointStatus(state.status, state.job_id, state.failure, mismatches=state.provenance.mismatches)
    if state.status is Status.RUNNING:
        return revised(status, detail=activity(state), url=state.url, progress=state.progress)
    return status

"""What has become of a run's points: the supervisors' word, held against Slurm's or this machine's."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.jobs import local
from srtslurm.jobs.slurm import ENDINGS
from srtslurm.rundir.files import read_json
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.ledger import CLAIM_S, Ledger, Submission
from srtslurm.rundir.old import FORMAT

State = dict[str, Any]  # a point's state.json; empty if it has none
STARTED = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT")
INTERRUPTIONS = ("cancelled", "timeout", "preempted", "node_fail")


@dataclass(frozen=True)
class PointStatus:
    # pending (not submitted yet), queued, running, ok, failed, cancelled, timeout, preempted, node_fail,
    # lost (its supervisor vanished), or unknown (whoever runs it cannot be asked from here)
    status: str
    job_id: str = ""
    failure: dict[str, str] | None = None  # step, node, error, fix
    detail: str = ""  # what it is doing or waiting for
    mismatches: tuple[str, ...] = ()  # between the recipe's identity and what ran


@dataclass(frozen=True)
class JobStatus:
    submission: Submission
    state: str  # Slurm's word; empty if it was never submitted or had no need to be asked about
    due: bool  # a submission is wanted and has not been made
    points: dict[str, PointStatus]

    @property
    def ok(self) -> bool:
        return all(point.status == "ok" for point in self.points.values())

    @property
    def active(self) -> bool:
        return bool(self.state) and self.state not in ENDINGS

    @property
    def leaving(self) -> bool:
        """Something is missing and the job will not supply it, but it has not quite ended."""
        busy = any(point.status in ("queued", "running") for point in self.points.values())
        return not self.ok and (self.state == "COMPLETING" or (self.state == "RUNNING" and not busy))


class Run:
    """A run directory, or some of its jobs."""

    def __init__(self, folder: RunDir, jobs: Iterable[str] | None = None) -> None:
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = read_json(folder.manifest)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {folder.manifest}: {error}") from None
        if self.manifest.get("format") != FORMAT:
            raise UserError(f"{folder.path} has format {self.manifest.get('format')}, not {FORMAT}; upgrade srtslurm")
        self.members: dict[str, list[str]] = self.manifest["members"]
        self.jobs = list(self.members if jobs is None else jobs)
        self.local = self.manifest["launcher"] == "local"

    @classmethod
    def open(cls, path: Path) -> "Run":
        """A run's folder is all its jobs. A point's folder, such as outputs/<job id>, is the job that runs it."""
        path = path.resolve()
        if RunDir(path).manifest.is_file():
            return cls(RunDir(path))
        if path.is_dir() and RunDir(path.parent.parent).manifest.is_file():
            run = cls(RunDir(path.parent.parent))
            run.jobs = [job for job, points in run.members.items() if path.name in points]
            if run.jobs:
                return run
        raise UserError(f"{path} is not a run; give the folder that `srtslurm submit` printed")

    def ledger(self, job: str) -> Ledger:
        return Ledger(self.folder.job(job))

    def survey(self, jobs: Sequence[str] | None = None, *, thorough: bool = False) -> dict[str, JobStatus]:
        """`thorough` also asks about jobs that were seen to end, or whose points are all ok, yet may still be alive."""
        submissions = {job: self.ledger(job).latest() for job in (self.jobs if jobs is None else jobs)}
        states = {job: self._states(job) for job in submissions}
        news = [[state.get("status") for state in each.values()] for each in states.values()]
        answers: dict[str, dict[str, str]] = {}
        unsettled = {}
        for (job, submission), statuses in zip(submissions.items(), news, strict=True):
            if submission.number and (thorough or set(statuses) != {"ok"}):
                answers[job] = {"State": self.ledger(job).ending(submission)}
                if thorough or not answers[job]["State"] or "running" in statuses:
                    unsettled[job] = submission
        for job, answer in zip(unsettled, self._look(list(unsettled.values()), news) if unsettled else [], strict=True):
            submissions[job], answers[job] = self._settle(job, submissions[job], answer, answers[job]["State"])
            if answers[job]["State"] in ENDINGS:
                states[job] = self._states(job, final=True)  # again: it may have finished while we asked
        return {job: self._judge(job, submissions[job], answers.get(job, {}), states[job]) for job in submissions}

    @functools.cached_property
    def _look(self) -> Callable[[Sequence[Submission], object], list[dict[str, str]]]:
        if self.local:
            return lambda submissions, _: [local.look(each) for each in submissions]
        from srtslurm.jobs.tracking import Watcher

        return Watcher().look

    def _states(self, job: str, final: bool = False) -> dict[str, State]:
        return {name: _read_state(self.folder.point(name).state, final) for name in self.members[job]}

    def _settle(
        self, job: str, submission: Submission, answer: dict[str, str], known: str
    ) -> tuple[Submission, dict[str, str]]:
        if not submission.job_id and answer["State"] != "UNKNOWN":
            # Whoever is submitting it has not written its id down, and may have been killed.
            if answer["State"] not in ENDINGS:
                return dataclasses.replace(submission, job_id=answer["JobID"]), answer
            if time.time() - submission.time < CLAIM_S:
                return submission, {"State": "SUBMITTING", "Reason": "being submitted"}
        if known and answer["State"] in ("GONE", "UNKNOWN"):
            return submission, {"State": known}
        ending = answer["State"] if answer["State"] in ENDINGS else ""  # a requeued job loses its own
        unseen = ending == "GONE" and not self.folder.job(job).log(submission.job_id).exists()
        if ending != known and not unseen:  # it may be waiting in the queue of another cluster on this file system
            self.ledger(job).keep_ending(submission, ending)
        return submission, answer

    def _judge(self, job: str, submission: Submission, answer: dict[str, str], states: dict[str, State]) -> JobStatus:
        requested = self.ledger(job).requested()
        missing = any(state.get("status") != "ok" for state in states.values())
        result = JobStatus(submission, answer.get("State", ""), missing and requested > submission.number, {})
        # Without a submission on record, the script was started by hand, and the supervisor's word is all there is.
        own = {name: state for name, state in states.items() if submission.job_id in ("", state.get("job_id"))}
        last = max(own.values(), key=lambda state: state.get("started", 0), default={})
        for name, state in states.items():
            mine = own.get(name, {})
            if state.get("status") == "ok" or (state and not submission.number):
                point = _reported(state)
            elif result.active:
                point = _while_active(mine if submission.job_id else {}, result, answer.get("Reason", ""))
            elif result.due:
                point = PointStatus("pending", detail="not submitted yet")
            elif not submission.number:
                point = PointStatus("cancelled")
            else:
                point = self._after_end(job, result, mine, last, withdrawn=not requested)
            result.points[name] = point
        return result

    def _after_end(self, job: str, result: JobStatus, state: State, last: State, withdrawn: bool) -> PointStatus:
        ending, job_id = ENDINGS.get(result.state, "lost"), result.submission.job_id
        if state.get("status", "running") != "running":
            # A supervisor sees a signal or a dead step. Slurm knows why.
            overruled = ending == "node_fail" or (ending in INTERRUPTIONS and state["status"] == "cancelled")
            return _reported({**state, "status": ending} if overruled and state is last else state)
        if ending == "lost" and last.get("status") in INTERRUPTIONS:
            ending = last["status"]  # the job stopped before this point's turn
        if ending != "lost" or withdrawn:
            return PointStatus("cancelled" if ending == "lost" else ending, job_id)
        if not job_id and not last:
            return PointStatus("pending", detail="its submission was cut short")
        log = self.folder.job(job).log(job_id)
        lines = tail(log, 1) if not last else []
        vanished = f"the supervisor ended without a word ({result.state.lower().replace('_', ' ')})"
        failure = {"step": "supervisor", "node": "", "error": lines[0] if lines else vanished, "fix": f"see {log}"}
        return PointStatus("failed" if lines else "lost", job_id, failure)


def point_statuses(run: RunDir) -> dict[str, PointStatus]:
    return {name: point for job in Run(run).survey().values() for name, point in job.points.items()}


def tail(path: Path, count: int) -> list[str]:
    """The last lines of a log, however large it is."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4096 * count))
            return file.read().decode(errors="replace").splitlines()[-count:]
    except FileNotFoundError:
        return []


def _read_state(path: Path, final: bool) -> State:
    try:
        if final:  # NFS may go on showing a file that another host has replaced, until its folder is opened
            os.scandir(path.parent).close()
        return dict(read_json(path))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}; remove it to have the point run again") from None


def _while_active(state: State, job: JobStatus, reason: str) -> PointStatus:
    job_id = job.submission.job_id
    if job.state == "UNKNOWN" and state.get("status", "running") == "running":
        return PointStatus("unknown", job_id, detail=reason)
    if job.state not in (*STARTED, "UNKNOWN"):
        return PointStatus("queued", job_id, detail=job.state.lower() if reason in ("", "None") else reason)
    return _reported(state) if state else PointStatus("queued", job_id, detail="its job has started")


def _reported(state: State) -> PointStatus:
    detail = ""
    if state["status"] == "running":
        phase = (state.get("timeline") or [{}])[-1]
        detail = phase.get("phase", "") + (
            f" at concurrency {phase['concurrency']}" if phase.get("concurrency") else ""
        )
        if state.get("waiting_for") and not phase.get("concurrency"):
            detail += f", waiting for {state['waiting_for']}"
    mismatches = tuple(map(str, state.get("provenance", {}).get("mismatches") or ()))
    return PointStatus(state["status"], state.get("job_id", ""), state.get("failure"), detail, mismatches)

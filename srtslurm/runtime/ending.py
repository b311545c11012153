"""Notices that the job is being ended from outside, and works out by what."""

from __future__ import annotations

import asyncio
import contextlib
import re
import signal
import subprocess
from pathlib import Path

from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Job
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import log
from srtslurm.runtime.launchers import Launcher, slurm_ending
from srtslurm.runtime.nodes import Agents

_SIGNALS = {
    signal.SIGUSR2: Status.TIMEOUT,  # the script asks Slurm for it, ahead of the time limit
    signal.SIGTERM: Status.CANCELLED,
    signal.SIGINT: Status.CANCELLED,
    signal.SIGHUP: Status.CANCELLED,
}
_CAUSES = {
    Status.TIMEOUT: ("the job reached its time limit", "resume the run, or raise slurm.time_limit"),
    Status.CANCELLED: ("the job was cancelled", "resume the run to finish it"),
    Status.PREEMPTED: ("the job was preempted or requeued", "resume the run, unless Slurm starts the job again"),
    Status.NODE_FAIL: ("one of the job's nodes failed", "resume the run, unless Slurm starts the job again"),
}
_PREEMPTED = re.compile(r"\bPreemptTime=\d")
_ASK_S = 3
_LONGEST_GRACE_S = 3600


class Ending:
    def __init__(self, launcher: Launcher, agents: Agents, job: Job, job_log: Path) -> None:
        self._launcher = launcher
        self._agents = agents
        self._log = job_log
        # A requeued job appends to its log, so that holds an earlier ending too.
        self._log_start = job_log.stat().st_size if job_log.exists() else 0
        self._signalled: Status | None = None
        self._terminated = asyncio.Event()
        self._preempted: bool | None = None  # until Slurm has been asked
        self.begun = asyncio.Event()

        loop = asyncio.get_running_loop()
        for number, status in _SIGNALS.items():
            loop.add_signal_handler(number, self._take_signal, number, status)
        # While a preempted job has its grace, Slurm signals the steps but not the script.
        agents.on_cancel = lambda: self._begin(Status.CANCELLED, "Slurm is ending the job's steps")
        if launcher.local and job.time_limit_s:
            loop.call_later(job.time_limit_s, self._begin, Status.TIMEOUT, "the time is up")

    def _take_signal(self, number: signal.Signals, status: Status) -> None:
        if number is signal.SIGTERM:
            self._terminated.set()
        self._begin(status, f"got {number.name}")

    def _begin(self, status: Status, why: str) -> None:
        if not self.begun.is_set():
            self._signalled = status
            self.begun.set()
            log(f"{why}: stopping")

    def by_slurm(self) -> Status | None:
        """The reason that Slurm has given for ending the job. It writes that just before it sends the signal."""
        if self._launcher.local:
            return None
        about_job = ""
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            file.seek(self._log_start)
            about_job = "".join(line.decode(errors="replace") for line in file if b"*** JOB " in line)
        status = slurm_ending(about_job + self._agents.messages)
        if status is Status.CANCELLED and not about_job and self._is_preempted():
            return Status.PREEMPTED
        return status

    def _is_preempted(self) -> bool:
        """At the start of a grace time, Slurm's message is that of a plain cancellation. Only the controller knows."""
        if self._preempted is None:
            self._preempted = False
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                argv = ["scontrol", "show", "job", self._launcher.job_id]
                shown = subprocess.check_output(argv, env=self._launcher.env, timeout=_ASK_S)
                self._preempted = bool(_PREEMPTED.search(shown.decode(errors="replace")))
        return self._preempted

    async def outlast_grace(self) -> None:
        """Wait for Slurm to end a preempted job. Some releases requeue only a job that is still running by then."""
        if self._preempted and not self._terminated.is_set():
            log("waiting for the end of the grace time, so that Slurm can requeue the job")
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._terminated.wait(), _LONGEST_GRACE_S)

    def status(self) -> Status | None:
        """What the job is ending with, or None while it may go on."""
        if self._signalled is Status.TIMEOUT:
            # A site may send the script's own signal as notice of preemption.
            preempted = not self._launcher.local and self._is_preempted()
            return Status.PREEMPTED if preempted else Status.TIMEOUT
        return self.by_slurm() or self._signalled

    def explanation(self, status: Status, waiting_for: str) -> Failure:
        error, fix = _CAUSES[status]
        if waiting_for:
            error += f" while waiting for {waiting_for}"
        return Failure(error, fix)

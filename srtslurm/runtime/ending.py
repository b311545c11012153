"""Notices that the job is being ended from outside, and works out by what."""

from __future__ import annotations

import asyncio
import contextlib
import signal

from srtslurm.runtime.allocation import Allocation
from srtslurm.runtime.failure import Failure, say
from srtslurm.runtime.launchers import slurm_ending

_SIGNALS = {signal.SIGUSR2: "timeout", **dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), "cancelled")}
_CAUSES = {
    "timeout": ("the job reached its time limit", "resume the run, or raise slurm.time_limit"),
    "cancelled": ("the job was cancelled", "resume the run to finish it"),
    "preempted": ("the job was preempted or requeued", "resume the run, unless Slurm starts the job again"),
    "node_fail": ("one of the job's nodes failed", "resume the run, unless Slurm starts the job again"),
}


class Ending:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self.begun = asyncio.Event()
        self._status = ""
        self._log = allocation.folder.log(allocation.launcher.job_id)
        # A requeued job appends to its log, so that holds an earlier ending too.
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        loop = asyncio.get_running_loop()
        for number, status in _SIGNALS.items():
            loop.add_signal_handler(number, self._begin, status, f"got {number.name}")
        if allocation.launcher.local and allocation.job.time_limit_s:
            loop.call_later(allocation.job.time_limit_s, self._begin, "timeout", "the time is up")

    def _begin(self, status: str, why: str) -> None:
        if not self.begun.is_set():
            self._status = status
            self.begun.set()
            say(f"{why}: stopping")

    def by_slurm(self) -> str:
        """Slurm writes its reason into the job's log just before it sends the signal."""
        text = ""
        if not self._allocation.launcher.local:
            with contextlib.suppress(OSError), self._log.open("rb") as log:
                log.seek(self._log_start)
                text = "".join(line.decode(errors="replace") for line in log if b"*** JOB " in line)
            text += self._allocation.agents.messages
        return slurm_ending(text)

    def status(self) -> str:
        """Empty while the job may go on."""
        return self._status if self._status == "timeout" else self.by_slurm() or self._status

    def explanation(self, status: str, waiting_for: str) -> Failure:
        error, fix = _CAUSES[status]
        return Failure(f"{error} while waiting for {waiting_for}" if waiting_for else error, fix)

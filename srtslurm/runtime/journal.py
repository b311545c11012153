"""Keeps a point's state.json true: its phases, what it waits for, and what disturbed it."""

from __future__ import annotations

import asyncio
import time

from srtslurm.rundir import records
from srtslurm.rundir.state import Disruption, Phase, PhaseStart, Progress, State
from srtslurm.runtime.guard import RunGuard
from srtslurm.runtime.joblog import abridge, log

_UNDER_LOAD = (Phase.WARMUP, Phase.MEASURE)


class Journal:
    def __init__(self, point: str, state: State, guard: RunGuard) -> None:
        self.state = state
        self.absent: set[str] = set()  # steps that serve requests, and are down or not yet ready again
        self._point = point
        self._guard = guard
        self._disruption = ""
        self._waits: dict[str, str] = {}
        self._soon: asyncio.TimerHandle | None = None

    def save(self) -> None:
        """Follows a run that was moved, so that the cause of the point's end is found there."""
        if self._soon:
            self._soon.cancel()
            self._soon = None
        if run := self._guard.whereabouts():
            records.write(run.point(self._point).state, self.state)

    def changed(self) -> None:
        """Saves a moment later: changes come in bursts, and each write waits for the disk."""
        if not self._soon:
            self._soon = asyncio.get_running_loop().call_later(0.05, self.try_to_save)

    def try_to_save(self) -> bool:
        try:
            self.save()
        except OSError as error:
            log(f"cannot write the state of {self._point}: {error.strerror}")
            return False
        return True

    @property
    def phase(self) -> Phase:
        return self.state.timeline[-1].phase

    @property
    def under_load(self) -> bool:
        return self.phase in _UNDER_LOAD

    @property
    def disrupted(self) -> bool:
        return bool(self._disruption)

    def enter(self, phase: Phase, concurrency: int | None = None) -> None:
        self.state.timeline.append(PhaseStart(phase, time.time(), concurrency))
        self.state.progress = None
        if phase is Phase.MEASURE:
            log(f"measuring at concurrency {concurrency}" if concurrency else "measuring")
        if self.under_load:
            for step in sorted(self.absent):
                self.disrupt(step, "missing")
        self.changed()

    def show_progress(self, progress: Progress) -> None:
        if self.under_load:
            self.state.progress = progress
            self.changed()

    def disrupt(self, step: str, event: str) -> None:
        concurrency = None
        if self.under_load:
            concurrency = self.state.timeline[-1].concurrency
            self._disruption = self._disruption or f"{step} was {event}"
        self.state.disruptions.append(Disruption(time.time(), step, event, concurrency))
        self.changed()

    def take_disruption(self) -> str:
        """What has disturbed the load since the last call, if anything has."""
        disruption = self._disruption
        self._disruption = ""
        return disruption

    def waiting(self, step: str, detail: str) -> None:
        self._waits[step] = detail
        self._show_waits()

    def done_waiting(self, step: str) -> None:
        self._waits.pop(step, None)
        self._show_waits()

    def detail(self, step: str) -> str:
        return self._waits.get(step, "")

    def _show_waits(self) -> None:
        """Many steps that are all loading need no detail; the last one does."""
        text = abridge(list(self._waits), 3)
        if len(self._waits) == 1 and self._waits[text]:
            text += f" ({self._waits[text]})"
        if text != self.state.waiting_for:
            self.state.waiting_for = text
            self.changed()

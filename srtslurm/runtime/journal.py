"""Keeps a point's state.json true: its phases, what it waits for, and which measurements were disturbed."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any

from srtslurm.rundir.files import publish
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.old import OldPoint, State
from srtslurm.runtime.failure import say, some
from srtslurm.runtime.metrics import Scraper

_UNDER_LOAD = ("warmup", "measure")


class Journal:
    def __init__(self, point: PointDir, state: State) -> None:
        self.point, self.state = point, state
        self.scraper = Scraper(point.metrics, [], 1)
        self.absent: set[str] = set()  # steps that serve requests, and are down or not yet ready again
        self._waits: dict[str, str] = {}
        self._spared: list[int] = []
        self._soon: asyncio.TimerHandle | None = None

    def save(self) -> None:
        if self._soon:
            self._soon.cancel()
            self._soon = None
        publish(self.point.state, json.dumps(vars(self.state)).encode())  # indenting would cost ten times as much

    def changed(self) -> None:
        """Changes come in bursts, and each write waits for the disk."""
        self._soon = self._soon or asyncio.get_running_loop().call_later(0.05, self.try_to_save)

    def try_to_save(self) -> bool:
        try:
            self.save()
        except OSError as error:
            say(f"cannot write {self.point.state}: {error.strerror}")
            return False
        return True

    @property
    def phase(self) -> str:
        return str(self.state.timeline[-1]["phase"]) if self.state.timeline else ""

    def enter(self, phase: str, concurrency: int | None = None) -> None:
        self.scraper.end()
        self.state.timeline.append({"phase": phase, "start": time.time(), "concurrency": concurrency})
        if phase == "measure":
            self.scraper.begin(concurrency)
            say("measuring" + (f" at concurrency {concurrency}" if concurrency else ""))
        if phase in _UNDER_LOAD:
            self._spared = list(OldPoint(self.point.path).finished()) if concurrency is None else []
            for step in sorted(self.absent):
                self.disrupt(step, "missing")
        self.changed()

    def disrupt(self, step: str, event: str) -> None:
        entry: dict[str, Any] = {"time": time.time(), "step": step, "event": event, "concurrency": None}
        if self.phase in _UNDER_LOAD:
            entry["concurrency"] = self.state.timeline[-1]["concurrency"]
            if entry["concurrency"] is None:
                entry["spared"] = self._spared
        self.state.disruptions.append(entry)
        self.try_to_save()  # at once: the mark has to be there before the result that it spoils

    def waiting(self, step: str, detail: str | None) -> None:
        """None when the wait is over. Many steps that are all loading need no detail; the last one does."""
        if detail is None:
            self._waits.pop(step, None)
        else:
            self._waits[step] = detail
        text = some(list(self._waits), 3)
        if len(self._waits) == 1 and self._waits[text]:
            text += f" ({self._waits[text]})"
        if text != self.state.waiting_for:
            self.state.waiting_for = text
            self.changed()

    def detail(self, step: str) -> str:
        return self._waits.get(step, "")

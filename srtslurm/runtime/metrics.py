"""Samples the servers' Prometheus figures during measurements. A sample that cannot be had is left out."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import re
import time
from pathlib import Path
from typing import TextIO

from srtslurm.rundir.steps import Scrape, Step
from srtslurm.runtime.probes import NoAnswer, request

# A label's value may hold spaces and braces, and a timestamp may follow the number.
_SAMPLE = re.compile(r"[^\s{]+(?:\{.*\})?[ \t]+(\S+)")
_TIMEOUT_S = 2


def extract(page: str, scrape: Scrape) -> dict[str, float]:
    values = {name: sum(found) for name, pattern in scrape.sums.items() if (found := _numbers(page, pattern))}
    means = {name: _numbers(page, pattern) for name, pattern in scrape.means.items()}
    return {**values, **{name: sum(found) / len(found) for name, found in means.items() if found}}


def _numbers(page: str, pattern: str) -> list[float]:
    numbers = []
    # A leading newline, unlike ^, lets the search skip from line to line.
    for match in re.finditer(rf"\n(?!#)(?:{pattern})", "\n" + page, re.M):
        if sample := _SAMPLE.match(page, match.start()):
            with contextlib.suppress(ValueError):
                numbers.append(float(sample[1]))
    return list(filter(math.isfinite, numbers))


class Scraper:
    def __init__(self, path: Path, targets: list[tuple[Step, str]], interval_s: float) -> None:
        self._path = path
        self._file: TextIO | None = None
        self._targets = targets
        self._interval_s = interval_s
        self._timer: asyncio.TimerHandle | None = None
        self._concurrency: int | None = None
        self._pending: set[asyncio.Task[None]] = set()

    def begin(self, concurrency: int | None) -> None:
        self._concurrency = concurrency
        self._sample()
        self._timer = asyncio.get_running_loop().call_later(self._interval_s, self.begin, concurrency)

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._sample()

    async def close(self, wait: bool) -> None:
        self.end()
        if wait and self._pending:
            await asyncio.wait(self._pending)
        for task in self._pending:
            task.cancel()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _sample(self) -> None:
        for step, url in self._targets:
            task = asyncio.create_task(self._scrape(step, url, self._concurrency))
            self._pending.add(task)
            task.add_done_callback(self._pending.discard)

    async def _scrape(self, step: Step, url: str, concurrency: int | None) -> None:
        assert step.scrape
        with contextlib.suppress(NoAnswer, OSError):
            status, page = await request(url, timeout_s=_TIMEOUT_S)
            if status == 200 and (values := extract(page.decode(errors="replace"), step.scrape)):
                sample = {"time": time.time(), "step": step.name, "role": step.role, "concurrency": concurrency}
                self._file = self._file or self._path.open("a", buffering=1)
                self._file.write(json.dumps({**sample, "values": values}) + "\n")

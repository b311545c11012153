"""Tells a deployment that is slow from one that is dead, by evidence of life rather than by lists of errors."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time

from srtslurm.runtime.allocation import Allocation
from srtslurm.runtime.failure import Failure

_CHECK_S = 5
_WORD_WITH_DIGIT = re.compile(r"\b[^\W\d]*\d\w*")
_PROGRESS = re.compile(r"\d%.*\d/\d")


class LifeSigns:
    """Life is a kind of line that was not printed before, a progress bar that moves, or a compiler at work.

    An error that is logged again for every request differs only in its numbers, and so is none of these.
    """

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._seen: set[int] = set()
        self._bytes_seen: dict[str, int] = {}
        self._last = time.monotonic()

    async def silence(self, seconds: float) -> None:
        """Returns once there has been no sign of life for that long, counting from now."""
        start = time.monotonic()
        while time.monotonic() - max(start, self._last) < seconds:
            await asyncio.sleep(min(_CHECK_S, seconds / 4))
            if self._printed_something_new() or await self._is_compiling():
                self._last = time.monotonic()

    async def watch_start(self, seconds: float) -> None:
        """Raises if a step's last words were suspect, and nothing has stirred for that long since."""
        while True:
            await self.silence(seconds)
            for process in self._allocation.processes:
                if found := process.log.last_suspect():
                    error = f"showed no sign of life for {seconds:g} s after: {found.error}"
                    raise Failure(error, found.fix, process.step.name, process.node)

    def quote_workers(self) -> str:
        """What the workers last complained of, each complaint once."""
        quotes: dict[str, str] = {}
        for process in self._allocation.processes:
            if process.step.worker is not None and (said := process.log.first_error(started=True)):
                quotes.setdefault(_WORD_WITH_DIGIT.sub("", said), f"{process.step.name} said: {said}")
        return "; ".join(list(quotes.values())[:3])

    def _printed_something_new(self) -> bool:
        known = len(self._seen)
        for process in self._allocation.processes:
            if self._bytes_seen.get(process.owner) == process.log.size:
                continue
            self._bytes_seen[process.owner] = process.log.size
            for line in process.log.tail().splitlines():
                kind = line if _PROGRESS.search(line) else _WORD_WITH_DIGIT.sub("", line)
                self._seen.add(hash((process.owner, kind)))
        return len(self._seen) > known

    async def _is_compiling(self) -> bool:
        nodes = {node for process in self._allocation.processes for node in process.step.nodes}
        with contextlib.suppress(Failure):
            return await self._allocation.agents.compiling(nodes)
        return False

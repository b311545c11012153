"""Failures on request, for testing how a generation copes with them."""

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from srtslurm.errors import UserError, did_you_mean

NAMES = ("crash", "exit0", "hang", "oom", "ignore-term", "unavailable")


class Fault(NamedTuple):
    name: str
    after: int  # fires as this many requests have arrived; 0 is while loading


def parse_fault(text: str) -> Fault:
    name, colon, after = text.partition(":")
    if name not in NAMES:
        raise UserError(f"unknown fault {name!r}; {did_you_mean(name, NAMES)}")
    if colon and not after.isdecimal():
        raise UserError(f"{text!r} needs a count of requests after the colon, as in {name}:20")
    return Fault(name, int(after or 0))


class Faults:
    def __init__(self, faults: Sequence[Fault], marker: Path | None) -> None:
        # The marker is read once, so that the first of several faults does not disarm the rest.
        self.armed = [] if marker and marker.exists() else faults
        self.marker = marker
        self.unavailable = False

    def reach(self, requests: int) -> None:
        """Fire what is due after this many requests."""
        for fault in self.armed:
            if fault.after == requests:
                self._fire(fault.name)

    def _fire(self, name: str) -> None:
        if self.marker:
            self.marker.touch()
        match name:
            case "crash":
                signal.raise_signal(signal.SIGKILL)
            case "exit0":
                os._exit(0)
            case "hang":
                while True:
                    time.sleep(3600)
            case "oom":
                print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB (simulated)", flush=True)
            case "ignore-term":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            case "unavailable":
                self.unavailable = True

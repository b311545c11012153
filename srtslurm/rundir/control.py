"""What the supervisor and a client of ours tell each other.

The supervisor leaves an Assignment for the client's load, and the client sends a line for each message, on a
descriptor of its own so that nothing that it or its tools print can get in the way.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Union

from srtslurm.rundir import records
from srtslurm.rundir.state import Phase, Progress
from srtslurm.rundir.status import Status

MARK = "::srtslurm:: "
ASSIGNMENT = "SRTSLURM_ASSIGNMENT"  # the variable that holds the path of a step's Assignment
DESCRIPTOR = "SRTSLURM_CONTROL_FD"  # without this variable, messages go to standard output


@dataclass(frozen=True)
class Assignment:
    """What is left to do of one load."""

    concurrencies: tuple[int, ...]  # to measure, if the load lists any
    earlier_results: tuple[str, ...] = ()  # the files of the probes that a search has finished


@dataclass(frozen=True)
class PhaseChange:
    """Sent as warm-up, measuring and idling begin."""

    phase: Phase
    concurrency: Optional[int] = None


@dataclass(frozen=True)
class Measured:
    """Sent once a measurement's files are written, whatever its status. Paths are as the client sees them."""

    concurrency: Optional[int]
    status: Status
    results: tuple[str, ...]  # the files that hold its figures
    attachments: tuple[str, ...] = ()  # other files and folders that belong to it
    error: str = ""
    start_time: Optional[float] = None  # when its requests ran, where its results do not say
    end_time: Optional[float] = None
    requests: Optional[int] = None  # all generations since the last Measured or the start, if the client knows
    cached_share: Optional[float] = None  # of its prompts' tokens, the most that may rightly come from a cache


@dataclass(frozen=True)
class FreshServers:
    """Sent before exiting with 0, by a client that has more to measure but must not find what it left in any cache."""


Message = Union[PhaseChange, Progress, Measured, FreshServers]
_KINDS: dict[str, type[Message]] = {
    "phase": PhaseChange,
    "progress": Progress,
    "measured": Measured,
    "fresh-servers": FreshServers,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def assignment() -> Optional[Assignment]:
    """This step's, or None outside a job."""
    if path := os.environ.get(ASSIGNMENT):
        return records.read(Assignment, Path(path))
    return None


def send(message: Message) -> None:
    """At a measurement's edges this waits for the supervisor's answer, so that it can read the servers' counters."""
    fields = {"message": _NAMES[type(message)], **vars(message)}
    line = f"{MARK}{json.dumps(fields)}\n"
    if descriptor := os.environ.get(DESCRIPTOR):
        with os.fdopen(int(descriptor), "w", closefd=False) as channel:
            channel.write(line)
        if isinstance(message, (PhaseChange, Measured)):
            sys.stdin.readline()
    else:
        print(line, end="", flush=True)


def parse(text: str) -> Message:
    """The message that follows MARK in a line. Raises ValueError."""
    fields = json.loads(text)
    if not isinstance(fields, dict) or (name := str(fields.get("message"))) not in _KINDS:
        raise ValueError(f"not a message: {text}")
    return records.decode(_KINDS[name], fields)

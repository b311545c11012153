"""Reads a step's output: into its log, and for the few lines that mean something.

Patterns run over whole chunks rather than line by line, which keeps a chatty engine cheap.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from srtslurm.rundir.old import PHASE_MARK
from srtslurm.rundir.steps import Step
from srtslurm.runtime.command import NOTE

_CHUNK = 1 << 18
_NOTES = re.compile(re.escape(NOTE.encode()) + rb"(\w+) (.*)\n")
_NO_BINDING = b"srun: cluster configuration lacks support for cpu binding\n"  # though we ask for none
_PHASES = re.compile(re.escape(PHASE_MARK) + r"(\{.*\})")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_AFTERMATH = re.compile(r"srun: |slurmstepd\S*: |Killed$")  # what others say once a command has ended
# In order of trust: an exception's own line says more than the log lines around it.
_ERRORS = (
    re.compile(r"\w(Error|Exception): \S"),
    re.compile(
        r"\b(ERROR|FATAL|CRITICAL|panicked|emerg)\b(?!.*Traceback)|\b[Ee]rror:|not found|No such file|unrecognized"
    ),
)
_WARNING = re.compile(r"\bWARN|Warning|\[W[\]\d]")
_HARMLESS = re.compile(r"\bWARN|Warning|[Ii]gnor(e|ing)")


def redactor(secrets: Iterable[str]) -> Callable[[bytes], bytes]:
    """Line by line, since output is. A piece of under four characters would hide the log rather than the secret."""
    pieces = {line for secret in secrets for line in (*secret.splitlines(), json.dumps(secret)[1:-1]) if len(line) > 3}
    longest_first = sorted(map(os.fsencode, pieces), key=len, reverse=True)

    def redact(data: bytes) -> bytes:
        for piece in longest_first:
            data = data.replace(piece, b"***")
        return data

    return redact


class Output:
    """Calls `notify(kind, value)`: started, exited, versions, phase, fact, and fatal with a line and its fix."""

    def __init__(
        self, step: Step, log: Path, redact: Callable[[bytes], bytes], notify: Callable[[str, Any], None]
    ) -> None:
        self._step, self._redact, self._notify = step, redact, notify
        self._log = log.open("ab", buffering=0)
        self._fatal = {re.compile(pattern, re.M): fix for pattern, fix in step.fatal.items()}
        self._facts = {name: re.compile(pattern, re.M) for name, pattern in step.log_facts.items()}
        self._awaited = {re.compile(probe.target, re.M): probe.target for probe in step.probes if probe.kind == "log"}
        self.printed = {target: asyncio.Event() for target in self._awaited.values()}
        self._largest: dict[str, float] = {}  # an engine may make a small trial cache before the real one
        self._partial = b""
        self._tail: collections.deque[str] = collections.deque()
        self._tail_size = 0
        self._pipe, self.inlet = os.pipe()
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def continue_in(self, log: Path) -> None:
        earlier, self._log = self._log, log.open("ab", buffering=0)
        earlier.close()

    def close(self) -> None:
        """Take what is left without waiting for the end, which a stray child could put off for ever."""
        for _ in range(16):
            if not self._read():
                break
        self._take(self._partial)
        asyncio.get_running_loop().remove_reader(self._pipe)
        os.close(self._pipe)
        self._log.close()

    def _read(self) -> bool:
        try:
            data = os.read(self._pipe, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            asyncio.get_running_loop().remove_reader(self._pipe)
            return False
        data = self._partial + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _CHUNK:
            end = len(data)
        self._partial = data[end:]
        self._take(data[:end])
        return True

    def _take(self, data: bytes) -> None:
        if NOTE.encode() in data:
            for kind, value in _NOTES.findall(data):
                self._notify(kind.decode(), value.decode(errors="replace"))
            data = _NOTES.sub(b"", data)
        data = self._redact(data.replace(_NO_BINDING, b""))
        if not data:
            return
        try:
            self._log.write(data)
        except OSError as error:
            self._notify("fatal", (f"cannot write its log: {error.strerror}", "free some space, then resume"))
        text = _COLOUR.sub("", data.decode(errors="replace"))
        self._tail.append(text)
        self._tail_size += len(text)
        while self._tail_size - len(self._tail[0]) > _CHUNK:
            self._tail_size -= len(self._tail.popleft())
        self._match(text)

    def _match(self, text: str) -> None:
        for mark in _PHASES.findall(text) if self._step.role == "benchmark" else ():
            with contextlib.suppress(ValueError):
                self._notify("phase", json.loads(mark))
        for name, pattern in self._facts.items():
            for match in pattern.finditer(text):
                with contextlib.suppress(ValueError, TypeError):
                    number = self._largest[name] = max(float(match[1].replace(",", "")), self._largest.get(name, 0))
                    self._notify("fact", {name: int(number) if number.is_integer() else number})
        for pattern in [pattern for pattern in self._awaited if pattern.search(text)]:
            self.printed[self._awaited.pop(pattern)].set()
        if found := min(self._fatal_lines(text), default=None):
            self._fatal = {}
            self._notify("fatal", found[1:])

    def _fatal_lines(self, text: str) -> Iterator[tuple[int, str, str]]:
        """The first for each pattern: where it is, the line, and the fix."""
        for pattern, fix in self._fatal.items():
            for match in pattern.finditer(text):
                start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.start())
                line = text[start : end if end >= 0 else None]
                if not (pattern.pattern in self._step.survivable and _WARNING.search(line)):
                    yield start, _shorten(line), fix
                    break

    def forget(self) -> None:
        """What a service complained of before it became ready did not kill it."""
        self._tail.clear()
        self._tail_size = 0

    def tail(self) -> str:
        return "".join(self._tail)

    def first_error(self, started: bool) -> str:
        lines = [line for line in self.tail().splitlines() if line.strip() and not (started and _AFTERMATH.match(line))]
        errors = (line for kind in _ERRORS for line in lines if kind.search(line) and not _HARMLESS.search(line))
        return _shorten(next(errors, lines[-1] if lines else ""))


def _shorten(line: str) -> str:
    line = line.strip()
    return line if len(line) <= 500 else line[:497] + "..."

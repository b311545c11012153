"""A step's log: written with secrets masked, and searched for the few lines that mean something."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from srtslurm.rundir.steps import Step
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.masking import Masker

_TAIL_SIZE = 1 << 18
_LAST_WORDS = 30  # lines
_NO_BINDING = b"srun: cluster configuration lacks support for cpu binding\n"  # though we ask for none
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# What others say once a command has ended. Slurm 26.05 starts its lines with the time in place of slurmstepd.
_AFTERMATH = re.compile(r"srun: |slurmstepd\S*: |\[[\d-]+T[\d:.]+\] error: |Killed$")
# In order of trust: an exception's own line says more than the log lines around it.
_ERRORS = (
    re.compile(r"\w(Error|Exception): \S"),
    re.compile(
        r"\b(ERROR|FATAL|CRITICAL|panicked|emerg)\b(?!.*Traceback)|\b[Ee]rror:|not found|No such file|unrecognized"
    ),
)
_HARMLESS = re.compile(r"\bWARN|Warning|[Ii]gnor(e|ing)")


class StepLog:
    def __init__(
        self,
        step: Step,
        path: Path,
        masker: Masker,
        on_fact: Callable[[str, float], None],
        on_fatal: Callable[[Failure], None],
    ) -> None:
        self._step = step
        self._masker = masker
        self._on_fact = on_fact
        self._on_fatal = on_fatal
        self._file = path.open("ab", buffering=0)
        self._fatal = {re.compile(pattern, re.M): fix for pattern, fix in step.fatal.items()}
        self._facts = {name: re.compile(pattern, re.M) for name, pattern in step.log_facts.items()}
        self._awaited = {re.compile(probe.target, re.M): probe.target for probe in step.probes if probe.kind == "log"}
        self._task_count = len(step.nodes) * step.tasks_per_node
        self._drains_left = self._task_count
        self.drained = asyncio.Event()
        self.printed = {target: asyncio.Event() for target in self._awaited.values()}
        self.size = 0  # of all that the step has printed
        self._tail: collections.deque[str] = collections.deque()
        self._tail_size = 0

    def write_heading(self, text: str) -> None:
        """Ahead of the step's own output, and not searched."""
        heading = "".join(f"# {line}\n" for line in text.splitlines())
        with contextlib.suppress(OSError):  # the step's first line will meet it too
            self._file.write(self._masker.mask(os.fsencode(heading)))

    def continue_in(self, path: Path) -> None:
        earlier = self._file
        self._file = path.open("ab", buffering=0)
        earlier.close()

    def close(self) -> None:
        self._file.close()

    def write(self, data: bytes) -> None:
        """Takes whole lines."""
        data = data.replace(_NO_BINDING, b"")
        if not data:
            return
        self.size += len(data)
        masked = self._mask(data)
        try:
            self._file.write(masked)
        except OSError as error:
            self._on_fatal(Failure(f"cannot write its log: {error.strerror}", "free some space, then resume"))
        # Patterns see the text as it was printed, so that a secret such as "1024" changes nothing.
        text = _COLOUR.sub("", data.decode(errors="replace"))
        self._match(text)
        self._remember(text if masked == data else _COLOUR.sub("", masked.decode(errors="replace")))

    def _mask(self, data: bytes) -> bytes:
        masked = self._masker.mask(data)
        if self._task_count > 1:
            return self._masker.mask_ends(masked)
        return masked

    def _remember(self, text: str) -> None:
        self._tail.append(text)
        self._tail_size += len(text)
        while self._tail_size - len(self._tail[0]) > _TAIL_SIZE:
            self._tail_size -= len(self._tail.popleft())

    def _match(self, text: str) -> None:
        for name, pattern in self._facts.items():
            for match in pattern.finditer(text):
                with contextlib.suppress(ValueError, TypeError):
                    number = float(match[1].replace(",", ""))
                    self._on_fact(name, int(number) if number.is_integer() else number)
        for pattern in [pattern for pattern in self._awaited if pattern.search(text)]:
            self.printed[self._awaited.pop(pattern)].set()
        if self._step.drained:
            self._drains_left -= len(re.findall(self._step.drained, text, re.M))
            if self._drains_left <= 0:
                self.drained.set()
        if found := min(self._fatal_lines(text), default=None):
            _, line, fix = found
            self._fatal = {}
            self._on_fatal(Failure(_shorten(os.fsdecode(self._mask(os.fsencode(line)))), fix))

    def _fatal_lines(self, text: str) -> Iterator[tuple[int, str, str]]:
        """The first for each pattern: where it is, the line, and the fix."""
        for pattern, fix in self._fatal.items():
            if match := pattern.search(text):
                start = text.rfind("\n", 0, match.start()) + 1
                yield start, text[start:].partition("\n")[0], fix

    def forget(self) -> None:
        """Drop what has been printed so far: what a service complained of before it became ready did not kill it."""
        self._tail.clear()
        self._tail_size = 0

    def tail(self) -> str:
        return "".join(self._tail)

    def first_error(self, started: bool) -> str:
        lines = self._last_lines()
        if started:
            lines = [line for line in lines if not _AFTERMATH.match(line)]
        for kind in _ERRORS:
            for line in lines:
                if kind.search(line) and not _HARMLESS.search(line):
                    return _shorten(line)
        if suspect := self.last_suspect():
            return suspect.error
        return _shorten(lines[-1]) if lines else ""

    def last_suspect(self) -> Failure | None:
        """A suspect line among the step's last words, with its likely fix."""
        for line in reversed(self._last_lines()[-_LAST_WORDS:]):
            if fix := self.fix_for(line):
                return Failure(_shorten(line), fix)
        return None

    def fix_for(self, line: str) -> str:
        return next((fix for pattern, fix in self._step.suspect.items() if re.search(pattern, line)), "")

    def _last_lines(self) -> list[str]:
        return [line for line in self.tail().splitlines() if line.strip()]


def _shorten(line: str) -> str:
    line = line.strip()
    return line if len(line) <= 500 else line[:497] + "..."

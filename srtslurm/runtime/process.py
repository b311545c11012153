"""One launch of a step, from its start to its end.

Its standard output carries only notes and messages for the supervisor, and its standard error is the log.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from srtslurm.rundir import control
from srtslurm.rundir.state import StepState
from srtslurm.rundir.steps import Step
from srtslurm.runtime.command import NOTE
from srtslurm.runtime.containers import start_error
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.masking import Masker
from srtslurm.runtime.output import StepLog
from srtslurm.runtime.pipes import LinePipe

_FAILED_NODE = re.compile(r"^srun: error: (\S+): tasks? ", re.M)
_EXIT_IN_LOG = re.compile(re.escape(NOTE.encode()) + rb"exited (.*)\n")
_NO_CONTROLLER = re.compile(
    r"srun: error: .*(Socket timed out|Unable to contact slurm controller|Zero Bytes were|connection failure)"
)
_LINGER_S = 1
_FIXES = {
    127: "a program is missing: install it, or put it on the PATH",
    128 + signal.SIGKILL: "something killed it, often for want of host memory: see the node's system log",
}


class Listener(Protocol):
    def process_launched(self, process: Process) -> None: ...

    def process_started(self, process: Process) -> None:
        """Its container exists, and its command is about to run."""

    def process_changed(self, process: Process) -> None:
        """Its state or its versions did."""

    def process_sent(self, process: Process, message: control.Message) -> None: ...


class Process:
    pid: int

    def __init__(self, step: Step, node: str, owner: str, logs: Path, masker: Masker, listener: Listener) -> None:
        self.step = step
        self.node = node
        self.owner = owner
        self.state = StepState(step.role, started=time.time())
        self.versions: dict[str, str | None] = {}
        self.logs_seen_at = ""  # where it sees the point's logs
        self.removal: list[str] = []  # a command that removes its container
        self.kill_strays: Callable[[], object] = lambda: None  # what it has left on its nodes
        self.started = asyncio.Event()  # its container exists, or never will
        self.trouble = asyncio.Event()  # it has exited, or printed a fatal line
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.code: int | None = None  # of the launch as a whole, once that has gone
        self.task_code: int | None = None  # of the first of its tasks to end badly, or else the same
        self.step_id = ""  # Slurm's, once the command has started and said so
        self.log = StepLog(step, logs / f"{step.name}.log", masker, self._take_fact, self._take_fatal)
        self._listener = listener
        self._masker = masker
        self._tasks_left = len(step.nodes) * step.tasks_per_node
        self._exits_heard_once: set[str] = set()
        self._fatal: Failure | None = None
        self._stdin: int | None = None
        self._control_pipe = LinePipe(self._take_control, masker.safe_cut)
        self._log_pipe = LinePipe(self._take_log, masker.safe_cut)

    def start(self, argv: list[str], env: dict[str, str]) -> None:
        """Never suspends, so that a cancelled point cannot leave a child that nobody knows of."""
        stdin = subprocess.DEVNULL
        if self.step.go_after or self.step.reports or self.step.drained:
            stdin, self._stdin = os.pipe()
        stdout = self._control_pipe.inlet
        stderr = self._log_pipe.inlet
        try:
            # Its own session keeps a terminal's Ctrl-C from it, and lets us signal all that it starts.
            child = subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
        except OSError as error:
            self._end(1)
            fix = "shorten its arguments or variables if they are huge"
            raise Failure(f"cannot be started: {error}", fix) from None
        finally:
            os.close(stdout)
            os.close(stderr)
            if stdin != subprocess.DEVNULL:
                os.close(stdin)
        self.pid = child.pid
        loop = asyncio.get_running_loop()

        def wait() -> None:
            code = child.wait()
            with contextlib.suppress(RuntimeError):  # the job has ended without it
                loop.call_soon_threadsafe(self._end, code)

        threading.Thread(target=wait, daemon=True).start()

    def send_line(self) -> None:
        """Tell a step that waits on its standard input to go on."""
        if self._stdin is not None and self.code is None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._stdin, b"go\n")

    def mark_ready(self) -> None:
        self.state.ready = time.time()
        self.log.forget()

    def is_healthy(self) -> bool:
        return bool(self.state.ready) and not self.trouble.is_set()

    def hand_over(self, listener: Listener, logs: Path) -> None:
        """Go on running for another point."""
        self._listener = listener
        self.state = replace(self.state, kept=True)
        self.log.continue_in(logs / f"{self.step.name}.log")

    def missed_slurm(self) -> bool:
        """Whether it never started because srun could not reach the controller, which is no fault of the step's."""
        return not self.step_id and bool(_NO_CONTROLLER.search(self.log.tail()))

    def failure(self) -> Failure | None:
        """Once there is trouble: what it is, or nothing for a task that went well."""
        if self._fatal or (self.task_code == 0 and not self.step.service):
            return self._fatal
        code = self.task_code or 0
        error = _describe_exit(code)
        if said := start_error(self.log.tail()) or self.log.first_error(started=bool(self.step_id)):
            error = f"{error}: {said}"
        fix = self.log.fix_for(said) or _FIXES.get(code, f"see logs/{self.step.name}.log")
        if "unrecognized option '--container" in said:
            fix = "this Slurm has no pyxis: set container_runtime in srtslurm.yaml"
        node = _FAILED_NODE.search(self.log.tail())
        return Failure(error, fix, self.step.name, node[1] if node else self.node)

    def _end(self, code: int) -> None:
        self._control_pipe.close()
        self._log_pipe.close()
        self.log.close()
        for note in sorted(self._exits_heard_once):
            self._task_ended(note)
        self.code = 128 - code if code < 0 else code
        if self.task_code is None:
            self.task_code = self.code
        if self._stdin is not None:
            os.close(self._stdin)
        self.started.set()
        self.trouble.set()
        self.exited.set_result(None)

    def _take_control(self, data: bytes) -> None:
        for line in data.splitlines(keepends=True):
            text = line.decode(errors="replace").rstrip("\n")
            try:
                if NOTE in text:
                    kind, _, value = text.partition(NOTE)[2].partition(" ")
                    self._take_note(kind, value)
                elif control.MARK in text:
                    self._take_message(control.parse(text.partition(control.MARK)[2]))
                else:  # a site's task prolog, or the container runtime
                    self.log.write(line)
            except ValueError:
                self.log.write(line)

    def _take_message(self, message: control.Message) -> None:
        if isinstance(message, control.Measured):  # its error may quote a server
            message = replace(message, error=self._masker.mask_text(message.error))
        self._listener.process_sent(self, message)

    def _take_note(self, kind: str, value: str) -> None:
        if kind == "started":
            self.step_id = self.step_id or value.strip()
            self.started.set()
            self._listener.process_started(self)
        elif kind == "exited":
            self._hear_exit(value)
        elif kind == "versions":
            self.versions = json.loads(value)
            self._listener.process_changed(self)

    def _take_log(self, data: bytes) -> None:
        if NOTE.encode() not in data:
            self.log.write(data)
            return
        self.log.write(_EXIT_IN_LOG.sub(b"", data))
        for note in _EXIT_IN_LOG.findall(data):
            self._hear_exit(note.decode(errors="replace"))

    def _hear_exit(self, note: str) -> None:
        """A task's end is noted on both streams. Once both have it, its last messages and lines are in."""
        if note in self._exits_heard_once:
            self._task_ended(note)
        elif note.partition(" ")[0].isdecimal():
            self._exits_heard_once.add(note)
            asyncio.get_running_loop().call_later(_LINGER_S, self._task_ended, note)

    def _task_ended(self, note: str) -> None:
        if note not in self._exits_heard_once:
            return
        self._exits_heard_once.remove(note)
        self._tasks_left -= 1
        code, _, node = note.split(" ", 2)
        if self.task_code is None and (int(code) or self.step.service):
            self.task_code = int(code)
            self.node = node.strip() or self.node
            self.trouble.set()
        if self.trouble.is_set() or not self._tasks_left:
            asyncio.get_running_loop().call_later(_LINGER_S, self._end_strays)

    def _end_strays(self) -> None:
        """Where Slurm does not track processes by cgroup, a stray child keeps the step from ending."""
        if self.code is None:
            self.kill_strays()

    def _take_fact(self, name: str, number: float) -> None:
        # An engine may make a small trial cache before the real one.
        self.state.log_facts[name] = max(number, self.state.log_facts.get(name, 0))
        self._listener.process_changed(self)
        if (expected := self.step.expected_facts.get(name, number)) != number:
            error = f"it logs {name} as {number:g}, where {expected:g} was planned, so its figures would be wrong"
            self._take_fatal(Failure(error, "state that setting among the role's args, and nowhere else"))

    def _take_fatal(self, failure: Failure) -> None:
        self._fatal = self._fatal or Failure(failure.error, failure.fix, self.step.name, self.node)
        self.trouble.set()


def _describe_exit(code: int) -> str:
    if code - 128 in set(signal.Signals):
        return f"was ended by {signal.Signals(code - 128).name}"
    if code == 0:
        return "exited with status 0 though it should have kept running"
    return f"exited with status {code}"

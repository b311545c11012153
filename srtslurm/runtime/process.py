"""One launch of a step, from its start to its end."""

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
from pathlib import Path
from typing import Any

from srtslurm.rundir.steps import Step
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.output import Output

_FAILED_NODE = re.compile(r"^srun: error: (\S+): tasks? ", re.M)
_LINGER_S = 1
_FIXES = {
    127: "a program is missing: install it, or put it on the PATH",
    128 + signal.SIGKILL: "something killed it, often for want of host memory: see the node's system log",
}


class Process:
    pid: int

    def __init__(self, step: Step, node: str, owner: str, log: Path, redact: Callable[[bytes], bytes]) -> None:
        self.step, self.node, self.owner = step, node, owner
        self.listener: Callable[[Process, str, Any], None] = lambda *_: None
        self.facts: dict[str, Any] = {"role": step.role, "started": time.time(), "ready": None}
        self.versions: dict[str, Any] = {}
        self.after: list[str] = []  # removes its container
        self.sweep: Callable[[], object] = lambda: None  # kills what it has left on its nodes
        self.started = asyncio.Event()  # its container exists, or never will
        self.trouble = asyncio.Event()  # it has exited, or printed a fatal line
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.code: int | None = None  # of the launch as a whole, once that has gone
        self.status: int | None = None  # of the first of its tasks to end badly, or else the same
        self._running = len(step.nodes) * step.tasks_per_node
        self.step_id = ""  # Slurm's, once the command has started and said so
        self._fatal: Failure | None = None
        self._stdin: int | None = None
        self.output = Output(step, log, redact, self._notify)

    def start(self, argv: list[str], env: dict[str, str]) -> None:
        """Never suspends, so that a cancelled point cannot leave a child that nobody knows of."""
        stdin = subprocess.DEVNULL
        if self.step.go_after:
            stdin, self._stdin = os.pipe()
        inlet, loop = self.output.inlet, asyncio.get_running_loop()
        try:
            # Its own session keeps a terminal's Ctrl-C from it, and lets us signal all that it starts.
            child = subprocess.Popen(argv, env=env, stdin=stdin, stdout=inlet, stderr=inlet, start_new_session=True)
        except OSError as error:
            self._end(1)
            raise Failure(
                f"cannot be started: {error}", "shorten its arguments or variables if they are huge"
            ) from None
        finally:
            os.close(inlet)
            if self.step.go_after:
                os.close(stdin)
        self.pid = child.pid

        def wait() -> None:
            code = child.wait()
            with contextlib.suppress(RuntimeError):  # the job has ended without it
                loop.call_soon_threadsafe(self._end, code)

        threading.Thread(target=wait, daemon=True).start()

    def _end(self, code: int) -> None:
        self.output.close()
        self.code = 128 - code if code < 0 else code
        self.status = self.code if self.status is None else self.status
        if self._stdin is not None:
            os.close(self._stdin)
        self.started.set()
        self.trouble.set()
        self.exited.set_result(None)

    def go(self) -> None:
        if self._stdin is not None and self.code is None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._stdin, b"go\n")

    def _notify(self, kind: str, value: Any) -> None:
        if kind == "started":
            self.step_id = self.step_id or value.strip()
            self.started.set()
        elif kind == "exited":
            code, _, node = value.partition(" ")
            self._task_ended(int(code), node.strip())
        elif kind == "fatal":
            self._fatal = self._fatal or Failure(value[0], value[1], self.step.name, self.node)
            self.trouble.set()
        elif kind == "fact":
            self.facts.update(value)
        elif kind == "versions":
            with contextlib.suppress(ValueError):
                self.versions = json.loads(value)
        self.listener(self, kind, value)

    def _task_ended(self, code: int, node: str) -> None:
        self._running -= 1
        if self.status is None and (code or self.step.service):
            self.status, self.node = code, node or self.node
            self.trouble.set()
        if self.trouble.is_set() or not self._running:
            # Where Slurm does not track processes by cgroup, a stray child keeps the step from ending.
            asyncio.get_running_loop().call_later(_LINGER_S, lambda: self.code is None and self.sweep())

    def failure(self) -> Failure | None:
        """Once there is trouble: what it is, or nothing for a task that went well."""
        if self._fatal or (self.status == 0 and not self.step.service):
            return self._fatal
        code = self.status or 0
        how = f"exited with status {code}" + " though it should have kept running" * (code == 0)
        if code - 128 in set(signal.Signals):
            how = f"was ended by {signal.Signals(code - 128).name}"
        error = self.output.first_error(started=bool(self.step_id))
        node = _FAILED_NODE.search(self.output.tail())
        fix = _FIXES.get(code, f"see logs/{self.step.name}.log")
        if "unrecognized option '--container" in error:
            fix = "this Slurm has no pyxis: set container_runtime in srtslurm.yaml"
        return Failure(f"{how}: {error}" if error else how, fix, self.step.name, node[1] if node else self.node)

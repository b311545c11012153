"""Keeps a supervisor from writing to any run but the one that started it."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path

from srtslurm.rundir.layout import RunDir
from srtslurm.runtime.failure import Failure

_INTERVAL_S = 1


class RunGuard:
    """Holds the run's folder open, so that no other folder can be given its inode."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._descriptor = os.open(run.jobs, os.O_RDONLY)

    def is_intact(self) -> bool:
        return self._is_ours(self._run)

    def whereabouts(self) -> RunDir | None:
        """Where the run is now, if it still exists and this machine can tell."""
        if self.is_intact():
            return self._run
        moved = RunDir(Path(f"/proc/self/fd/{self._descriptor}").resolve().parent)
        return moved if self._is_ours(moved) else None

    def failure(self) -> Failure | None:
        if self.is_intact():
            return None
        if moved := self.whereabouts():
            error = f"the run's folder was moved to {moved.path} while its job ran"
            return Failure(error, f"move it back to {self._run.path}, then resume")
        return Failure(f"{self._run.path} was deleted or replaced while its job ran", "submit the sweep again")

    def require_intact(self) -> None:
        if failure := self.failure():
            raise failure

    async def watch(self) -> None:
        """Raises once the run is gone, since the GPUs would be measuring for nobody."""
        while True:
            self.require_intact()
            await asyncio.sleep(_INTERVAL_S)

    def _is_ours(self, run: RunDir) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), run.jobs.stat())
        except OSError:
            return False

"""The exception that ends a point early."""

from __future__ import annotations

from srtslurm.rundir.state import Cause


class Failure(Exception):
    def __init__(self, error: str, fix: str, step: str = "", node: str = "") -> None:
        super().__init__(error)
        self.error = error
        self.fix = fix
        self.step = step
        self.node = node

    def cause(self) -> Cause:
        return Cause(self.step, self.node, self.error, self.fix)

    def __str__(self) -> str:
        return str(self.cause())

"""Why a point or a job ended early, and the job's log."""

from __future__ import annotations

import contextlib
import time


class Failure(Exception):
    """What `status` shows of a failed point."""

    def __init__(self, error: str, fix: str, step: str = "", node: str = "") -> None:
        super().__init__(error)
        self.error, self.fix, self.step, self.node = error, fix, step, node

    def record(self) -> dict[str, str]:
        return {"step": self.step, "node": self.node, "error": self.error, "fix": self.fix}

    def __str__(self) -> str:
        where = " on ".join(filter(None, (self.step, self.node)))
        return f"{where}: {self.error}; {self.fix}" if where else f"{self.error}; {self.fix}"


def say(message: str) -> None:
    # A full disk or a closed terminal must not keep the steps from being stopped.
    with contextlib.suppress(OSError):
        print(time.strftime("%H:%M:%S"), message, flush=True)


def some(names: list[str], limit: int = 6) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")

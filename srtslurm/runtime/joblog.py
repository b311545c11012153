"""The job's log, which is the supervisor's standard output."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence


def log(message: str) -> None:
    # A full disk or a closed terminal must not keep the steps from being stopped.
    with contextlib.suppress(OSError):
        print(time.strftime("%H:%M:%S"), message, flush=True)


def abridge(names: Sequence[str], limit: int = 6) -> str:
    """The first few names, and how many more there are."""
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit} more"

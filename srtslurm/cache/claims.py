"""Claims, by which writers of one entry avoid doing the same work. Only speed rests on them, never correctness.

File locks are missing or local to a node on many cluster file systems, so a claim is a file that its holder touches.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

HEARTBEAT_S = 10
SILENCE_S = 120  # NFS may show an old time for a minute


class Claim:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.taken = False  # by us
        self._heard: int | None = None  # the holder's last heartbeat
        self._heard_at = 0.0  # on our own clock, as the nodes' clocks may disagree

    def take(self) -> bool:
        """Take the claim, unless a live writer holds it."""
        if self._is_abandoned():
            self.release()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.path.open("x") as file:
                file.write(f"{os.getpid()} {_process_space()}")
        except FileExistsError:
            return False
        self.taken = True
        return True

    def release(self) -> None:
        self.path.unlink(missing_ok=True)

    def _is_abandoned(self) -> bool:
        try:
            pid, _, space = self.path.read_text().partition(" ")
            heartbeat = self.path.stat().st_mtime_ns
        except OSError:
            return False
        if space and space == _process_space() and not Path("/proc", pid).exists():
            return True
        if heartbeat != self._heard:
            self._heard = heartbeat
            self._heard_at = time.monotonic()
        return time.monotonic() - self._heard_at > SILENCE_S


@contextlib.contextmanager
def heartbeat(*paths: Path) -> Iterator[None]:
    """Keep touching these, to show that their writer lives."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_S):
            for path in paths:
                with contextlib.suppress(OSError):
                    os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _process_space() -> str:
    """A name that is equal for processes that can see each other's ids, or empty if there is no telling."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""

"""Requests made as a measurement begins, to start profilers and empty caches."""

import threading
import time
from collections.abc import Iterable
from typing import Any

from srtslurm import web
from srtslurm.errors import UserError

TIMEOUT_S = 600  # a profiler answers once it has written its trace


class Hooks:
    def __init__(self, before: list[dict[str, Any]]) -> None:
        self.errors: list[str] = []
        self._now = [hook for hook in before if not hook.get("delay_s")]
        self._later = sorted((hook for hook in before if hook.get("delay_s")), key=lambda hook: hook["delay_s"])
        self._threads: list[threading.Thread] = []
        self._began = 0.0

    def begin(self) -> None:
        self._send(self._now)
        self._join()
        self._began = time.monotonic()

    def poll(self) -> None:
        """Make the delayed requests that have come due, without waiting for their answers."""
        while self._later and self._later[0]["delay_s"] <= time.monotonic() - self._began:
            self._send([self._later.pop(0)])

    def end(self) -> None:
        self._send(self._later)  # one may undo another, as with a slow-down, so it is never dropped
        self._join()

    def _send(self, hooks: Iterable[dict[str, Any]]) -> None:
        for hook in hooks:  # all at once, so that every worker's profiler covers the same time
            self._threads.append(threading.Thread(target=self._post, args=(hook,), daemon=True))
            self._threads[-1].start()

    def _join(self) -> None:
        while self._threads:
            self._threads.pop().join()

    def _post(self, hook: dict[str, Any]) -> None:
        try:
            web.request(hook["url"], hook.get("body") or {}, TIMEOUT_S)
        except UserError as error:
            self.errors.append(f"POST {hook['url']}: {error}")

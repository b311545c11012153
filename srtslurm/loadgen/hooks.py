"""Requests made as a measurement begins, to start profilers and empty caches."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from srtslurm import web
from srtslurm.errors import UserError

TIMEOUT_S = 600  # a profiler answers once it has written its trace


@dataclass(frozen=True)
class Hook:
    url: str
    body: dict[str, object] = field(default_factory=dict)
    delay_s: float = 0  # from the start of the measurement


class Hooks:
    """The hooks of one measurement. Those that are due together go at once, so that profilers cover the same time."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self.errors: list[str] = []
        self._unsent = deque(sorted(hooks, key=lambda hook: hook.delay_s))
        self._threads: list[threading.Thread] = []
        self._began = 0.0

    def begin(self) -> None:
        self._send_due(0)
        self._join()
        self._began = time.monotonic()

    def poll(self) -> None:
        """Make the delayed requests that have come due, without waiting for their answers."""
        self._send_due(time.monotonic() - self._began)

    def end(self) -> None:
        self._send_due(float("inf"))  # one may undo another, as with a slow-down, so none is dropped
        self._join()

    def _send_due(self, elapsed_s: float) -> None:
        while self._unsent and self._unsent[0].delay_s <= elapsed_s:
            thread = threading.Thread(target=self._post, args=(self._unsent.popleft(),), daemon=True)
            thread.start()
            self._threads.append(thread)

    def _join(self) -> None:
        while self._threads:
            self._threads.pop().join()

    def _post(self, hook: Hook) -> None:
        try:
            web.request(hook.url, hook.body, TIMEOUT_S)
        except UserError as error:
            self.errors.append(f"POST {hook.url}: {error}")

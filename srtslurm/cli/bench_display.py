"""What `srtslurm bench` shows while it runs."""

import sys
import time

from srtslurm.loadgen import output
from srtslurm.loadgen.result import Result
from srtslurm.loadgen.session import Observer
from srtslurm.rundir.state import Phase, Progress
from srtslurm.rundir.status import Status

CLEAR_LINE = "\r\033[K"
LOG_INTERVAL_S = 10


class BenchDisplay(Observer):
    """Progress is one line that is redrawn on a terminal, and a line every ten seconds in a log."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._label = ""
        self._logged_at = 0.0

    def phase(self, phase: Phase, concurrency: int) -> None:
        self._label = f"concurrency {concurrency}, {phase}"
        if phase is not Phase.IDLE and not self._on_terminal:
            self._log(self._label)

    def progress(self, progress: Progress) -> None:
        share = progress.done / progress.planned
        line = f"{self._label}: {progress.done}/{progress.planned} ({share:.0%}), {progress.failed} failed"
        if progress.tokens_per_s is not None:
            line += f", {progress.tokens_per_s:,.0f} tokens/s"
        if progress.left_s is not None:
            line += f", about {progress.left_s:,.0f} s left"
        if self._on_terminal:
            print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._logged_at > LOG_INTERVAL_S:
            self._log(line)

    def result(self, result: Result, requests: int, cached_share: float | None) -> None:
        if self._on_terminal:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
        print(output.describe(result), file=sys.stdout if result["status"] == Status.OK else sys.stderr, flush=True)

    def _log(self, line: str) -> None:
        self._logged_at = time.monotonic()
        print(line, file=sys.stderr, flush=True)

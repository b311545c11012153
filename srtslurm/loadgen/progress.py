"""How far a phase has come, for people who are watching."""

import time
from collections import deque

import numpy as np
from numpy.typing import NDArray

from srtslurm.loadgen.table import Counts
from srtslurm.rundir.state import Progress

WINDOW_S = 10


class ProgressMeter:
    def __init__(self, output_lens: NDArray[np.int64]) -> None:
        self._mean_tokens = float(output_lens.mean())
        self._history = deque([(time.monotonic(), 0)])  # times, and the chunks by then

    def read(self, counts: Counts) -> Progress:
        now = time.monotonic()
        self._history.append((now, counts.chunks))
        while now - self._history[1][0] > WINDOW_S:
            self._history.popleft()
        then, chunks_then = self._history[0]
        if not counts.completed_chunks:  # only a whole answer tells how many tokens a chunk holds
            return Progress(counts.ended, counts.failed, counts.limit)
        tokens_per_chunk = counts.completed_tokens / counts.completed_chunks
        tokens_per_s = (counts.chunks - chunks_then) * tokens_per_chunk / (now - then)
        tokens_left = (counts.limit - counts.failed) * self._mean_tokens - counts.chunks * tokens_per_chunk
        left_s = max(tokens_left, 0) / tokens_per_s if tokens_per_s > 0 else None
        return Progress(counts.ended, counts.failed, counts.limit, tokens_per_s, left_s)

"""What the processes of one phase write down, in memory that does not grow with the tokens streamed."""

import math
import mmap
import multiprocessing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Times are the machine's monotonic clock, which all processes share. `end` is 0 until the row is complete.
RECORD = np.dtype(
    [
        *((name, "f8") for name in ("start", "first", "last", "end")),
        *((name, "i8") for name in ("prompt_tokens", "output_tokens")),
        ("error", "S16"),
    ]
)

Records = NDArray[np.void]


def _shared(count: int, dtype: Any) -> NDArray[Any]:
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize), dtype)


class Board:
    """Shared between the processes: a row for each request, and which request is next."""

    def __init__(self, requests: int, claimed: int) -> None:
        self.records: Records = _shared(requests, RECORD)
        self.last_token = _shared(1, "f8")  # when any stream last made progress
        self._counts = _shared(5, "i8")  # claimed, failed, closed, ended, limit
        self._counts[[0, 4]] = claimed, requests
        self._lock = multiprocessing.get_context("fork").Lock()

    def claim(self, after_failure: bool) -> int | None:
        """The next request, for a slot that has just come free."""
        with self._lock:
            self._counts[1] += after_failure
            self._counts[3] += 1
            index = int(self._counts[0])
            if index >= self._counts[4] or self.closed:
                return None
            self._counts[0] = index + 1
        return index

    def shorten(self, wave: int) -> None:
        """Drop as many whole waves of requests from the end as have not been begun."""
        with self._lock:
            self._counts[4] -= (self._counts[4] - self._counts[0]) // wave * wave

    @property
    def ended(self) -> int:
        return int(self._counts[3])

    @property
    def failed(self) -> int:
        return int(self._counts[1])

    @property
    def closed(self) -> bool:
        return bool(self._counts[2])

    def close(self) -> None:
        """Start no more requests. Those in flight run to their end."""
        self._counts[2] = 1


class Histogram:
    """Durations in seconds: an exact mean and deviation, and percentiles to within 0.1%."""

    _FLOOR = 1e-6
    _STEP = 0.002
    _BINS = 12_000

    def __init__(self) -> None:
        self.bins = np.zeros(self._BINS, np.int64)
        self.count = 0
        self.total = self.squares = 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        places = np.log(np.maximum(values, self._FLOOR) / self._FLOOR) / self._STEP
        np.add.at(self.bins, np.minimum(places.astype(np.int64), self._BINS - 1), 1)
        self.count += len(values)
        self.total += float(values.sum())
        self.squares += float((values * values).sum())

    def merge(self, other: "Histogram") -> None:
        self.bins += other.bins
        self.count += other.count
        self.total += other.total
        self.squares += other.squares

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def std(self) -> float:
        return math.sqrt(max(self.squares / max(self.count, 1) - self.mean**2, 0))

    def percentile(self, percent: float) -> float:
        if not self.count:
            return 0
        rank = (self.count - 1) * percent / 100
        places = np.searchsorted(np.cumsum(self.bins), [math.floor(rank), math.ceil(rank)], side="right")
        low, high = self._FLOOR * np.exp((places + 0.5) * self._STEP)
        return float(low + (high - low) * (rank % 1))


@dataclass
class Tally:
    """One process's totals, or all processes' together."""

    gaps: Histogram = field(default_factory=Histogram)  # between a stream's chunks
    lag: Histogram = field(default_factory=Histogram)  # how late the event loop ran
    late_starts_s: float = 0  # in all, from when a request was due and had a slot to when it was sent
    cpu_s: float = 0
    busiest_cpu_s: float = 0
    examples: dict[str, str] = field(default_factory=dict)  # a message for each kind of failure

    def merge(self, other: "Tally") -> None:
        self.gaps.merge(other.gaps)
        self.lag.merge(other.lag)
        self.late_starts_s += other.late_starts_s
        self.cpu_s += other.cpu_s
        self.busiest_cpu_s = max(self.busiest_cpu_s, other.busiest_cpu_s)
        self.examples = other.examples | self.examples

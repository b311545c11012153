"""What each process adds up over a phase, in memory that does not grow with the tokens streamed."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


class Histogram:
    """Durations in seconds: an exact mean and deviation, and percentiles to within 0.1%."""

    _FLOOR = 1e-6
    _STEP = 0.002
    _BINS = 12_000

    def __init__(self) -> None:
        self.bins = np.zeros(self._BINS, np.int64)
        self.count = 0
        self.total = 0.0
        self.squares = 0.0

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
            return 0.0
        rank = (self.count - 1) * percent / 100
        places = np.searchsorted(np.cumsum(self.bins), [math.floor(rank), math.ceil(rank)], side="right")
        low, high = self._FLOOR * np.exp((places + 0.5) * self._STEP)
        return float(low + (high - low) * (rank % 1))


@dataclass
class Totals:
    """One process's totals, or all processes' together."""

    gaps: Histogram = field(default_factory=Histogram)  # between a stream's chunks
    lag: Histogram = field(default_factory=Histogram)  # how late the event loop ran
    close_lags: Histogram = field(default_factory=Histogram)  # from a sampled stream's last token to its close
    never_closed: int = 0  # the sampled streams whose close was not waited for any longer
    late_starts_s: float = 0  # in all, from when a request was due and had a slot to when it was sent
    cpu_s: float = 0
    busiest_cpu_s: float = 0
    examples: dict[str, str] = field(default_factory=dict)  # a message for each kind of failure

    def merge(self, other: "Totals") -> None:
        self.gaps.merge(other.gaps)
        self.lag.merge(other.lag)
        self.close_lags.merge(other.close_lags)
        self.never_closed += other.never_closed
        self.late_starts_s += other.late_starts_s
        self.cpu_s += other.cpu_s
        self.busiest_cpu_s = max(self.busiest_cpu_s, other.busiest_cpu_s)
        self.examples = other.examples | self.examples

"""Where a series of figures left its level, and how far it has gone since.

Two shapes are tried from each position: a step to a new level, and a steady slope. The one that fits best gives the
start and the size, and what it leaves unexplained gives the noise. Figures are logarithms, so that changes are ratios.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
_MEDIAN_STEP_SIGMAS = 1.05  # on normal noise, the deviation is this many times the median step
_SPIKE = 10  # times the usual difference between neighbours


@dataclass(frozen=True)
class Drift:
    first: int  # the position from which figures were fitted
    start: int  # the position of the first figure that had left the level
    gradual: bool
    level: float  # before the start
    latest: float  # where the fitted shape ends
    error: float  # the standard error of their difference; NaN if there are too few figures to tell
    freedom: int


def drifts(logs: Numbers, threshold: float) -> list[Drift]:
    """The best fit to two or more figures, and then to the stretch since its start, as a loss may follow a gain."""
    found = [_fit(logs, 0, 0)]
    # A short stretch can lie on a line by luck, so it is taken to be no steadier than the whole.
    noise = _MEDIAN_STEP_SIGMAS * float(np.median(np.abs(np.diff(logs))))
    while len(logs) - (start := found[-1].start) >= 3 and np.ptp(logs[start:]) > threshold:
        found.append(_fit(logs, start, noise))
    return found


def _fit(logs: Numbers, first: int, least_noise: float) -> Drift:
    kept = first + _without_spikes(logs[first:])
    figures = logs[kept]
    count = len(figures)
    shapes = _shapes(count)
    centred = shapes - shapes.mean(axis=1, keepdims=True)
    norms = (centred**2).sum(axis=1)
    sizes = centred @ figures / norms
    best = int(np.argmax(np.round(sizes**2 * norms, 12)))  # of equals the first, which is a step
    level = figures.mean() - sizes[best] * shapes[best].mean()
    residuals = figures - level - sizes[best] * shapes[best]
    freedom = count - 2
    noise = math.sqrt(residuals @ residuals / freedom) if freedom else math.nan
    error = max(noise, least_noise) / math.sqrt(norms[best])
    start = kept[best % (count - 1) + 1]
    return Drift(first, int(start), best >= count - 1, float(level), float(level + sizes[best]), error, freedom)


@functools.cache
def _shapes(count: int) -> Numbers:
    """A row for each step and then for each slope. All rise from 0 to 1."""
    since_start = np.arange(count) - np.arange(count - 1)[:, np.newaxis]
    slopes = since_start.clip(min=0) / since_start[:, -1:]
    return np.vstack([since_start > 0, slopes])


def _without_spikes(logs: Numbers) -> NDArray[np.intp]:
    """The positions to keep. One bad night that was mended the next must not pass for the usual noise."""
    steps = np.diff(logs)
    spike = np.zeros(len(logs), bool)
    if len(steps) >= 5:
        usual = np.median(np.sort(np.abs(steps))[:-2])  # less the two that a spike would be
        large = np.abs(steps) > _SPIKE * usual
        returns = np.abs(steps[:-1] + steps[1:]) < np.abs(steps[:-1]) / 3
        spike[1:-1] = large[:-1] & large[1:] & returns
    return np.flatnonzero(~spike)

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
_SPIKE = 6  # times the usual difference between neighbours


@dataclass(frozen=True)
class Drift:
    start: int  # the position of the first figure that had left the level
    gradual: bool
    level: float  # before the start
    latest: float  # where the fitted shape ends
    error: float  # the standard error of their difference; NaN if there are too few figures to tell
    freedom: int


def fit(logs: Numbers) -> Drift:
    """The best fit to two or more figures."""
    kept = _without_spikes(logs)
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
    error = math.sqrt(residuals @ residuals / freedom / norms[best]) if freedom else math.nan
    start = kept[best % (count - 1) + 1]
    return Drift(int(start), best >= count - 1, float(level), float(level + sizes[best]), error, freedom)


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
        large = np.abs(steps) > _SPIKE * np.median(np.abs(steps))
        returns = np.abs(steps[:-1] + steps[1:]) < np.abs(steps[:-1]) / 3
        spike[1:-1] = large[:-1] & large[1:] & returns
    return np.flatnonzero(~spike)

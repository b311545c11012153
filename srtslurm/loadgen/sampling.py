"""Which streams are timed token by token, and whether the others can be trusted.

Waking for a token costs far more than decoding it, and only ITL needs each token's time. So among many streams, a
sample is timed. The kernel gathers the others' tokens after their first, and the server's close marks their last.
"""

import math

import numpy as np
from numpy.typing import NDArray

from srtslurm.loadgen.table import Records
from srtslurm.loadgen.totals import Totals

ALWAYS_TIMED = 256  # up to this many streams, all are timed
SAMPLE = 64  # the timed streams among more
SHORTEST_ANSWER = 16  # tokens; with fewer there is nothing to save
TOLERANCE = 0.005  # of the time from the first token to the last

_GATHER_BYTES = 16 << 10
_ALL_GATHERED_BYTES = 64 << 20
_STANDARD_ERRORS = 5  # latencies have long tails, and a false alarm costs a measurement
_FEWEST_TO_COMPARE = 30
_NEVER_CLOSED_SHARE = 0.02


def choose_timed(output_lens: NDArray[np.int64], concurrency: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Whether each request is timed. One is drawn from each stretch, so that the sample covers the whole phase."""
    count = len(output_lens)
    streams = min(concurrency, count)
    if streams <= ALWAYS_TIMED or output_lens.mean() < SHORTEST_ANSWER:
        return np.ones(count, bool)
    edges = np.linspace(0, count, round(count * SAMPLE / streams) + 1).astype(int)
    timed = np.zeros(count, bool)
    timed[rng.integers(edges[:-1], edges[1:])] = True
    return timed


def gather_bytes(concurrency: int) -> int:
    """How much of an untimed stream the kernel holds before it wakes us."""
    return min(_GATHER_BYTES, _ALL_GATHERED_BYTES // concurrency)


def objection(records: Records, totals: Totals, tolerance: float) -> str | None:
    """Say why the untimed streams' figures may be off by more than this share, if the timed ones show that."""
    whole = records[(records["error"] == b"") & (records["output_tokens"] > 1)]
    timed = whole["timed"]
    if timed.all():
        return None
    if totals.never_closed > _NEVER_CLOSED_SHARE * totals.close_lags.count:
        return "the server does not close a connection after its answer"
    decode_s = whole["last"] - whole["first"]
    noise_s = max(totals.lag.mean, 0.001)  # we are this late for a timed token too
    if totals.close_lags.mean > tolerance * decode_s.mean() + noise_s:
        return f"the server closes a connection {totals.close_lags.mean * 1000:.0f} ms after its last token"
    if min(timed.sum(), (~timed).sum()) < _FEWEST_TO_COMPARE:
        return None
    steps = whole["output_tokens"] - 1
    tpot_s = decode_s / steps
    difference_s = tpot_s[~timed].mean() - tpot_s[timed].mean()
    chance_s = _STANDARD_ERRORS * tpot_s.std() * math.sqrt(1 / timed.sum() + 1 / (~timed).sum())
    if abs(difference_s) > max(chance_s, tolerance * tpot_s.mean() + noise_s / steps.mean()):
        return f"untimed streams differed from timed ones by {difference_s / tpot_s.mean():+.1%} in TPOT"
    return None

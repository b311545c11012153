"""How much of the change between two measurements may be chance."""

import math
import re
from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from srtslurm.results.files import Problems, Record
from srtslurm.results.load import requests_file

BLOCKS = 10
_LATENCY = re.compile(r"(mean|median|p[\d.]+)_(ttft|tpot|e2el)_ms")


def read_requests(row: Record, problems: Problems) -> pd.DataFrame | None:
    if path := requests_file(row["result_file"]):
        with problems.reading(path):
            return pd.read_parquet(
                path, columns=["start_s", "ttft_ms", "tpot_ms", "e2el_ms", "output_tokens"]
            ).sort_values("start_s")
    return None


def standard_error(ours: pd.DataFrame | None, theirs: pd.DataFrame | None, metric: str) -> float:
    """Of the logarithm of the ratio between two measurements' figures; NaN where it cannot be told.

    Requests that run together are alike, so the spread is that of consecutive blocks of them. Each block is held
    against the same block of the other run, because ramp-up and drain differ from the middle by design, not chance.
    """
    if ours is None or theirs is None or (blocks := min(BLOCKS, len(ours), len(theirs))) < 4:
        return math.nan
    with np.errstate(all="ignore"):
        whole, parts = (np.log(_by_block(theirs, metric, n) / _by_block(ours, metric, n)) for n in (1, blocks))
        return math.sqrt(((parts - whole) ** 2).mean() / (blocks - 1))


def _by_block(requests: pd.DataFrame, metric: str, blocks: int) -> NDArray[np.float64]:
    block = np.arange(len(requests)) * blocks // len(requests)
    if latency := _LATENCY.fullmatch(metric.replace("interactivity", "median_tpot_ms")):
        values, stat = requests[f"{latency[2]}_ms"].groupby(block), latency[1].replace("median", "p50")
        return (values.mean() if stat == "mean" else values.quantile(float(stat[1:]) / 100)).to_numpy(dtype=float)
    if "tput" in metric or "throughput" in metric:  # at a fixed concurrency, it goes with tokens per second waited
        tokens, waited = (np.bincount(block, requests[name].fillna(0)) for name in ("output_tokens", "e2el_ms"))
        return np.asarray(tokens / waited)
    return np.full(blocks, np.nan)


def timing_error(row: Record, metric: str) -> float:
    """How late the client may have read its clock, as a share of the time span that the figure rests on."""
    span_ms = row[metric] if "ttft" in metric else row["median_e2el_ms"]
    return (row.get("loop_lag_p99_ms") or 0) / span_ms if span_ms else 0


def interval(change: float, error: float, margin: float, figures: int) -> tuple[float, float]:
    """The more figures are judged, the wider each interval, so that all of them together hold 95 times in 100."""
    if not math.isfinite(error):
        return math.nan, math.nan
    spread = math.exp(min(student(1 - 0.025 / figures, BLOCKS - 1) * error + margin, 50))
    return (1 + change) / spread - 1, (1 + change) * spread - 1


def student(level: float, freedom: int) -> float:
    """A quantile of Student's t, by the Cornish-Fisher expansion around the normal's."""
    z = NormalDist().inv_cdf(level)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))

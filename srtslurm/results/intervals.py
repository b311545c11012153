"""How much of the change between two measurements may be chance."""

import functools
import math
import re

import numpy as np
from numpy.typing import NDArray

from srtslurm.results.breakdown import read_table, requests_file
from srtslurm.results.files import Problems, Row

BLOCKS = 10
# Of the nine steps between ten blocks, the two largest are left out. On normal noise the rest average this many
# standard deviations, and the estimate is as good as one with this many degrees of freedom.
STEP_SIGMAS = 0.82
FREEDOM = 5
_MOST_FREEDOM = 200  # beyond it, Student's t hardly changes
_COLUMNS = ["ttft_ms", "tpot_ms", "e2el_ms", "input_tokens", "output_tokens"]
_LATENCY = re.compile(r"(mean|median|p[\d.]+)_(ttft|tpot|e2el)_ms")

Requests = dict[str, NDArray[np.float64]]  # columns, in the order of sending


def is_throughput(metric: str) -> bool:
    return metric.endswith(("tput_per_gpu", "throughput"))


def read_requests(row: Row, problems: Problems) -> Requests | None:
    if path := requests_file(row["result_file"]):
        with problems.reading(path):
            table = read_table(path)
            order = np.argsort(table["start_s"].to_numpy(), kind="stable")
            return {name: table[name].to_numpy()[order].astype(float) for name in _COLUMNS}
    return None


def standard_error(ours: Requests | None, theirs: Requests | None, metric: str) -> float:
    """Of the logarithm of the ratio between two measurements' figures; NaN where it cannot be told.

    Requests that run together are alike, so the spread is that of consecutive blocks of them. Each block is held
    against the same block of the other run, because ramp-up and drain differ from the middle by design, not chance.
    It is taken from the smaller steps between blocks: a stall, or a slowdown from half-way, must not excuse itself.
    """
    if ours is None or theirs is None or min(len(ours["e2el_ms"]), len(theirs["e2el_ms"])) < BLOCKS:
        return math.nan
    with np.errstate(all="ignore"):
        steps = np.abs(np.diff(np.log(_by_block(theirs, metric) / _by_block(ours, metric))))
    return float(np.sort(steps)[:-2].mean() / STEP_SIGMAS / math.sqrt(BLOCKS))


def _by_block(requests: Requests, metric: str) -> NDArray[np.float64]:
    """A metric's value in each block, or something in proportion to it."""
    count = len(requests["e2el_ms"])
    block = np.arange(count) * BLOCKS // count
    if latency := _LATENCY.fullmatch(metric.replace("interactivity", "median_tpot_ms")):
        return _latency_by_block(requests[f"{latency[2]}_ms"], block, latency[1])
    if is_throughput(metric):
        return _throughput_by_block(requests, block, metric)
    return np.full(BLOCKS, np.nan)


def _latency_by_block(values: NDArray[np.float64], block: NDArray[np.int_], statistic: str) -> NDArray[np.float64]:
    answered = ~np.isnan(values)
    values = values[answered]
    block = block[answered]
    sizes = np.bincount(block, minlength=BLOCKS)
    if not sizes.all():
        return np.full(BLOCKS, np.nan)
    if statistic == "mean":
        return np.asarray(np.bincount(block, values) / sizes)
    share = 0.5 if statistic == "median" else float(statistic.removeprefix("p")) / 100
    ranks = np.cumsum(sizes) - sizes + (sizes - 1) * share  # each block's, in the sorted blocks laid end to end
    return np.asarray(np.interp(ranks, np.arange(len(values)), values[np.lexsort((values, block))]))


def _throughput_by_block(requests: Requests, block: NDArray[np.int_], metric: str) -> NDArray[np.float64]:
    """At a fixed concurrency, throughput goes with the work done for each second waited."""

    def total(column: str) -> NDArray[np.float64]:
        return np.asarray(np.bincount(block, np.nan_to_num(requests[column])), float)

    if metric.startswith("input"):
        work = total("input_tokens")
    elif metric.startswith("output"):
        work = total("output_tokens")
    elif metric.startswith("request"):
        work = np.bincount(block).astype(float)
    else:
        work = total("input_tokens") + total("output_tokens")
    return work / total("e2el_ms")


def unseen_error(row: Row, requests: Requests | None, metric: str) -> float:
    """What blocks cannot show, as a share of the figure: the client's lag, and the last requests' lengths."""
    lag_ms = row["loop_lag_p99_ms" if re.match(r"p\d", metric) else "loop_lag_mean_ms"] or 0
    span_ms = row.get(metric) if "ttft" in metric else row["median_e2el_ms"]
    error = lag_ms / span_ms if span_ms else 0
    if is_throughput(metric) and requests is not None and row["duration_s"] and row["median_tpot_ms"]:
        error += 3 * np.nanstd(requests["output_tokens"]) * row["median_tpot_ms"] / 1000 / row["duration_s"]
    return error


def may_stray(error: float, threshold: float) -> bool:
    """Whether chance alone could carry a figure past its threshold. The rest can raise no false alarm."""
    return student(0.9995, FREEDOM) * error > threshold


def interval(change: float, error: float, margin: float, figures: int, freedom: int) -> tuple[float, float]:
    """The more figures may stray, the wider each interval, so that chance fails a comparison 5 times in 100."""
    if not math.isfinite(error):
        return math.nan, math.nan
    spread = math.exp(min(student(1 - 0.025 / max(1, figures), freedom) * error + margin, 50))
    return (1 + change) / spread - 1, (1 + change) * spread - 1


@functools.cache
def student(level: float, freedom: int) -> float:
    """A quantile of Student's t, above the median."""
    if freedom > _MOST_FREEDOM:
        return student(level, _MOST_FREEDOM)
    # The density of the angle arctan(t / sqrt(freedom)) is in proportion to a power of its cosine.
    edges = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1)
    beyond = np.append(0, np.cumsum(density[::-1])) / density.sum() / 2
    return math.sqrt(freedom) * math.tan(np.interp(1 - level, beyond, edges[::-1]))

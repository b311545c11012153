"""From records to sa-bench's figures."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from srtslurm.loadgen import verdict
from srtslurm.loadgen.pool import TrafficLog
from srtslurm.loadgen.result import Result, with_figures
from srtslurm.loadgen.spec import PERCENTILES
from srtslurm.loadgen.table import Records
from srtslurm.loadgen.totals import Histogram

PEAK_WINDOW_S = 10

Floats = NDArray[np.float64]
Statistics = dict[str, float | None]  # None where there was no sample
STATISTICS = ("mean", "std", *PERCENTILES)


def latencies_ms(records: Records) -> dict[str, Floats]:
    """Each request's latencies. They are NaN where it failed, and for the TPOT of a single token."""
    to_ms = np.where(records["error"] == b"", 1000.0, np.nan)
    steps = np.where(records["output_tokens"] > 1, records["output_tokens"] - records["first_tokens"], np.nan)
    return {
        "ttft": (records["first"] - records["start"]) * to_ms,
        "tpot": (records["last"] - records["first"]) * to_ms / steps,
        "e2el": (records["last"] - records["start"]) * to_ms,
    }


def latency_figures(records: Records, weights: Floats) -> Statistics:
    figures = {}
    for name, values in latencies_ms(records).items():
        known = ~np.isnan(values)
        for statistic, value in _statistics(values[known], weights[known]).items():
            figures[f"{statistic}_{name}_ms"] = value
    return figures


def _statistics(values: Floats, weights: Floats) -> Statistics:
    """With weights of 1, these are numpy's mean, deviation and percentiles."""
    if not len(values):
        return dict.fromkeys(STATISTICS)
    order = np.argsort(values)
    values = values[order]
    weights = weights[order]
    mean = float(np.average(values, weights=weights))
    statistics: Statistics = {"mean": mean, "std": float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))}
    ranks = np.cumsum(weights) - (weights + 1) / 2
    for statistic, percent in PERCENTILES.items():
        statistics[statistic] = float(np.interp((weights.sum() - 1) * percent / 100, ranks, values))
    return statistics


def _itl_figures(gaps: Histogram) -> Statistics:
    seconds = {"mean": gaps.mean, "std": gaps.std}
    for statistic, percent in PERCENTILES.items():
        seconds[statistic] = gaps.percentile(percent)
    return {f"{statistic}_itl_ms": value * 1000 if gaps.count else None for statistic, value in seconds.items()}


def input_tokens(log: TrafficLog) -> NDArray[np.int64]:
    """Prompts count as long as they were meant to be, as in sa-bench. A dataset's have the server's count."""
    return np.where(log.input_lens > 0, log.input_lens, log.records["prompt_tokens"])


def window(records: Records) -> tuple[float, float]:
    """The times of the first request and the last answer. Waiting for a stream that never ends is not counted."""
    whole = records[records["error"] == b""]
    counted = whole if len(whole) else records
    return float(records["start"].min()), float(counted["end"].max())


def summarize(log: TrafficLog) -> Result:
    records = log.records
    totals = log.totals
    whole = records["error"] == b""
    start, end = window(records)
    duration = end - start
    completed = int(whole.sum())
    tokens_in = int(input_tokens(log)[whole].sum())
    tokens_out = int(records["output_tokens"].sum())
    held_s = np.maximum(np.minimum(records["end"], end) - records["start"], 0)
    result: Result = {
        "num_prompts": log.planned,
        "duration": duration,
        "completed": completed,
        "failed": len(records) - completed,
        "errors": dict(Counter(error.decode() for error in records["error"][~whole])),
        "error_examples": totals.examples,
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "server_input_tokens": int(records["prompt_tokens"].sum()),
        "request_throughput": completed / duration,
        "request_goodput": None,
        "output_throughput": tokens_out / duration,
        "peak_output_tokens_per_s": _peak_throughput(records[whole], start, end),
        "total_token_throughput": (tokens_in + tokens_out) / duration,
        "start_time": start + log.epoch,
        "end_time": end + log.epoch,
        "benchmark_start_time_unix": start + log.epoch,
        "benchmark_end_time_unix": end + log.epoch,
        "achieved_request_rate": _rate(records["start"]),
        "scheduled_request_rate": _rate(log.arrivals),
        "timed_requests": int(records["timed"].sum()),
        "first_chunk_tokens": float(records["first_tokens"].mean()),
        "held_back_share": float(records["tpot_error"].sum()) / max(completed, 1),
        "achieved_concurrency": float(held_s[whole].sum()) / duration,
        "failed_time_share": float(held_s[~whole].sum() / held_s.sum()),
        "peak_concurrency": _peak_concurrency(records),
        "client_processes": log.processes,
        "client_cpu_s": totals.cpu_s,
        "client_busy": min(totals.busiest_cpu_s / duration, 1),
        "start_lag_mean_ms": totals.late_starts_s / len(records) * 1000,
        "loop_lag_mean_ms": totals.lag.mean * 1000,
        "loop_lag_p99_ms": totals.lag.percentile(99) * 1000,
    }
    if totals.close_lags.count:
        result["close_lag_mean_ms"] = totals.close_lags.mean * 1000
    result = with_figures(result, latency_figures(records, np.ones(len(records))) | _itl_figures(totals.gaps))
    result["client_limited"] = verdict.client_limited(result) is not None
    return result


def _rate(times: Floats) -> float | None:
    span_s = float(np.ptp(times))
    return (len(times) - 1) / span_s if span_s else None


def _peak_concurrency(records: Records) -> int:
    ended = np.searchsorted(np.sort(records["end"]), np.sort(records["start"]), side="right")
    return int((np.arange(1, len(records) + 1) - ended).max())


def _peak_throughput(records: Records, start: float, end: float) -> float:
    """The tokens a second over the best ten seconds, taking each request's tokens as evenly spread."""
    if not len(records):
        return 0.0
    first = records["first"] - start
    last = np.maximum(records["last"] - start, first + 1e-4)
    rates = records["output_tokens"] / (last - first)
    # The total rate changes as each request's tokens begin and end. Its integral is the tokens so far.
    changes = np.concatenate([first, last])
    order = np.argsort(changes)
    times = changes[order]
    total_rate = np.cumsum(np.concatenate([rates, -rates])[order])
    tokens_so_far = np.concatenate([[0], np.cumsum(total_rate[:-1] * np.diff(times))])
    span = min(PEAK_WINDOW_S, end - start)
    starts = np.arange(0, end - start - span + 1)
    tokens = np.interp(starts + span, times, tokens_so_far) - np.interp(starts, times, tokens_so_far)
    return float(tokens.max() / span)

"""From records to sa-bench's figures, and to a verdict on whether they can be trusted."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from srtslurm.loadgen.pool import FAILURE_SHARE, Outcome
from srtslurm.loadgen.spec import PERCENTILES
from srtslurm.loadgen.tally import Records

PEAK_WINDOW_S = 10

Floats = NDArray[np.float64]
Result = dict[str, Any]


def latencies_ms(records: Records) -> dict[str, Floats]:
    """For each request; NaN where it failed, and for the TPOT of a single token."""
    fine = np.where(records["error"] == b"", 1000.0, np.nan)
    steps = np.where(records["output_tokens"] > 1, records["output_tokens"] - 1, np.nan)
    return {
        "ttft": (records["first"] - records["start"]) * fine,
        "tpot": (records["last"] - records["first"]) * fine / steps,
        "e2el": (records["last"] - records["start"]) * fine,
    }


def latency_figures(records: Records, weights: Floats) -> Result:
    """With weights of 1 these are numpy's mean, deviation and percentiles. None where there is no sample."""
    figures: Result = {}
    for name, values in latencies_ms(records).items():
        order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        values, weight = values[order], weights[order]
        stats: Result = dict.fromkeys(("mean", "std", *PERCENTILES))
        if len(values):
            stats["mean"] = mean = float(np.average(values, weights=weight))
            stats["std"] = float(np.sqrt(np.average((values - mean) ** 2, weights=weight)))
            ranks = np.cumsum(weight) - (weight + 1) / 2
            for stat, percent in PERCENTILES.items():
                stats[stat] = float(np.interp((weight.sum() - 1) * percent / 100, ranks, values))
        figures |= {f"{stat}_{name}_ms": value for stat, value in stats.items()}
    return figures


def input_tokens(outcome: Outcome) -> NDArray[np.int64]:
    """The intended lengths, as sa-bench counts; the server's own where a dataset leaves them unknown."""
    return np.where(outcome.input_lens > 0, outcome.input_lens, outcome.records["prompt_tokens"])


def window(records: Records) -> tuple[float, float]:
    """From the first request to the last answer. Waiting for a stream that never ends is not the server's time."""
    fine = records[records["error"] == b""]
    return float(records["start"].min()), float((fine if len(fine) else records)["end"].max())


def summarize(outcome: Outcome) -> Result:
    records, tally = outcome.records, outcome.tally
    fine = records["error"] == b""
    start, end = window(records)
    duration, completed = end - start, int(fine.sum())
    tokens_in, tokens_out = int(input_tokens(outcome)[fine].sum()), int(records["output_tokens"].sum())
    held_s = np.maximum(np.minimum(records["end"], end) - records["start"], 0)
    gaps = {"mean": tally.gaps.mean, "std": tally.gaps.std}
    gaps |= {stat: tally.gaps.percentile(percent) for stat, percent in PERCENTILES.items()}
    result = {
        "num_prompts": outcome.planned,
        "duration": duration,
        "completed": completed,
        "failed": len(records) - completed,
        "errors": dict(Counter(error.decode() for error in records["error"][~fine])),
        "error_examples": tally.examples,
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "server_input_tokens": int(records["prompt_tokens"].sum()),
        "request_throughput": completed / duration,
        "request_goodput": None,
        "output_throughput": tokens_out / duration,
        "peak_output_tokens_per_s": _peak_throughput(records[fine], start, end),
        "total_token_throughput": (tokens_in + tokens_out) / duration,
        **latency_figures(records, np.ones(len(records))),
        **{f"{stat}_itl_ms": value * 1000 if tally.gaps.count else None for stat, value in gaps.items()},
        "start_time": start + outcome.epoch,
        "end_time": end + outcome.epoch,
        "achieved_concurrency": float(held_s[fine].sum()) / duration,
        "failed_time_share": float(held_s[~fine].sum() / held_s.sum()),
        "peak_concurrency": _peak_concurrency(records),
        "client_processes": outcome.processes,
        "client_cpu_s": tally.cpu_s,
        "client_busy": min(tally.busiest_cpu_s / duration, 1),
        "start_lag_mean_ms": tally.late_starts_s / len(records) * 1000,
        "loop_lag_mean_ms": tally.lag.mean * 1000,
        "loop_lag_p99_ms": tally.lag.percentile(99) * 1000,
    }
    return result | {"client_limited": client_limited(result)}


def _peak_concurrency(records: Records) -> int:
    ended = np.searchsorted(np.sort(records["end"]), np.sort(records["start"]), side="right")
    return int((np.arange(1, len(records) + 1) - ended).max())


def _peak_throughput(records: Records, start: float, end: float) -> float:
    """Over the best ten seconds, taking each request's tokens as evenly spread."""
    span = min(PEAK_WINDOW_S, end - start)
    if not len(records):
        return 0
    first, last = records["first"] - start, np.maximum(records["last"], records["first"] + 1e-4) - start
    rates, times = records["output_tokens"] / (last - first), np.concatenate([first, last])
    order = np.argsort(times)
    flow = np.cumsum(np.concatenate([rates, -rates])[order])
    total = np.concatenate([[0], np.cumsum(flow[:-1] * np.diff(times[order]))])
    seconds = np.arange(0, end - start - span + 1)
    return float(
        (np.interp(seconds + span, times[order], total) - np.interp(seconds, times[order], total)).max() / span
    )


def client_limited(result: Result) -> bool:
    """Whether the client's own delays are large enough to show in the figures."""
    if not result["completed"]:
        return False
    # Timers are a few milliseconds late on any busy machine. That counts only where a process had no time to spare.
    floor_ms = 0 if result["client_busy"] > 0.9 and result["duration"] > 1 else 10
    shows_ms = min(0.05 * result["mean_ttft_ms"], result["mean_itl_ms"] or np.inf)
    return bool(
        result["loop_lag_mean_ms"] > max(floor_ms, shows_ms)
        or (result["start_lag_mean_ms"] > max(50, 0.25 * result["mean_e2el_ms"]))  # a fifth of the slots stood empty
        or result["loop_lag_p99_ms"] > max(200, 0.25 * result["p99_ttft_ms"])
    )


def failure(result: Result, stopped_on_purpose: bool = False) -> str | None:
    """What to say if too many requests failed, or some were never sent."""
    sent = result["completed"] + result["failed"]
    cut_short = sent < result["num_prompts"] and not stopped_on_purpose
    # One stream that hangs is one failure, but it takes a slot out of the whole measurement.
    if result["failed"] <= FAILURE_SHARE * sent and result["failed_time_share"] <= 3 * FAILURE_SHARE and not cut_short:
        return None
    reasons = "; ".join(f"{n} {why}: {result['error_examples'][why]}" for why, n in result["errors"].items())
    unsent = f", and {result['num_prompts'] - sent} more were not sent" if cut_short else ""
    return f"{result['failed']} of {sent} requests failed{unsent} ({reasons})"


def length_mismatch(result: Result) -> str | None:
    """What to say if the server counted prompts differently. It may add a start token, or trim a space."""
    if not result["completed"]:
        return None
    ours, theirs = (result[key] / result["completed"] for key in ("total_input_tokens", "server_input_tokens"))
    if theirs and abs(theirs - ours) <= 3 + 0.01 * ours:
        return None
    found = f"the server counted {theirs:.0f}" if theirs else "the server reports no count"
    return (
        f"prompts were meant to have {ours:.0f} tokens, but {found}; "
        "use the served model's tokenizer and chat template, or skip the length check"
    )

"""Turns the AgentX client's files into InferenceX's agentic record, by the formulas behind its published figures."""

from __future__ import annotations

import bisect
import json
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srtslurm.evals.agentx.counters import Counters
from srtslurm.evals.agentx.server_metrics import ClientTotals, server_metrics
from srtslurm.rundir.files import read_json

SCENARIO = "agentic-coding"
RESULT = "agentx_result.json"
ARTIFACTS = "aiperf_artifacts"  # InferenceX's scripts look for the client's files under this name
CALLS = "profile_export.jsonl"
SUMMARY = "profile_export_aiperf.json"
OURS = "srtslurm"  # the key of what we add to a record

Record = dict[str, Any]
_PERCENTILES = {"p50": 50, "p75": 75, "p90": 90, "p95": 95}
_COLUMN_STATISTICS = {"mean": "mean", "p50": "median", "p75": "p75", "p90": "p90", "p95": "p95", "std": "std"}


@dataclass(frozen=True)
class PlayedCall:
    """One call of a session, as the client recorded it. Latencies are in seconds."""

    measured: bool  # it was sent after the warm-up
    error: str  # the kind of failure, if it failed
    start_ns: int | None
    end_ns: int | None
    ttft: float | None
    latency: float | None
    itl: float | None
    full_response_itl: float | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None


def read_calls(path: Path) -> list[PlayedCall]:
    with path.open("rb") as lines:
        return [_call(json.loads(line)) for line in lines if line.strip()]


def _call(line: dict[str, Any]) -> PlayedCall:
    metadata = line.get("metadata") or {}
    metrics = line.get("metrics") or {}

    def value(name: str) -> Any:
        metric = metrics.get(name)
        return metric.get("value") if isinstance(metric, dict) else metric

    def seconds(name: str) -> float | None:
        milliseconds = value(name)
        return milliseconds / 1000 if milliseconds and 0 < milliseconds < math.inf else None

    return PlayedCall(
        measured=metadata.get("benchmark_phase") in (None, "profiling"),
        error=_error_kind(line.get("error")),
        start_ns=metadata.get("request_start_ns"),
        end_ns=metadata.get("request_end_ns"),
        ttft=seconds("time_to_first_token"),
        latency=seconds("request_latency"),
        itl=seconds("inter_token_latency"),
        full_response_itl=seconds("full_response_inter_token_latency"),
        input_tokens=value("input_sequence_length"),
        output_tokens=value("output_sequence_length"),
        cached_tokens=value("usage_prompt_cache_read_tokens"),
    )


def _error_kind(error: Any) -> str:
    if not error:
        return ""
    if isinstance(error, dict):
        return str(error.get("type") or error.get("code") or "unknown")
    return "unknown"


def aggregate(folder: Path) -> Record:
    """The measured part of a record: all but the labels of the deployment."""
    calls = read_calls(folder / CALLS)
    summary = read_json(folder / SUMMARY)
    metadata = summary.get("metadata") or {}
    counted = [call for call in calls if call.measured and not call.error]
    errors = Counter(call.error for call in calls if call.error)
    input_tokens = _known([call.input_tokens for call in counted])
    output_tokens = _known([call.output_tokens for call in counted])
    cached_tokens = _known([call.cached_tokens for call in counted])
    window = _window_ns(counted)
    totals = ClientTotals(len(counted), sum(input_tokens), sum(output_tokens))
    record = {
        "scenario_type": SCENARIO,
        "num_requests_total": len(calls),
        "num_requests_successful": len(counted),
        "request_accounting": {
            "records_total": len(calls),
            "records_profiled": len(counted),
            "records_dropped_total": len(calls) - len(counted),
            "records_warmup_dropped": sum(not call.measured for call in calls),
            "records_error_dropped": sum(errors.values()),
            "error_categories": dict(errors),
        },
        "request_metrics": {
            "qps": _completions_per_second(counted),
            "latency": _latencies(counted),
            "tokens": {
                "input": _distribution(input_tokens),
                "output_actual": _distribution(output_tokens),
                "output_expected": {},
            },
            "throughput": _throughput(totals.input_tokens, totals.output_tokens, window),
            "cache": {"theoretical_cache_hit_rate": _theoretical_hit_rate(summary)},
        },
        "server_metrics": server_metrics(Counters.read(folder), totals),
        OURS: {
            "submission_valid": metadata.get("submission_valid"),
            "invalid_reasons": metadata.get("submission_invalid_reasons") or [],
            "local_traces": "dataset" not in metadata,  # the client names only a published corpus
            "failed": sum(1 for call in calls if call.measured and call.error),
            "start_time": window[0] / 1e9 if window else None,
            "end_time": window[1] / 1e9 if window else None,
            # Some servers leave the count out of a reply that had no hit.
            "cached_input_tokens": sum(cached_tokens) if cached_tokens else None,
        },
    }
    if isinstance(metadata.get("dataset"), dict):
        record["dataset"] = metadata["dataset"]
    return record


def _known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _window_ns(calls: list[PlayedCall]) -> tuple[int, int] | None:
    starts = [call.start_ns for call in calls if call.start_ns]
    ends = [call.end_ns for call in calls if call.end_ns]
    if not starts or not ends or max(ends) <= min(starts):
        return None
    return min(starts), max(ends)


def request_window(folder: Path) -> tuple[float, float] | None:
    """When the measured requests of any aiperf run were under way, in seconds since the epoch."""
    window = _window_ns([call for call in read_calls(folder / CALLS) if call.measured and not call.error])
    return (window[0] / 1e9, window[1] / 1e9) if window else None


def _distribution(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    ordered = sorted(values)
    percentiles = {name: _percentile(ordered, rank) for name, rank in _PERCENTILES.items()}
    return {"mean": statistics.fmean(ordered), **percentiles, "std": _deviation(ordered)}


def _deviation(values: Sequence[float]) -> float:
    """As statistics.pstdev, whose exact fractions take seconds over an hour's calls."""
    mean = statistics.fmean(values)
    return math.sqrt(statistics.fmean((value - mean) ** 2 for value in values))


def _percentile(ordered: Sequence[float], rank: float) -> float:
    place = (len(ordered) - 1) * rank / 100
    below = ordered[math.floor(place)]
    return below + (ordered[math.ceil(place)] - below) * (place % 1)


def _inverted(seconds_per_token: Sequence[float]) -> dict[str, float]:
    """Tokens a second. Each statistic is taken first and then inverted, so that p90 is the slow tail."""
    if not seconds_per_token:
        return {}
    rates = {name: 1 / value for name, value in _distribution(seconds_per_token).items() if name != "std"}
    return {**rates, "std": _deviation([1 / value for value in seconds_per_token])}


def _latencies(calls: list[PlayedCall]) -> dict[str, dict[str, float]]:
    itl = _known([call.itl for call in calls])
    full_response_itl = _known([call.full_response_itl for call in calls])
    per_token = [call.latency / call.output_tokens for call in calls if call.latency and call.output_tokens]
    return {
        "ttft": _distribution(_known([call.ttft for call in calls])),
        "e2el": _distribution(_known([call.latency for call in calls])),
        "itl": _distribution(itl),
        "tpot": _distribution(itl),
        "intvty": _inverted(itl),
        "e2e_norm_intvty": _inverted(per_token),
        "full_response_itl": _distribution(full_response_itl),
        "full_response_intvty": _inverted(full_response_itl),
    }


def _completions_per_second(calls: list[PlayedCall]) -> dict[str, float]:
    ends = sorted(call.end_ns / 1e9 for call in calls if call.end_ns)
    if not ends or ends[-1] == ends[0]:
        return {}
    span = ends[-1] - ends[0]
    edges = [bisect.bisect_left(ends, ends[0] + second) for second in range(math.floor(span) + 1)]
    counts = [later - earlier for earlier, later in zip(edges, edges[1:])]
    return {"window_seconds": 1, "samples": len(counts), **(_distribution(counts) or {"mean": len(ends) / span})}


def _throughput(input_tokens: float, output_tokens: float, window: tuple[int, int] | None) -> dict[str, Any]:
    if not window:
        return {}
    duration_s = (window[1] - window[0]) / 1e9
    return {
        "input": {"tokens_per_second": input_tokens / duration_s},
        "output": {"tokens_per_second": output_tokens / duration_s},
        "total": {"tokens_per_second": (input_tokens + output_tokens) / duration_s},
        "duration_seconds": duration_s,
    }


def _theoretical_hit_rate(summary: dict[str, Any]) -> float | None:
    blocks = summary.get("theoretical_prefix_cache_hit") or {}
    if blocks.get("count") and blocks.get("sum") is not None:
        return float(blocks["sum"] / blocks["count"])
    return blocks["avg"] / 100 if "avg" in blocks else None


def figures(record: Record) -> dict[str, Any]:
    """A record's figures under the names of our columns."""
    metrics = record["request_metrics"]
    ours = record.get(OURS, {})
    completed = record["num_requests_successful"]
    row: dict[str, Any] = {
        "completed": completed,
        "failed": record.get("request_accounting", {}).get("records_error_dropped", 0),
        "theoretical_cache_hit_rate": metrics["cache"]["theoretical_cache_hit_rate"],
    }
    for name in ("ttft", "tpot", "e2el"):
        for statistic, seconds in metrics["latency"].get(name, {}).items():
            row[f"{_COLUMN_STATISTICS.get(statistic, statistic)}_{name}_ms"] = seconds * 1000
    for statistic, rate in metrics["latency"].get("e2e_norm_intvty", {}).items():
        row[f"{_COLUMN_STATISTICS.get(statistic, statistic)}_e2e_interactivity"] = rate
    row["p90_interactivity"] = metrics["latency"].get("intvty", {}).get("p90")
    cache = record.get("server_metrics", {}).get("cache", {})
    row["gpu_cache_hit_rate"] = cache.get("gpu_cache_hit_rate")
    row["host_cache_hit_rate"] = cache.get("cpu_cache_hit_rate")
    row["cache_hit_rate"] = cache.get("overall_cache_hit_rate")
    if row["cache_hit_rate"] is None:
        row["cache_hit_rate"] = cache.get("frontend_cache_hit_rate")
    if metrics["throughput"]:
        duration_s = metrics["throughput"]["duration_seconds"]
        input_rate = metrics["throughput"]["input"]["tokens_per_second"]
        row["duration"] = duration_s
        row["request_throughput"] = completed / duration_s
        row["output_throughput"] = metrics["throughput"]["output"]["tokens_per_second"]
        row["total_token_throughput"] = metrics["throughput"]["total"]["tokens_per_second"]
        row["total_input_tokens"] = round(input_rate * duration_s)
        row["total_output_tokens"] = round(row["output_throughput"] * duration_s)
        # The replies' own counts come first, since the workers' counters take a transfer from prefill for a hit.
        if ours.get("cached_input_tokens") is not None and row["total_input_tokens"]:
            row["cache_hit_rate"] = ours["cached_input_tokens"] / row["total_input_tokens"]
        if row["cache_hit_rate"] is not None:
            row["uncached_input_throughput"] = input_rate * (1 - row["cache_hit_rate"])
    row.update({name: value for name, value in ours.items() if name not in ("cached_input_tokens", "invalid_reasons")})
    return row


def why_invalid(record: Record) -> str:
    """What the client's rules have against a measurement. Local traces, which need them overridden, are excused."""
    ours = record.get(OURS, {})
    completed = record["num_requests_successful"]
    failed = ours.get("failed", record.get("request_accounting", {}).get("records_error_dropped", 0))
    if not completed or not record["request_metrics"]["throughput"]:
        return "no call was completed"
    if failed > 0.1 * (completed + failed):
        return f"{failed} of {completed + failed} calls failed, and the rules allow a tenth"
    excused = ["unsafe_override"] if ours.get("local_traces") else []
    reasons = [reason for reason in ours.get("invalid_reasons", ()) if reason not in excused]
    if reasons:
        return f"the client declares it invalid: {', '.join(reasons)}"
    return ""

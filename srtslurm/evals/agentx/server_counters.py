"""The cache figures of an agentic record, from the servers' counters as the client sampled them."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from srtslurm.rundir.files import read_json

EXPORT = "server_metrics_export.json"
_LARGEST_BYTES = 256 << 20  # sampled several times a second for an hour, it runs to gigabytes


class Counters:
    def __init__(self, metrics: dict[str, Any]) -> None:
        self._metrics = metrics

    def growth(self, name: str) -> float | None:
        """By how much a counter, or a histogram's sum, grew over all servers."""
        parts = self.growth_by(name, "")
        return sum(parts.values()) if parts else None

    def growth_by(self, name: str, label: str) -> dict[str, float]:
        parts: dict[str, float] = defaultdict(float)
        for series in self._series(name):
            stats = series.get("stats") or {}
            amount = stats.get("total", stats.get("sum"))
            labels = series.get("labels") or {}
            if amount is not None and (not label or label in labels):
                parts[labels.get(label, "")] += amount
        return dict(parts)

    def highest(self, *names: str) -> float | None:
        """The peak of the first of these gauges that any server has."""
        for name in names:
            peaks = [series["stats"]["max"] for series in self._series(name) if "max" in (series.get("stats") or {})]
            if peaks:
                return float(max(peaks))
        return None

    def share(self, part: str, whole: str) -> float | None:
        return _ratio(self.growth(part), self.growth(whole))

    def _series(self, name: str) -> list[dict[str, Any]]:
        return list(self._metrics.get(name, {}).get("series") or ())


def server_metrics(folder: Path) -> dict[str, Any]:
    path = folder / EXPORT
    present = path.exists() and path.stat().st_size <= _LARGEST_BYTES
    counters = Counters(read_json(path).get("metrics") or {} if present else {})
    gpu, host, overall = _hit_rates(counters)
    frontend = counters.share("dynamo_frontend_cached_tokens", "dynamo_frontend_input_sequence_tokens")
    usage = counters.highest(
        "vllm:kv_cache_usage_perc", "sglang:token_usage", "dynamo_component_gpu_cache_usage_percent"
    )
    return {
        "present": present,
        "cache": {
            "gpu_cache_hit_rate": gpu,
            "cpu_cache_hit_rate": host,
            "external_cache_hit_rate": host,
            "overall_cache_hit_rate": overall,
            "frontend_cache_hit_rate": frontend,
        },
        "kv_cache": {"gpu_usage_pct": usage},
    }


def _hit_rates(counters: Counters) -> tuple[float | None, float | None, float | None]:
    """The shares of prompt tokens found on the GPUs, found beyond them, and found at all."""
    by_source = counters.growth_by("vllm:prompt_tokens_by_source", "source")
    if total := sum(by_source.values()):
        gpu = by_source.get("local_cache_hit")
        host = by_source.get("external_kv_transfer")
        return _ratio(gpu, total), _ratio(host, total), ((gpu or 0) + (host or 0)) / total
    if by_tier := counters.growth_by("sglang:cached_tokens", "cache_source"):
        prompts = counters.growth("sglang:prompt_tokens")
        found = sum(by_tier.values())
        return _ratio(by_tier.get("device"), prompts), _ratio(by_tier.get("host"), prompts), _ratio(found, prompts)
    gpu = counters.share("vllm:prefix_cache_hits", "vllm:prefix_cache_queries")
    return gpu, counters.share("vllm:external_prefix_cache_hits", "vllm:external_prefix_cache_queries"), gpu


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None

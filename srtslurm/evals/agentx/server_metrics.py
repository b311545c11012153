"""The `server_metrics` of InferenceX's agentic record: what the servers counted, under that record's names.

Behind Dynamo, InferenceX reads only vLLM's counters. We read every engine's there too, so fewer fields are null.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from srtslurm.evals.agentx.counters import Counters, Series

Section = dict[str, Any]


def _atom(name: str) -> tuple[str, ...]:
    """ATOM's router turns the colon into an underscore."""
    return f"atom:{name}", f"atom_{name}", f"atom:{name}_total", f"atom_{name}_total"


# The record's name for each program whose metrics it knows, to how those begin. The first that is there counts.
_PROGRAMS = {"dynamo-vllm": ("dynamo_",), "atom": ("atom:", "atom_"), "sglang": ("sglang:",), "vllm": ("vllm:",)}
_FRONTEND_PROMPTS = "dynamo_frontend_input_sequence_tokens"
_PROMPTS = (_FRONTEND_PROMPTS, "vllm:prompt_tokens", "sglang:prompt_tokens", *_atom("prompt_tokens"))
_GENERATED = (
    *("dynamo_frontend_output_tokens", "vllm:generation_tokens", "sglang:generation_tokens"),
    *_atom("generation_tokens"),
)
_VLLM_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_USAGE = (
    *_VLLM_USAGE,
    "dynamo_component_gpu_cache_usage_percent",
    "sglang:token_usage",
    *_atom("kv_cache_usage_ratio"),
)
_HITS = ("vllm:prefix_cache_hits", *_atom("prefix_cache_cached_tokens"))
_QUERIES = ("vllm:prefix_cache_queries", *_atom("prefix_cache_full_tokens"))
_EXTERNAL_HITS = ("vllm:external_prefix_cache_hits", *_atom("lmcache_loaded_tokens"))
_EXTERNAL_QUERIES = ("vllm:external_prefix_cache_queries", *_atom("prefix_cache_full_tokens"))
_BY_SOURCE = "vllm:prompt_tokens_by_source"
_OF_EACH_RANK = {"vllm:prompt_tokens", "vllm:generation_tokens", _HITS[0], _QUERIES[0], _USAGE[0], _BY_SOURCE}
_ROLES = {"prefill": "prefill", "backend": "decode", "decode": "decode", "frontend": "router", "router": "router"}


@dataclass(frozen=True)
class ClientTotals:
    """What the client counted, which stands in where the servers counted nothing."""

    requests: int
    input_tokens: float
    output_tokens: float


@dataclass(frozen=True)
class _PromptSources:
    """Where the prompts' tokens came from, by an engine that tells."""

    total: float | None = None
    gpu: float | None = None
    host: float | None = None
    cached: float | None = None  # in any tier
    computed: float | None = None
    raw: dict[str, float] = field(default_factory=dict)


def server_metrics(counters: Counters, client: ClientTotals) -> Section:
    sources = _prompt_sources(counters)
    return {
        "present": bool(counters.names),
        "adapter": next((name for name, prefixes in _PROGRAMS.items() if counters.has(*prefixes)), "none"),
        "metric_count": len(counters.names),
        "cache": _workers_cache(counters, sources) | _frontends_cache(counters),
        "kv_cache": _kv_cache(counters),
        "kv_offload": _kv_offload(counters),
        "tokens": {
            "prompt_total": round(_known(counters.growth(*_PROMPTS), client.input_tokens) or 0),
            "generation_total": round(_known(counters.growth(*_GENERATED), client.output_tokens) or 0),
            "requests_completed": client.requests,
            "prompt_by_source": {
                "gpu_cache_hit": sources.gpu,
                "cpu_or_external_cache_hit": sources.host,
                "computed": sources.computed,
                "raw": sources.raw,
            },
        },
        "sources": _ranks(counters),
    }


def _prompt_sources(counters: Counters) -> _PromptSources:
    if raw := counters.growth_by("source", _BY_SOURCE):
        gpu = raw.get("local_cache_hit")
        host = raw.get("external_kv_transfer")
        return _PromptSources(sum(raw.values()), gpu, host, (gpu or 0) + (host or 0), raw.get("local_compute"), raw)
    raw = counters.growth_by("cache_source", "sglang:cached_tokens")
    return _PromptSources(
        total=counters.growth("sglang:prompt_tokens"),
        gpu=raw.get("device"),
        host=raw.get("host"),
        cached=sum(raw.values()) if raw else None,
        computed=counters.growth_by("mode", "sglang:realtime_tokens").get("prefill_compute"),
        raw=raw,
    )


def _workers_cache(counters: Counters, sources: _PromptSources) -> Section:
    hits = counters.growth(*_HITS)
    queries = counters.growth(*_QUERIES)
    external_hits = counters.growth(*_EXTERNAL_HITS)
    external_queries = counters.growth(*_EXTERNAL_QUERIES)
    host_rate = _known(_ratio(sources.host, sources.total), _ratio(external_hits, external_queries))
    gauged = _as_share(counters.mean("sglang:cache_hit_rate"))
    return {
        "gpu_cache_hit_rate": _known(_ratio(sources.gpu, sources.total), _ratio(hits, queries)),
        "cpu_cache_hit_rate": host_rate,
        "external_cache_hit_rate": host_rate,
        "overall_cache_hit_rate": _known(_ratio(sources.cached, sources.total), _ratio(hits, queries), gauged),
        "prefix_cache_hits": hits,
        "prefix_cache_queries": queries,
        "external_prefix_cache_hits": external_hits,
        "external_prefix_cache_queries": external_queries,
        "cached_tokens_by_source": counters.growth_by("cache_source", "sglang:cached_tokens"),
    }


def _frontends_cache(counters: Counters) -> Section:
    cached = counters.growth("dynamo_frontend_cached_tokens")
    prompts = counters.growth(_FRONTEND_PROMPTS)
    return {
        "frontend_cache_hit_rate": _ratio(cached, prompts),
        "router_kv_hit_rate": _as_share(counters.mean("dynamo_component_router_kv_hit_rate")),
        "router_shared_cache_hit_rate": _as_share(counters.mean("dynamo_component_router_shared_cache_hit_rate")),
        "frontend_cached_tokens": cached,
        "frontend_input_tokens": prompts,
    }


def _kv_cache(counters: Counters) -> Section:
    """The two `_pct` fields are shares of 1."""
    host_used = counters.peak("sglang:hicache_host_used_tokens")
    host_total = counters.peak("sglang:hicache_host_total_tokens")
    gpu_total = counters.sum_of_peaks("sglang:max_total_num_tokens")
    return {
        "gpu_usage_pct": _as_share(counters.peak(*_USAGE)),
        "gpu_total_tokens": round(gpu_total) if gpu_total else None,
        "cpu_usage_pct": _known(
            _as_share(counters.peak("vllm:cpu_kv_cache_usage_perc")), _ratio(host_used, host_total)
        ),
        "cpu_used_tokens": host_used,
        "cpu_total_tokens": host_total,
    }


def _kv_offload(counters: Counters) -> Section:
    section = {}
    for direction in ("gpu_to_cpu", "cpu_to_gpu"):
        moved = counters.growth(f"vllm:kv_offload_bytes_{direction}")
        seconds = counters.growth(f"vllm:kv_offload_time_{direction}")
        section[f"bytes_{direction}"] = moved
        section[f"time_{direction}"] = seconds
        section[f"bandwidth_{direction}_bytes_per_second"] = _ratio(moved, seconds)
    return section


def _ranks(counters: Counters) -> list[Section]:
    """The share of each of vLLM's data-parallel ranks, which shows whether the router spread the sessions."""
    by_rank = defaultdict(list)
    for series in counters.series:
        if series.name.startswith("vllm:"):
            by_rank[_rank_id(series)].append(series)
    ranks = []
    for rank_id, members in sorted(by_rank.items()):
        own = Counters(frozenset(each.name for each in members), members)
        if own.names & _OF_EACH_RANK:
            ranks.append(
                {
                    "id": rank_id,
                    "role": rank_id.partition("|")[0],
                    "prompt_tokens": own.growth(*_PROMPTS),
                    "generation_tokens": own.growth(*_GENERATED),
                    "prefix_cache_hit_rate": _ratio(own.growth(*_HITS), own.growth(*_QUERIES)),
                    "gpu_kv_cache_usage_pct": _as_share(own.peak(*_VLLM_USAGE)),
                }
            )
    return ranks


def _rank_id(series: Series) -> str:
    labels = series.labels
    role = _ROLES.get(labels.get("dynamo_component") or labels.get("component", ""), "combined")
    places = [f"{name}={labels[name]}" for name in ("worker_id", "dp_rank", "engine") if name in labels]
    return "|".join(filter(None, [role, series.url, *places]))


def _known(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _as_share(gauge: float | None) -> float | None:
    """Some releases give percentages where others give shares."""
    return gauge / 100 if gauge is not None and gauge > 1.5 else gauge

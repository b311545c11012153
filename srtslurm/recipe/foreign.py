"""srt-slurm's keys that we do not act on: features refused by name, and keys that only fed its own reporting."""

from collections.abc import Iterator
from typing import Any

from srtslurm.errors import Problem
from srtslurm.sweep.edits import apply, get

_TYPES = {
    "atom": "ATOM",
    "atomesh": "ATOM",
    "tilert": "TileRT",
    "tilert-router": "TileRT",
    "tokenspeed": "TokenSpeed",
    "llm-d": "llm-d",
    "llm-d-sidecar": "llm-d",
    "smg": "Shepherd Model Gateway",
    "none": "a job of node pools alone",
    "gms": "failover",
    "ray": "a Ray cluster",
    "lmcache-server": "an LMCache server",
    "otel-collector": "an OpenTelemetry collector",
    "agentperf": "AgentPerf",
}
_KEYS = {
    "failover": "failover",
    "sidecar": "the Dynamo sidecar",
    "epp_config": "llm-d",
    "worker_selection": "an inline worker_selection policy",
    "mooncake_store_config": "Mooncake under TensorRT-LLM",
}
_SERVICE_KEYS = {"nodes": "node pools", "source": "building a service", "build_command": "building a service"}

_REPORTING = [
    tuple(key.split("."))
    for key in (
        *("reporting", "observability", "output", "enable_config_dump", "post_eval"),
        *(f"benchmark.{name}" for name in ("export_node_metrics", "aiperf_server_metrics", "stream_output", "sweep")),
        *("benchmark.dataset_cache_dir", "profiling.benchmark_duration_secs"),
        *(f"telemetry.{name}" for name in ("provider", "storage_subdir", "clock_sync_check", "cpu_power")),
        *(f"telemetry.{name}" for name in ("cpu_power_exporter", "request_timeout_seconds")),
        *("telemetry.collector_join_timeout_seconds", "telemetry.dcgm_exporter.kind"),
    )
]


def unsupported(data: dict[str, Any]) -> Iterator[Problem]:
    roles, services = data.get("roles"), data.get("services")
    places = {name: data.get(name) for name in ("engine", "frontend", "dynamo", "benchmark")}
    for name, role in roles.items() if isinstance(roles, dict) else ():
        places |= {f"roles.{name}": role, f"roles.{name}.engine": get(role, ("engine",))}
    places |= {f"services.{index}": item for index, item in enumerate(services if isinstance(services, list) else ())}
    for key, section in places.items():
        section = section if isinstance(section, dict) else {"type": section}
        found = {"type": _TYPES.get(str(section.get("type")))}
        found |= {name: feature for name, feature in _KEYS.items() if section.get(name) not in (None, False)}
        if key.startswith("services"):
            found |= {name: feature for name, feature in _SERVICE_KEYS.items() if section.get(name)}
            found["placement"] = get(section, ("placement", "pool")) and "node pools"
        for name, feature in found.items():
            if feature:
                yield Problem(f"{key}.{name}", f"{feature}: not supported by srtslurm", "run this recipe with srtctl")


def drop_reporting(data: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    keys = [key for key in _REPORTING if key[0] in data and get(data, key[:-1]) and get(data, key, key) is not key]
    services = data.get("services")
    for index in range(len(services)) if isinstance(services, list) else ():
        keys += [("services", index, "metrics")] if get(data, ("services", index, "metrics")) else []  # type: ignore[list-item]
    if names := [".".join(map(str, key)) for key in keys]:
        cause = f"{', '.join(names)}: not used, being for srt-slurm's own dashboards and reporting"
        problems.append(Problem(names[0], cause, "`srtslurm report` shows a run", "note"))
    for key in keys:
        data = apply(data, key, None)
    for key in (("dynamo", "sidecar"), *(("roles", role, "sidecar") for role in ("prefill", "decode", "agg"))):
        data = apply(data, key, None) if get(data, key) is False else data
    return data

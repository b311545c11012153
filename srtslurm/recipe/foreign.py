"""srt-slurm's keys that we do not act on: features refused by name, and keys that only fed its own reporting."""

from collections.abc import Iterator, Mapping
from typing import Any

from srtslurm.benchmarks import BENCHMARKS
from srtslurm.engines import ENGINES
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Model
from srtslurm.frontends import FRONTENDS
from srtslurm.recipe.document import Key, dotted
from srtslurm.recipe.edits import ABSENT, apply, as_list, as_mapping, get

_REGISTRIES: dict[str | int, Mapping[str, type[Model]]] = {
    "engine": ENGINES,
    "frontend": FRONTENDS,
    "benchmark": BENCHMARKS,
}
_TYPES = {
    "tilert": "TileRT",
    "tilert-router": "TileRT",
    "tokenspeed": "TokenSpeed",
    "llm-d": "llm-d",
    "llm-d-sidecar": "llm-d",
    "smg": "Shepherd Model Gateway",
    "none": "a job of node pools alone",
    "gms": "failover",
    "ray": "a Ray cluster",
    "otel-collector": "an OpenTelemetry collector",
    "agentperf": "AgentPerf",
}
_KEYS = {
    "failover": "failover",
    "sidecar": "the Dynamo sidecar",
    "epp_config": "llm-d",
    "worker_selection": "an inline worker_selection policy",
    "extends": "recipe inheritance",
}
_SERVICE_KEYS = _KEYS | {"nodes": "node pools", "source": "building a service", "build_command": "building a service"}
_SERVICE_REPORTING = ("metrics", "build_timeout_seconds")

_REPORTING: list[Key] = [
    tuple(key.split("."))
    for key in (
        *("reporting", "observability", "output", "enable_config_dump", "post_eval"),
        *(f"benchmark.{name}" for name in ("export_node_metrics", "aiperf_server_metrics", "stream_output", "sweep")),
        *("benchmark.dataset_cache_dir", "profiling.benchmark_duration_secs"),
        *("profiling.detailed_trace_annotation", "profiling.nsys_library_paths"),
        *(f"dynamo.sidecar_{name}" for name in ("port", "binary", "startup_timeout", "context_length", "args")),
        *(f"telemetry.{name}" for name in ("provider", "storage_subdir", "clock_sync_check", "cpu_power")),
        *(f"telemetry.{name}" for name in ("cpu_power_exporter", "request_timeout_seconds")),
        "telemetry.collector_join_timeout_seconds",
        *(f"telemetry.dcgm_exporter.{name}" for name in ("kind", "binary", "gpu_labels", "gpu_metrics")),
    )
]


def strip(data: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    """The recipe without these keys. Raises RecipeError if it asks for a feature that we lack."""
    unused = [key for key in _REPORTING if key[0] in data and get(data, key, ABSENT) is not ABSENT]
    refused: dict[Key, str] = {}
    switched_off = []
    for key, section in _sections(data):
        is_service = key[:1] == ("services",)
        features = _SERVICE_KEYS if is_service else _KEYS
        for name in features.keys() & section.keys():
            if _is_ours(key, section, name):
                continue
            if section[name] in (None, False, []):
                switched_off.append((*key, name))
            else:
                refused[(*key, name)] = features[name]
        kind = str(section.get("type"))
        if kind in _TYPES and kind not in _registry(key):
            refused[(*key, "type")] = _TYPES[kind]
        if is_service:
            unused += [(*key, name) for name in _SERVICE_REPORTING if name in section]
            if get(section, ("placement", "pool")):
                refused[(*key, "placement")] = "node pools"
    if refused:
        fix = "run this recipe with srtctl"
        raise RecipeError(
            *(Problem(dotted(key), f"{what}: not supported by srtslurm", fix) for key, what in refused.items())
        )
    unused = [key for key in unused if not _is_ours(key[:-1], as_mapping(get(data, key[:-1])), str(key[-1]))]
    if names := list(map(dotted, unused)):
        cause = f"{', '.join(names)}: not used, being for srt-slurm's own tools and reporting"
        problems.append(Problem(names[0], cause, "`srtslurm report` shows a run", "note"))
    for key in unused + switched_off:
        data = apply(data, key, None)
    return data


def _registry(section: Key) -> Mapping[str, type[Model]]:
    """The types that we have for a section. These, and their keys, are never foreign."""
    return _REGISTRIES.get(section[-1], {}) if section else {}


def _is_ours(key: Key, section: dict[str, Any], name: str) -> bool:
    model = _registry(key).get(str(section.get("type")))
    return model is not None and name in model.model_fields


def _sections(data: dict[str, Any]) -> Iterator[tuple[Key, dict[str, Any]]]:
    keys: list[Key] = [(), ("engine",), ("frontend",), ("dynamo",), ("benchmark",)]
    for name in as_mapping(data.get("roles")):
        keys += [("roles", name), ("roles", name, "engine")]
    keys += [("services", index) for index in range(len(as_list(data.get("services"))))]
    for key in keys:
        section = get(data, key)
        if isinstance(section, dict):
            yield key, section
        elif section:
            yield key, {"type": section}

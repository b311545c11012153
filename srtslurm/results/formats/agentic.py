"""Agentic results: InferenceX's record, which our `agentx` step writes too, and the AgentX client's own files."""

from pathlib import Path

from srtslurm.evals.agentx import record as agentx
from srtslurm.results.files import JsonObject, Row, parse_objects
from srtslurm.results.formats import inferencex
from srtslurm.rundir.facts import NO_OFFLOAD
from srtslurm.rundir.files import read_file
from srtslurm.rundir.status import Status

_SCENARIOS = ("agentx", "inferencex-agentx-mvp")


def is_record(fields: JsonObject) -> bool:
    return fields.get("scenario_type") == agentx.SCENARIO and "request_metrics" in fields


def is_agentx_export(export: JsonObject, path: str) -> bool:
    """Whether an aiperf export comes from AgentX, and has beside it the calls that the published figures need."""
    scenario = (export.get("metadata") or {}).get("scenario")
    return scenario in _SCENARIOS and Path(path).with_name(agentx.CALLS).exists()


def read(record: JsonObject) -> Row:
    row = agentx.figures(record)
    row["max_concurrency"] = record.get("conc")
    row["model_id"] = record.get("model")
    row["agentic"] = True
    row["labels"] = inferencex.read_labels(record) if "hw" in record else {}
    row["labels"]["benchmark"] = "agentx"
    if "simulated" in record:
        row["simulated"] = record["simulated"]
    row["status"] = Status.OK.value
    if reason := agentx.why_invalid(record):
        row["status"] = Status.INVALID.value
        row["reason"] = reason
    return row


def read_export(path: str, settings: Row) -> Row:
    """The row of a recipe's own AgentX command. `settings` is the export as aiperf's reader has it."""
    record = agentx.aggregate(Path(path).parent)
    return read({**record, "conc": settings.get("max_concurrency"), "model": settings.get("model_id")})


def request_window(export: JsonObject, path: str) -> Row:
    """When any aiperf run's requests were under way. Its start_time is of no use, being in an unnamed time zone."""
    first = export.get("min_request_timestamp")
    last = export.get("max_response_timestamp")
    if first and last:
        return {"start_time": first["avg"] / 1e9, "end_time": last["avg"] / 1e9}
    try:
        window = agentx.request_window(Path(path).parent)
    except (OSError, ValueError):
        return {}
    return {"start_time": window[0], "end_time": window[1]} if window else {}


def inferencex_record(row: Row, deployment: JsonObject) -> JsonObject:
    """InferenceX's record of an agentic row. `deployment` holds the labels that its fixed-length records have too."""
    path = Path(row["result_file"])
    if path.name == agentx.SUMMARY:
        measured = agentx.aggregate(path.parent)
    else:
        measured = parse_objects(read_file(str(path)))[row.get("result_position") or 0]
    record = {**measured, **{name: value for name, value in deployment.items() if name not in ("isl", "osl")}}
    if record["is_multinode"]:
        record["tp"] = (record["prefill_tp"] or 0) + (record["decode_tp"] or 0)
        record["ep"] = max(record["prefill_ep"], record["decode_ep"])
        record["dp_attention"] = max(record["prefill_dp_attention"], record["decode_dp_attention"])
    throughput = record["request_metrics"]["throughput"]
    throughput["per_gpu"] = {
        f"{part}_tput_tps": throughput[part]["tokens_per_second"] / row["total_gpus"]
        for part in ("total", "output", "input")
    }
    counted = record.get("server_metrics", {}).get("kv_cache", {}).get("gpu_total_tokens")
    record.setdefault("kv_cache_pool_tokens", counted or row.get("kv_capacity_tokens"))
    return _offload_labels(row.get("kv_offload")) | record


def _offload_labels(backend: str | None) -> JsonObject:
    """Where nothing tells whether KV was offloaded, or how much memory it was given, the record does not say."""
    if backend is None:
        return {}
    if backend == NO_OFFLOAD:
        return {"kv_offloading": "none", "kv_offload_backend": None, "allocated_cpu_dram_gb": 0}
    return {"kv_offloading": "dram", "kv_offload_backend": {"name": backend}}

"""aiperf's export, as JSON or CSV."""

import csv
import io
import re

from srtslurm.results.files import JsonObject, Row

EXPORT = "profile_export_aiperf"

# aiperf's inter-token latency is each request's mean, which is sa-bench's TPOT. Its gaps between chunks are ITL.
_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2el": "request_latency",
}
_STATISTICS = {"mean": "avg", "median": "p50", "std": "std", "p90": "p90", "p95": "p95", "p99": "p99"}
_TOTALS = {
    "completed": "request_count",
    "failed": "error_request_count",
    "duration": "benchmark_duration",
    "request_throughput": "request_throughput",
    "request_goodput": "goodput",
    "output_throughput": "output_token_throughput",
    "total_token_throughput": "total_token_throughput",
    "total_input_tokens": "total_isl",
    "total_output_tokens": "total_osl",
}


def read(export: JsonObject) -> Row:
    row = {ours: export[theirs]["avg"] for ours, theirs in _TOTALS.items() if export.get(theirs)}
    for latency, name in _LATENCIES.items():
        statistics = export.get(name) or {}
        for ours, theirs in _STATISTICS.items():
            row[f"{ours}_{latency}_ms"] = statistics.get(theirs)
    row |= _settings(export.get("input_config") or {})
    row.setdefault("failed", sum(error.get("count", 1) for error in export.get("error_summary") or ()))
    if export.get("was_cancelled"):
        row.update(status="cancelled", error="aiperf was stopped early")
    row["labels"] = {"benchmark": "aiperf"}
    return row


def _settings(config: JsonObject) -> Row:
    """aiperf 0.8 keeps the load's settings under loadgen and endpoint, and 0.13 under phases and models."""
    phases = config.get("phases") or [config.get("loadgen", {})]
    models = [model["name"] for model in config.get("models", {}).get("items", ())]
    models += config.get("endpoint", {}).get("model_names", ())
    return {
        "max_concurrency": phases[-1].get("concurrency"),
        "model_id": models[0] if models else None,
        "goodput_limits": config.get("slos") or config.get("input", {}).get("goodput"),
    }


def read_csv(text: str) -> Row:
    """The CSV is two tables of the JSON export's figures, under their titles, and without the load's settings."""
    export: JsonObject = {}
    header: list[str] = []
    for title, *cells in filter(None, csv.reader(io.StringIO(text))):
        if title == "Metric":
            header = ["avg" if cell == "Value" else cell for cell in cells]
        elif len(cells) == len(header):
            pairs = zip(header, cells, strict=True)
            export[_json_name(title)] = {stat: float(cell) for stat, cell in pairs if re.fullmatch(r"[\d.]+", cell)}
    if "request_count" not in export:
        raise ValueError("cut short: it has no request count")
    return read(export)


def _json_name(title: str) -> str:
    name = title.partition(" (")[0].lower().replace(" ", "_")
    return name.replace("_input_sequence_length", "_isl").replace("_output_sequence_length", "_osl")

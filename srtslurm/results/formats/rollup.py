"""srtctl's summary of a job, as JSON or CSV."""

import csv
import io
import re

from srtslurm.results.files import JsonObject, Row, gpu_labels

ROLLUP = "benchmark-rollup"

_COLUMNS = {
    "Concurrency": "max_concurrency",
    "Total Token Throughput": "total_token_throughput",
    "Output Token Throughput": "output_throughput",
    "Median TTFT": "median_ttft_ms",
    "Median TPOT": "median_tpot_ms",
    "Median ITL": "median_itl_ms",
}
_KEYS = {"concurrency": "max_concurrency", "throughput_toks": "output_throughput", "completed_requests": "completed"}


def read(rollup: JsonObject) -> list[Row]:
    config = rollup["config"]
    load = {"model_id": config["model"], "isl": config["isl"], "osl": config["osl"]}
    return [_run_row(run) | load for run in rollup["runs"]]


def _run_row(run: JsonObject) -> Row:
    row = {_KEYS.get(key) or re.sub(r"^(\w+)_(mean|p99)_ms$", r"\2_\1_ms", key): value for key, value in run.items()}
    if row.get("total_output_tokens") and row.get("total_input_tokens"):
        tokens_per_output_token = 1 + row["total_input_tokens"] / row["total_output_tokens"]
        row["total_token_throughput"] = row["output_throughput"] * tokens_per_output_token
    return row


def read_csv(text: str) -> list[Row]:
    table = csv.DictReader(io.StringIO(text))
    if not set(_COLUMNS) <= set(table.fieldnames or ()):
        raise ValueError("not a benchmark result")
    return [_line_row(line) for line in table]


def _line_row(line: dict[str, str]) -> Row:
    if None in line.values():
        raise ValueError("cut short: a line has too few cells")
    row: Row = {key: float(line[column]) if line[column] else None for column, key in _COLUMNS.items()}
    row["labels"] = {"name": line["Config"]}
    if total := _gpus(line, "Total"):
        decode = _gpus(line, "Decode")
        row["labels"] |= gpu_labels(total, total - decode, decode)
    return row


def _gpus(line: dict[str, str], part: str) -> int:
    return int(line.get(f"{part} Working GPU Count") or line[f"{part} GPU Count"] or 0)

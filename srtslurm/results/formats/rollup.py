"""srtctl's summary of a job, as JSON or CSV."""

import re

from srtslurm.results.files import JsonObject, Row, gpu_labels
from srtslurm.results.formats.sheet import Sheet, SheetLine, title_key

ROLLUP = "benchmark-rollup"

_COLUMNS = {
    "Concurrency": "max_concurrency",
    "Total Token Throughput": "total_token_throughput",
    "Output Token Throughput": "output_throughput",
    "Median TTFT": "median_ttft_ms",
    "Median TPOT": "median_tpot_ms",
    "Median ITL": "median_itl_ms",
}
TITLES = ("Config", *_COLUMNS)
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


def read_sheet(sheet: Sheet) -> list[Row]:
    titles = list(map(title_key, sheet.titles))
    rows = []
    for line in sheet.body():
        if line.is_total:
            continue
        line.require_width(len(titles))
        rows.append(_line_row(sheet, line, dict(zip(titles, line.cells, strict=False))))
    return rows


def _line_row(sheet: Sheet, line: SheetLine, cells: dict[str, str]) -> Row:
    def number(title: str) -> float | None:
        return sheet.number(line, cells.get(title_key(title), ""))

    def gpus(part: str) -> int:
        return int(number(f"{part} Working GPU Count") or number(f"{part} GPU Count") or 0)

    row: Row = {key: number(title) for title, key in _COLUMNS.items()}
    if row["max_concurrency"] is None:
        raise ValueError(f"line {line.number} has no concurrency; if it is a total or a note, remove it")
    row["labels"] = {"name": cells["config"]}
    if total := gpus("Total"):
        row["labels"] |= gpu_labels(total, total - gpus("Decode"), gpus("Decode"))
    return row

"""Benchmark tools' result files, each turned into rows with sa-bench's keys."""

from srtslurm.results import traffic
from srtslurm.results.files import JUDGED_HERE, NOT_A_RESULT, JsonObject, Row, parse_objects, to_text
from srtslurm.results.formats import agentic, aiperf, exported, inferencex, rollup, sa_bench
from srtslurm.results.formats.names import concurrency_in
from srtslurm.results.formats.sheet import Sheet


def read_results(path: str, data: bytes) -> list[Row]:
    """The measurements in one file. A row's "labels" holds what the file tells of its deployment."""
    if data.startswith(b"PAR1"):
        rows = exported.read_parquet(data, path)
    elif path.lower().endswith((".csv", ".tsv")):
        rows = _sheet_rows(to_text(data), path)
    else:
        rows = _json_rows(parse_objects(data), path)
    if not rows:
        raise ValueError("holds no measurement")
    for row in rows:
        if "export_file" not in row:
            _complete(row, path)
    return rows


def _json_rows(objects: list[JsonObject], path: str) -> list[Row]:
    rows = []
    for position, fields in enumerate(objects):
        for row in _object_rows(fields, path):
            if position and "export_file" not in row:
                row["result_position"] = position
            rows.append(row)
    return rows


def _sheet_rows(text: str, path: str) -> list[Row]:
    if sheet := Sheet.find(text, exported.TITLES):
        return exported.read_sheet(sheet, path)
    if sheet := Sheet.find(text, aiperf.TITLES):
        return [aiperf.read_sheet(sheet)]
    if sheet := Sheet.find(text, rollup.TITLES):
        return rollup.read_sheet(sheet)
    raise ValueError(f"{NOT_A_RESULT}: no line has the column titles of aiperf's export, srtctl's rollup or ours")


def _object_rows(fields: JsonObject, path: str) -> list[Row]:
    if "zip_index" in fields and all(title in fields for title in exported.TITLES):
        return [exported.read(fields, path)]
    if agentic.is_record(fields):
        return [agentic.read(fields)]
    if "output_throughput" in fields:
        return [sa_bench.read(fields)]
    if "input_config" in fields or "aiperf_version" in fields:
        row = aiperf.read(fields)
        if agentic.is_agentx_export(fields, path):
            return [agentic.read_export(path, row)]
        return [row | agentic.request_window(fields, path)]
    if "tput_per_gpu" in fields and "conc" in fields:
        return [inferencex.read(fields)]
    if fields.get("benchmark_type") == "sa-bench":
        return rollup.read(fields)
    raise ValueError(NOT_A_RESULT)


def _complete(row: Row, path: str) -> None:
    """Give a row what every row has, whichever tool wrote it."""
    row["result_file"] = path
    row["concurrency"] = int(row.pop("max_concurrency", None) or 0) or concurrency_in(path)
    if "duration" in row:
        row["duration_s"] = row.pop("duration")
    if row.get("total_token_throughput") is None and row.get("duration_s") and "output_throughput" in row:
        input_rate = float(row.get("total_input_tokens", "nan")) / row["duration_s"]
        row["total_token_throughput"] = row["output_throughput"] + input_rate
    if "status" not in row:
        _judge(row)
    elif reason := row.pop("reason", None):
        row["error"] = reason


def _judge(row: Row) -> None:
    """Give a status to another tool's result, which is written whatever happened to the requests."""
    row[JUDGED_HERE] = True
    if row.get("failed") is None and row.get("num_prompts") is not None:
        row["failed"] = row["num_prompts"] - row["completed"]
    several_tokens = (row.get("total_output_tokens") or 0) > 1.5 * (row.get("completed") or 0)
    if row.get("failed"):
        row.update(status="failed", error=f"{row['failed']:g} requests failed")
    elif not (row.get("output_throughput") or 0) > 0:
        row.update(status="failed", error="no tokens were generated")
    elif several_tokens and row.get("median_tpot_ms") == 0:
        row.update(status="failed", error="answers arrived all at once, so the time for each token is not known")
    elif negative := [name for name in ("median_ttft_ms", "median_tpot_ms") if (row.get(name) or 0) < 0]:
        row.update(status="failed", error=f"its {negative[0]} is negative")
    else:
        row["status"] = "ok"


def add_traffic(row: Row, from_recipe: Row) -> None:
    """Say what was sent, for a row whose recipe tells only a part of that, or which has none."""
    row["traffic"] = traffic.encode(from_recipe | traffic.of_result(row) | traffic.decode(row.get("traffic")))

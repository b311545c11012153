"""Benchmark tools' result files, each turned into rows with sa-bench's keys."""

from srtslurm.results.files import JsonObject, Row, parse, read_bytes, read_object
from srtslurm.results.formats import aiperf, inferencex, rollup, sa_bench
from srtslurm.results.formats.names import concurrency_in


def read_results(path: str) -> list[Row]:
    """The measurements in one file. A row's "labels" holds what the file tells of its deployment."""
    if path.endswith(".csv"):
        rows = _csv_rows(read_bytes(path).decode("utf-8-sig"))
    elif path.endswith(".jsonl"):
        rows = [sa_bench.read(parse(line)) for line in read_bytes(path).splitlines() if line.strip()]
    else:
        rows = _json_rows(read_object(path))
    if not rows:
        raise ValueError("holds no measurement")
    for row in rows:
        _complete(row, path)
    return rows


def _csv_rows(text: str) -> list[Row]:
    if text.startswith("Metric,avg"):
        return [aiperf.read_csv(text)]
    return rollup.read_csv(text)


def _json_rows(fields: JsonObject) -> list[Row]:
    if "output_throughput" in fields:
        return [sa_bench.read(fields)]
    if "input_config" in fields or "aiperf_version" in fields:
        return [aiperf.read(fields)]
    if "tput_per_gpu" in fields and "conc" in fields:
        return [inferencex.read(fields)]
    if fields.get("benchmark_type") == "sa-bench":
        return rollup.read(fields)
    raise ValueError("not a benchmark result")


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
    if row.get("failed") is None and row.get("num_prompts") is not None:
        row["failed"] = row["num_prompts"] - row["completed"]
    if row.get("failed"):
        row.update(status="failed", error=f"{row['failed']:g} requests failed")
    elif not (row.get("output_throughput") or 0) > 0:
        row.update(status="failed", error="no tokens were generated")
    else:
        row["status"] = "ok"

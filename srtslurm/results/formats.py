"""Other tools' result files, each turned into rows with sa-bench's keys."""

import csv
import io
import re
from collections.abc import Callable

from srtslurm.results.files import Row, parse, read_bytes, read_object

AIPERF = "profile_export_aiperf"
ROLLUP = "benchmark-rollup"

_SGLANG_KEYS = {
    "total_throughput": "total_token_throughput",
    "concurrency": "achieved_concurrency",
    "random_input_len": "isl",
    "random_output_len": "osl",
}
# aiperf's inter-token latency is each request's mean, which is sa-bench's TPOT. Its gaps between chunks are ITL.
_AIPERF_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2el": "request_latency",
}
_AIPERF_STATS = {"mean": "avg", "median": "p50", "std": "std", "p90": "p90", "p95": "p95", "p99": "p99"}
_AIPERF_TOTALS = {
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
_ROLLUP_COLUMNS = {
    "Concurrency": "max_concurrency",
    "Total Token Throughput": "total_token_throughput",
    "Output Token Throughput": "output_throughput",
    "Median TTFT": "median_ttft_ms",
    "Median TPOT": "median_tpot_ms",
    "Median ITL": "median_itl_ms",
}


def read_results(path: str) -> list[Row]:
    """The measurements in one file. A row's "labels" holds what the file tells of its deployment."""
    if path.endswith(".csv"):
        rows = _csv(path)
    elif path.endswith(".jsonl"):
        rows = [_client(parse(line)) for line in read_bytes(path).splitlines() if line.strip()]
    else:
        rows = _json(read_object(path))
    if not rows:
        raise ValueError("holds no measurement")
    for row in rows:
        row["result_file"] = path
        row["concurrency"] = int(row.pop("max_concurrency", None) or 0) or concurrency_in(path)
        if row.get("total_token_throughput") is None and row.get("duration") and "output_throughput" in row:
            input_rate = float(row.get("total_input_tokens", "nan")) / row["duration"]
            row["total_token_throughput"] = row["output_throughput"] + input_rate
        if "status" not in row:
            _judge(row)
        elif reason := row.pop("reason", None):
            row["error"] = reason
    return rows


def _judge(row: Row) -> None:
    """Other tools write a result whatever happened to the requests."""
    if row.get("failed") is None and row.get("num_prompts") is not None:
        row["failed"] = row["num_prompts"] - row["completed"]
    if row.get("failed"):
        row.update(status="failed", error=f"{row['failed']:g} requests failed")
    elif not (row.get("output_throughput") or 0) > 0:
        row.update(status="failed", error="no tokens were generated")
    else:
        row["status"] = "ok"


def _json(record: Row) -> list[Row]:
    if "output_throughput" in record:
        return [_client(record)]
    if "input_config" in record or "aiperf_version" in record:
        return [_aiperf(record)]
    if "tput_per_gpu" in record and "conc" in record:
        return [_aggregate(record)]
    if record.get("benchmark_type") == "sa-bench":
        return [_rollup_run(run, record["config"]) for run in record["runs"]]
    raise ValueError("not a benchmark result")


def _client(record: Row) -> Row:
    """sa-bench, and its relatives in vLLM, SGLang and InferenceX."""
    if "output_throughput" not in record or "completed" not in record:
        raise ValueError("not a benchmark result")
    if "status" not in record and isinstance(record.get("errors"), list):
        record.setdefault("failed", sum(map(bool, record["errors"])))
    for detail in ("input_lens", "output_lens", "ttfts", "itls", "generated_texts", "server_info", "backend"):
        record.pop(detail, None)
    if "total_output_tokens_retokenized" in record:
        if record.get("dataset_name") not in (None, "random", "random-ids"):  # the random lengths are then unused
            record.update(random_input_len=None, random_output_len=None)
        record = {_SGLANG_KEYS.get(key, key.replace("e2e_latency", "e2el")): value for key, value in record.items()}
    if "request_goodput:" in record:  # as vLLM's older clients spell it
        record["request_goodput"] = record.pop("request_goodput:")
    return record


def _aiperf(export: Row) -> Row:
    row = {key: export[name]["avg"] for key, name in _AIPERF_TOTALS.items() if export.get(name)}
    for latency, name in _AIPERF_LATENCIES.items():
        stats = export.get(name) or {}
        row |= {f"{ours}_{latency}_ms": stats.get(theirs) for ours, theirs in _AIPERF_STATS.items()}
    config = export.get("input_config") or {}
    # aiperf 0.8 keeps these under loadgen and endpoint, and 0.13 under phases and models.
    row["max_concurrency"] = (config.get("phases") or [config.get("loadgen", {})])[-1].get("concurrency")
    models = [model["name"] for model in config.get("models", {}).get("items", ())]
    row["model_id"] = next(iter(models or config.get("endpoint", {}).get("model_names", ())), None)
    row["goodput_limits"] = config.get("slos") or config.get("input", {}).get("goodput")
    row.setdefault("failed", sum(error.get("count", 1) for error in export.get("error_summary") or ()))
    if export.get("was_cancelled"):
        row.update(status="cancelled", error="aiperf was stopped early")
    return row | {"labels": {"benchmark": "aiperf"}}


def _aiperf_csv(text: str) -> Row:
    """Two tables of the JSON export's figures, under their titles, and without the load's settings."""
    export: Row = {}
    header: list[str] = []
    for title, *cells in filter(None, csv.reader(io.StringIO(text))):
        if title == "Metric":
            header = ["avg" if cell == "Value" else cell for cell in cells]
        elif len(cells) == len(header):
            name = title.partition(" (")[0].lower().replace(" ", "_")
            name = name.replace("_input_sequence_length", "_isl").replace("_output_sequence_length", "_osl")
            pairs = zip(header, cells, strict=True)
            export[name] = {stat: float(cell) for stat, cell in pairs if re.fullmatch(r"[\d.]+", cell)}
    if "request_count" not in export:
        raise ValueError("cut short: it has no request count")
    return _aiperf(export)


def concurrency_in(path: str) -> int | None:
    """From the name of a file or of its folder."""
    found = re.search(r"conc(?:urrency)?_?(\d+)[^/]*(/[^/]*)?$", path)
    return int(found[1]) if found else None


def _csv(path: str) -> list[Row]:
    text = read_bytes(path).decode("utf-8-sig")
    if text.startswith("Metric,avg"):
        return [_aiperf_csv(text)]
    table = csv.DictReader(io.StringIO(text))
    if not set(_ROLLUP_COLUMNS) <= set(table.fieldnames or ()):
        raise ValueError("not a benchmark result")
    return [_rollup_line(line) for line in table]


def _rollup_line(line: Row) -> Row:
    if None in line.values():
        raise ValueError("cut short: a line has too few cells")
    row: Row = {key: float(line[column]) if line[column] else None for column, key in _ROLLUP_COLUMNS.items()}
    total, decode = (
        int(line.get(f"{part} Working GPU Count") or line[f"{part} GPU Count"] or 0) for part in ("Total", "Decode")
    )
    labels = gpu_labels(total, total - decode if decode else 0, decode) if total else {}
    return row | {"labels": labels | {"name": line["Config"]}}


def _rollup_run(run: Row, config: Row) -> Row:
    row = {re.sub(r"^(\w+)_(mean|p99)_ms$", r"\2_\1_ms", key): value for key, value in run.items()}
    renamed = {
        "concurrency": "max_concurrency",
        "throughput_toks": "output_throughput",
        "completed_requests": "completed",
    }
    row = {renamed.get(key, key): value for key, value in row.items()}
    if row.get("total_output_tokens") and row.get("total_input_tokens"):
        share = 1 + row["total_input_tokens"] / row["total_output_tokens"]
        row["total_token_throughput"] = row["output_throughput"] * share
    return row | {"model_id": config["model"], "isl": config["isl"], "osl": config["osl"]}


def gpu_labels(total: int, prefill: int = 0, decode: int = 0) -> Row:
    if not (prefill and decode):  # aggregated workers, which other tools list under either role
        return {"total_gpus": total, "prefill_gpus": 0, "decode_gpus": 0, "agg_gpus": total}
    return {"total_gpus": total, "prefill_gpus": prefill, "decode_gpus": decode, "agg_gpus": 0}


def _aggregate(record: Row) -> Row:
    """An InferenceX agg_ record, with its formulas undone."""
    labels = aggregate_labels(record)
    row = {f"{key}_ms": value * 1000 for key, value in record.items() if re.search("_(ttft|tpot|itl|e2el)$", key)}
    return row | {
        "max_concurrency": record["conc"],
        "total_token_throughput": record["tput_per_gpu"] * labels["total_gpus"],
        "output_throughput": record["output_tput_per_gpu"] * (labels["decode_gpus"] or labels["total_gpus"]),
        "simulated": record.get("simulated", False),
        "labels": labels,
    }


def aggregate_labels(record: Row) -> Row:
    same = ("image", "model", "precision", "spec_decoding", "isl", "osl")
    labels = {key: record.get(key) for key in same} | {"gpu_type": record["hw"], "backend": record["framework"]}
    labels["model_prefix"] = record.get("infmax_model_prefix")
    if not record["is_multinode"]:
        gpus = record["tp"] * record.get("pp", 1) * record.get("pcp_size", 1)
        return labels | gpu_labels(gpus) | _parallelism(record.get, "agg") | {"topology": "1a", "agg_workers": 1}
    prefill, decode = record["num_prefill_gpu"], record["num_decode_gpu"]
    roles = {"prefill": "prefill", "decode": "decode"} if decode else {"prefill": "agg"}
    for theirs, ours in roles.items():
        fields = {key.removeprefix(f"{theirs}_"): value for key, value in record.items()}
        labels |= _parallelism(fields.get, ours) | {f"{ours}_workers": fields["num_workers"]}
    labels["topology"] = "".join(f"{labels[f'{role}_workers']}{role[0]}" for role in roles.values())
    return labels | gpu_labels(prefill + decode, prefill, decode) | {"multinode": True}


def _parallelism(get: Callable[[str], object], role: str) -> Row:
    sizes: Row = {f"{role}_{key}": int(str(get(key) or 1)) for key in ("tp", "pp", "ep")}
    return sizes | {f"{role}_dp_attention": str(get("dp_attention")).lower() == "true"}


_GPUS = re.compile(r"_gpus_(\d+)(?:_ctx_(\d+)_gen_(\d+))?")
_LENGTHS = re.compile(r"isl_(\d+)_osl_(\d+)")
_INFERENCEX = re.compile(
    r"(?P<model_prefix>[^_]+)_(?P<isl>\d+)k(?P<osl>\d+)k_(?P<precision>[^_]+)_(?P<backend>[^_]+)_tp(?P<tp>\d+)"
    r"(?:-pp(?P<pp>\d+))?(?:-dcp\d+)?(?:-pcp(?P<pcp>\d+))?-ep(?P<ep>\d+)-dpa(?P<dp_attention>[a-z]+)"
    r"_disagg-false_spec-(?P<spec_decoding>.+?)(?:_conc|$)"
)


def name_labels(folder: str, name: str) -> Row:
    """Clients do not know what they measured, so launchers put it in the names of files and folders."""
    labels: Row = {}
    if found := _LENGTHS.search(folder.rpartition("/")[2]):
        labels |= {"isl": int(found[1]), "osl": int(found[2])}
    if found := _GPUS.search(name):
        labels |= gpu_labels(*(int(count or 0) for count in found.groups()))
    elif found := _INFERENCEX.match(name):
        fields = found.groupdict()
        labels |= {key: fields[key] for key in ("model_prefix", "precision", "backend", "spec_decoding")}
        labels |= {"isl": int(found["isl"]) * 1024, "osl": int(found["osl"]) * 1024, "topology": "1a", "agg_workers": 1}
        labels |= gpu_labels(int(found["tp"]) * int(found["pp"] or 1) * int(found["pcp"] or 1))
        labels |= _parallelism(fields.get, "agg")
    return labels

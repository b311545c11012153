"""aiperf's export, as JSON or CSV."""

from srtslurm.results.files import JsonObject, Row
from srtslurm.results.formats.sheet import Sheet, title_key
from srtslurm.results.traffic import encode

EXPORT = "profile_export_aiperf"
TITLES = ("Metric", "avg")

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
_WINDOW = {"start_time": "min_request_timestamp", "end_time": "max_response_timestamp"}  # in nanoseconds
# How many requests there are, which sample, and how they are judged.
_NEUTRAL_INPUTS = {"name", "random_seed", "entries", "num_dataset_entries", "num", "goodput", "headers"}
_LEAST_OUTPUT_SHARE = 0.9  # of the tokens that were asked for


def read(export: JsonObject) -> Row:
    row = {ours: export[theirs]["avg"] for ours, theirs in _TOTALS.items() if export.get(theirs)}
    for latency, name in _LATENCIES.items():
        statistics = export.get(name) or {}
        for ours, theirs in _STATISTICS.items():
            row[f"{ours}_{latency}_ms"] = statistics.get(theirs)
    for ours, theirs in _WINDOW.items():
        if export.get(theirs):
            row[ours] = export[theirs]["avg"] / 1e9
    config = export.get("input_config") or {}
    row |= _settings(config)
    row["traffic"] = encode(_traffic(config))
    row["client"] = "aiperf"
    row.setdefault("failed", sum(error.get("count", 1) for error in export.get("error_summary") or ()))
    if export.get("was_cancelled"):
        row.update(status="cancelled", error="aiperf was stopped early")
    elif shortfall := _shortfall(export, row):
        row.update(status="failed", error=shortfall)
    row["labels"] = {"benchmark": "aiperf"}
    return row


def _shortfall(export: JsonObject, row: Row) -> str | None:
    asked = (export.get("requested_osl") or {}).get("avg")
    if not (asked and row.get("completed") and row.get("total_output_tokens")):
        return None
    mean = row["total_output_tokens"] / row["completed"]
    if mean >= _LEAST_OUTPUT_SHARE * asked:
        return None
    return f"answers were cut short: {mean:,.0f} tokens on average, of {asked:,.0f}"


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


def _traffic(config: JsonObject) -> Row:
    """What the export says of the requests that were sent."""
    traffic = {"scenario": config.get("scenario"), "endpoint": config.get("endpoint", {}).get("type")}
    _add_inputs(traffic, "input", config.get("input") or {})
    for dataset in config.get("datasets") or ():
        _add_inputs(traffic, str(dataset.get("name", "input")), dataset)
    phase = (config.get("phases") or [config.get("loadgen", {})])[-1]
    if phase.get("request_rate") or phase.get("rate"):
        traffic["arrivals"] = "timed"
    return {name: value for name, value in traffic.items() if value is not None}


def _add_inputs(traffic: Row, path: str, settings: JsonObject) -> None:
    for name, value in settings.items():
        if name in _NEUTRAL_INPUTS:
            continue
        if isinstance(value, dict):
            _add_inputs(traffic, f"{path}.{name}", value)
        else:
            traffic[f"{path}.{name}"] = value


def read_sheet(sheet: Sheet) -> Row:
    """The CSV is two tables of the JSON export's figures, under their titles, and without the load's settings."""
    wanted = {*_TOTALS.values(), *_LATENCIES.values(), *_WINDOW.values(), "requested_osl"}
    export: JsonObject = {}
    titles: list[str] = []
    for line in sheet.lines:
        keys = list(map(title_key, line.cells))
        if "metric" in keys:
            titles = ["avg" if key == "value" else key for key in keys]
            continue
        cells = dict(zip(titles, line.cells, strict=False))
        name = _json_name(cells.pop("metric", ""))
        if name not in wanted:
            continue
        line.require_width(len(titles))
        export[name] = {stat: sheet.number(line, cells[stat]) for stat in _STATISTICS.values() if stat in cells}
    if "request_count" not in export:
        raise ValueError("cut short: it has no request count")
    return read(export)


def _json_name(title: str) -> str:
    name = title_key(title.partition("(")[0]).replace(" ", "_").replace("minimum", "min").replace("maximum", "max")
    return name.replace("_input_sequence_length", "_isl").replace("_output_sequence_length", "_osl")

"""Frames as files for other programs."""

import re

import msgspec
import pandas as pd

from srtslurm.results import traffic
from srtslurm.results.files import Row
from srtslurm.results.load import Source, as_frame, flat, records
from srtslurm.results.repeats import pool_repeats
from srtslurm.results.select import valid

_TRACES = ("trace-replay", "mooncake-router")
_FORMULA = r"^(?=\s*[=+\-@]|[\t\r])"


def to_csv(frame: pd.DataFrame) -> bytes:
    """A spreadsheet would run text that starts like a formula, so such text gets a leading apostrophe."""
    table = flat(frame)
    text = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{str(name): text[name].map(_inert, na_action="ignore") for name in text})
    return table.rename(columns=_inert).to_csv(index=False).encode()


def _inert(text: object) -> str:
    return re.sub(_FORMULA, "'", str(text))


def to_json(value: object, indent: int = 1) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n"


def to_parquet(frame: pd.DataFrame) -> bytes:
    return flat(frame).to_parquet(index=False)


def inferencex_records(source: Source) -> list[Row]:
    """InferenceX's agg_ records, of the valid rows with known GPU counts. Repeats become one record of their means."""
    rows = records(valid(pool_repeats(as_frame(source))).dropna(subset="tput_per_gpu"))
    return [_aggregate(row) for row in rows if _is_fixed_length(row)]


def _is_fixed_length(row: Row) -> bool:
    """Whether the row is InferenceX's own workload. The record has no place to say that it is any other."""
    if not (row["isl"] and row["osl"] and row["concurrency"]) or row.get("client") == "aiperf":
        return False
    timed = "arrivals" in traffic.decode(row["traffic"])
    return not (row["prefix_ratio"] or row["dataset"] or row["benchmark"] in _TRACES or timed)


def _aggregate(row: Row) -> Row:
    disagg = bool(row["prefill_gpus"] and row["decode_gpus"])
    multinode = bool(disagg or row.get("multinode") or (row["nodes"] or 1) > 1 or (row["agg_workers"] or 1) > 1)
    record = {
        "hw": row["gpu_type"],
        "conc": row["concurrency"],
        "image": row["image"],
        "model": row["model"],
        "infmax_model_prefix": row.get("model_prefix"),
        "framework": f"dynamo-{row['backend']}" if row["frontend"] == "dynamo" else row["backend"],
        "precision": row["precision"],
        "spec_decoding": row["spec_decoding"],
        "disagg": disagg,
        "isl": row["isl"],
        "osl": row["osl"],
        "is_multinode": multinode,
    }
    if multinode:  # aggregated workers go under prefill there
        for theirs, ours in (("prefill", "prefill" if disagg else "agg"), ("decode", "decode")):
            record |= {f"{theirs}_{key}": value for key, value in _parallelism(row, ours).items()}
            record |= {f"{theirs}_num_workers": row[f"{ours}_workers"], f"num_{theirs}_gpu": row[f"{ours}_gpus"]}
    else:
        record |= _parallelism(row, "agg")
    record |= {key: row[key] for key in ("tput_per_gpu", "output_tput_per_gpu", "input_tput_per_gpu")}
    for key, value in row.items():
        if value is not None and re.fullmatch(r"(mean|median|std|p[\d.]+)_(ttft|tpot|itl|e2el)_ms", key):
            record[key.removesuffix("_ms")] = value / 1000
            if key.endswith("_tpot_ms") and value:
                record[key.replace("tpot_ms", "intvty")] = 1000 / value
    if row["caveat"]:
        record |= {"simulated": row["simulated"], "caveat": row["caveat"]}
    return record


def _parallelism(row: Row, role: str) -> Row:
    pp = row.get(f"{role}_pp") or 1
    attention = str(bool(row.get(f"{role}_dp_attention"))).lower()
    sizes = {"tp": 0, "pp": pp, "dcp_size": 1, "pcp_size": 1, "ep": 0, "dp_attention": attention}
    if gpus := row[f"{role}_gpus"]:
        workers = row[f"{role}_workers"]
        # InferenceX counts a worker's GPUs as tp x pp, so data-parallel ranks belong in tp.
        sizes["tp"] = gpus // workers // pp if workers else None
        sizes["ep"] = row.get(f"{role}_ep") or 1
    return sizes

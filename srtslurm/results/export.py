"""Frames as files for other programs."""

import functools
import io
import re
from collections.abc import Iterator

import msgspec
import pandas as pd

from srtslurm.results import traffic
from srtslurm.results.files import Problems, Row
from srtslurm.results.formats import agentic
from srtslurm.results.load import Source, as_frame, flat, records, warn
from srtslurm.results.repeats import pool_repeats
from srtslurm.results.select import is_agentic, valid

_TRACES = ("trace-replay", "mooncake-router")
_FORMULA = r"^(?:\s*[=+\-@]|[\t\r])"
_ROWS_AT_ONCE = 2048


def csv_chunks(frame: pd.DataFrame) -> Iterator[bytes]:
    """A spreadsheet would run text that starts like a formula, so such text gets a leading apostrophe."""
    import pyarrow as pa
    import pyarrow.csv

    table = flat(frame)
    columns = {re.sub(_FORMULA, r"'\g<0>", str(name)): _for_spreadsheets(values) for name, values in table.items()}
    for start in range(0, max(1, len(table)), _ROWS_AT_ONCE):
        part = pa.table({name: values[start : start + _ROWS_AT_ONCE] for name, values in columns.items()})
        buffer = io.BytesIO()
        pyarrow.csv.write_csv(part, buffer, pyarrow.csv.WriteOptions(include_header=not start))
        yield buffer.getvalue()


def _for_spreadsheets(values: pd.Series) -> pd.Series:
    if values.dtype.kind in "iuf":
        return values
    text = values.astype("string")
    return text.mask(text.str.contains(_FORMULA, na=False), "'" + text)


def json_chunks(frame: pd.DataFrame) -> Iterator[bytes]:
    """A list of the rows, a part at a time, since a large run's would not fit in memory as dictionaries."""
    table = flat(frame)
    yield b"["
    for start in range(0, len(table), _ROWS_AT_ONCE):
        if start:
            yield b","
        listed = to_json(records(table[start : start + _ROWS_AT_ONCE]))
        yield listed.removeprefix(b"[").removesuffix(b"\n]\n")
    yield b"\n]\n"


def to_json(value: object, indent: int = 1) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n"


def to_parquet(frame: pd.DataFrame) -> bytes:
    return flat(frame).to_parquet(index=False)


def inferencex_records(source: Source) -> list[Row]:
    """InferenceX's agg_ records, of the valid rows with known GPU counts.

    Repeats of a fixed-length measurement become one record of their means. An agentic record is each client's own.
    """
    frame = valid(as_frame(source)).dropna(subset="tput_per_gpu")
    table = flat(pool_repeats(frame[~is_agentic(frame)]))
    found = []
    for start in range(0, len(table), _ROWS_AT_ONCE):
        found += [_aggregate(row) for row in records(table[start : start + _ROWS_AT_ONCE]) if _is_fixed_length(row)]
    problems = Problems()
    for row in records(frame[is_agentic(frame)]):
        with problems.reading(row["result_file"]):
            found.append(agentic.inferencex_record(row, _deployment(row)) | _caveat(row))
    warn(problems)
    return found


def _is_fixed_length(row: Row) -> bool:
    """Whether the row is InferenceX's own workload. The record has no place to say that it is any other."""
    if not (row["isl"] and row["osl"] and row["concurrency"]) or row.get("client") == "aiperf":
        return False
    timed = "arrivals" in traffic.decode(row["traffic"])
    return not (row["prefix_ratio"] or row["dataset"] or row["benchmark"] in _TRACES or timed)


def _deployment(row: Row) -> Row:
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
    return record


def _aggregate(row: Row) -> Row:
    record = _deployment(row)
    record |= {key: row[key] for key in ("tput_per_gpu", "output_tput_per_gpu", "input_tput_per_gpu")}
    for key in _latencies(tuple(row)):
        if (value := row[key]) is not None:
            record[key.removesuffix("_ms")] = value / 1000
            if key.endswith("_tpot_ms") and value:
                record[key.replace("tpot_ms", "intvty")] = 1000 / value
    return record | _caveat(row)


def _caveat(row: Row) -> Row:
    return {"simulated": row["simulated"], "caveat": row["caveat"]} if row["caveat"] else {}


@functools.lru_cache(maxsize=1)
def _latencies(columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if re.fullmatch(r"(mean|median|std|p[\d.]+)_(ttft|tpot|itl|e2el)_ms", name)]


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

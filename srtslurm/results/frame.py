"""Points into one frame: the columns, their types, and the figures derived from others."""

import re
from typing import Any

import numpy as np
import pandas as pd

from srtslurm.results.files import ROLES, RowGroup, Problems, Row, as_text

INDEX = ["group", "zip_index", "concurrency"]
STARVED = "machine busy"
# A client this late was waiting for a core, and so were the simulated workers.
STARVED_LAG_MS = {"loop_lag_mean_ms": 2, "loop_lag_p99_ms": 20}
_LATENCIES = [
    f"{stat}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2el") for stat in ("mean", "median", "p99", "std")
]
# Present in every frame and in this order, so that a script written on a finished run works on a pending one.
COLUMNS = {
    **{"group": "string", "zip_index": "Int64", "concurrency": "Int64"},
    **dict.fromkeys(("run", "name", "topology", "status", "error", "caveat"), "string"),
    **dict.fromkeys(("simulated", "profiled", "client_limited", "packed", "search", "answer"), "bool"),
    **dict.fromkeys(("evaluation", "external", "unverified"), "bool"),
    **dict.fromkeys(("tput_per_gpu", "output_tput_per_gpu", "input_tput_per_gpu", "interactivity"), "float64"),
    **dict.fromkeys(("output_throughput", "total_token_throughput", "request_throughput", *_LATENCIES), "float64"),
    **dict.fromkeys(("request_goodput", "duration_s", "request_rate", "prefix_ratio", *STARVED_LAG_MS), "float64"),
    **dict.fromkeys(("mean_isl", "mean_osl", "start_time", "end_time"), "float64"),
    **dict.fromkeys(("completed", "failed", "total_input_tokens", "total_output_tokens"), "Int64"),
    **dict.fromkeys(("isl", "osl", "sent_isl", "sent_osl", "nodes", "gpus_per_node", "total_gpus"), "Int64"),
    **{f"{role}_{count}": "Int64" for role in ROLES for count in ("workers", "gpus")},
    **dict.fromkeys(("model", "image", "precision", "gpu_type", "spec_decoding", "dataset"), "string"),
    **dict.fromkeys(("backend", "frontend", "benchmark", "bottleneck", "next_topology", "advice"), "string"),
    **dict.fromkeys(("accuracy_error", "mismatches"), "string"),
    **dict.fromkeys(("point_status", "point_error", "fix", "job_id", "path", "result_file"), "string"),
    **dict.fromkeys(("measurement_id", "deployment_id", "load_id"), "string"),
    "repeat": "Int64",
}
_OTHER_TYPES = {
    re.compile(r".*_ms|accuracy_score|accuracy\..*|power_w"): "float64",
    re.compile(rf"({'|'.join(ROLES)})_(tp|pp|ep|dp|max_batch|kv_cache_tokens)|num_prompts|seed"): "Int64",
    re.compile(r".*_dp_attention|slo_met|steady|multinode"): "boolean",
}


def to_frame(points: list[RowGroup], problems: Problems) -> pd.DataFrame:
    """Labels are typed once for each point and then repeated, which is much quicker than copying them into rows."""
    rows = [row for point in points for row in point.rows]
    owner = np.repeat(np.arange(len(points)), [len(point.rows) for point in points])
    labels = pd.DataFrame([point.labels for point in points])
    measured = pd.DataFrame(rows).rename(columns={"duration": "duration_s"})
    columns = {name: _typed(labels[name], name).array.take(owner) for name in labels}
    frame = pd.DataFrame(
        {name: _typed(measured[name], name) for name in measured.loc[:, ~measured.columns.duplicated()]}
    )
    for name in set(columns) & set(frame):  # what the launcher knew wins, except that either may say "simulated"
        label = pd.Series(columns.pop(name))
        frame[name] = label | frame[name] if label.dtype == bool else label.fillna(frame[name])
    absent = {name: _typed(pd.Series([None]), name).array.take(owner * 0) for name in COLUMNS}
    columns = {name: values for name, values in absent.items() if name not in frame} | columns
    frame = _derive(pd.concat([frame, pd.DataFrame(columns)], axis=1))
    _check_figures(frame, problems)
    settings = _settings(points, set(frame.columns))
    frame = pd.concat([frame, settings.take(owner).reset_index(drop=True)], axis=1)
    order = [*COLUMNS, *settings, *(name for name in frame if name not in COLUMNS and name not in settings)]
    frame = frame[order].set_index(INDEX).sort_index(kind="stable")
    frame.attrs = {"settings": list(settings), "problems": list(problems)}
    return frame


def _typed(values: "pd.Series[Any]", name: object) -> "pd.Series[Any]":
    patterns = (kind for pattern, kind in _OTHER_TYPES.items() if pattern.fullmatch(str(name)))
    kind = COLUMNS.get(str(name)) or next(patterns, None)
    if kind == "bool":
        return values.notna() & values.astype(bool)
    if kind == "boolean":
        return values.astype(bool).astype("boolean").mask(values.isna())
    if kind in ("float64", "Int64"):
        numbers = values if values.dtype.kind in "if" else pd.to_numeric(values, errors="coerce")
        return (
            numbers.astype(float) if kind == "float64" else numbers.where(numbers.abs() < 2**63).round().astype("Int64")
        )
    return _plain(values) if kind is None else values.astype("string")


def _plain(values: "pd.Series[Any]") -> "pd.Series[Any]":
    """One type for a column of anything, so that every export can hold it: lists and mixtures become JSON text."""
    if values.dtype != object:
        return values
    if pd.api.types.infer_dtype(values) in ("string", "boolean", "integer", "floating", "mixed-integer-float"):
        return values.convert_dtypes()
    return values.map(as_text, "ignore").astype("string")


def _settings(points: list[RowGroup], taken: set[str]) -> pd.DataFrame:
    table = pd.DataFrame([point.settings for point in points], dtype=object, index=range(len(points)))
    same = {"isl", "osl", "name", "image", "precision", "gpu_type"}  # the column of that name already holds the setting
    names = {name: f"setting.{name}" if name in taken else name for name in map(str, table) if name not in same}
    return pd.DataFrame({column: _plain(table[name]) for name, column in names.items()}, index=table.index)


def _derive(frame: pd.DataFrame) -> pd.DataFrame:
    """Per-GPU figures as InferenceX defines them: output over decode's GPUs, input over prefill's, total over all."""
    gpus, prefill, decode = (frame[f"{part}_gpus"].astype(float) for part in ("total", "prefill", "decode"))
    gpus, split = gpus.where(gpus > 0), (prefill > 0) & (decode > 0)
    total, output, tpot_ms = frame["total_token_throughput"], frame["output_throughput"], frame["median_tpot_ms"]
    completed = frame["completed"].astype(float).replace(0, np.nan)
    derived: Row = {
        "tput_per_gpu": total / gpus,
        "output_tput_per_gpu": output / decode.where(split, gpus),
        "input_tput_per_gpu": (total - output) / prefill.where(split, gpus),
        "interactivity": 1000 / tpot_ms.where(tpot_ms > 0),
        "mean_isl": frame["total_input_tokens"].astype(float) / completed,
        "mean_osl": frame["total_output_tokens"].astype(float) / completed,
        "caveat": _caveats(frame),
    }
    if "model_id" in frame:
        derived["model"] = frame["model"].fillna(frame["model_id"].astype("string"))
    if "power_w" in frame:
        derived["joules_per_token"] = frame["power_w"] / total.where(total > 0)
        derived["joules_per_output_token"] = frame["power_w"] / output.where(output > 0)
    return frame.assign(**derived)


def _caveats(frame: pd.DataFrame) -> "pd.Series[str]":
    """Why a row's figures are not a plain measurement of a real deployment, in words that travel with it."""
    late = frame[list(STARVED_LAG_MS)].gt(pd.Series(STARVED_LAG_MS)).any(axis=1)
    flags = {
        "simulated": frame["simulated"],
        "profiled": frame["profiled"],
        STARVED: frame["simulated"] & (frame["client_limited"] | late),
        "accuracy check failed": frame["accuracy_error"].notna(),
        "server unverified": frame["unverified"],
        "identity mismatch": frame["mismatches"].notna(),
        "some requests failed": (frame["failed"].fillna(0) > 0) & (frame["status"] == "ok"),
    }
    codes = pd.DataFrame(flags).to_numpy(dtype=int) @ (1 << np.arange(len(flags)))
    words = [", ".join(w for bit, w in enumerate(flags) if code >> bit & 1) or None for code in range(1 << len(flags))]
    return pd.Series(pd.array(words, dtype="string").take(codes))


def _check_figures(frame: pd.DataFrame, problems: Problems) -> None:
    hollow = (frame["status"] == "ok") & frame["result_file"].notna() & ~np.isfinite(frame["output_throughput"])
    if hollow.any():
        frame.loc[hollow, ["status", "error"]] = ["unreadable", "its throughput is not a number"]
        problems += [f"{path}: its throughput is not a number" for path in frame.loc[hollow, "result_file"]]

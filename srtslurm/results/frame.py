"""Groups of rows into one frame, with the figures that derive from others."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from srtslurm.results.columns import COLUMNS, INDEX, typed, uniform
from srtslurm.results.files import Problems, Row, RowGroup

STARVED = "machine busy"
# A client this late was waiting for a core, and so were the simulated workers.
STARVED_LAG_MS = {"loop_lag_mean_ms": 2, "loop_lag_p99_ms": 20}
# The column of such a setting's name already holds it.
_SETTINGS_WITH_COLUMNS = {"isl", "osl", "name", "image", "precision", "gpu_type"}


def to_frame(groups: list[RowGroup], problems: Problems) -> pd.DataFrame:
    group_of_row = np.repeat(np.arange(len(groups)), [len(group.rows) for group in groups])
    frame = _derive(_labelled_rows(groups, group_of_row))
    _check_figures(frame, problems)
    settings = _settings(groups, set(frame.columns))
    others = [name for name in frame if name not in COLUMNS]
    frame = pd.concat([frame, settings.take(group_of_row).reset_index(drop=True)], axis=1)
    frame = frame[[*COLUMNS, *settings, *others]].set_index(INDEX).sort_index(kind="stable")
    frame.attrs = {"settings": list(settings), "problems": list(dict.fromkeys(problems))}
    return frame


def _labelled_rows(groups: list[RowGroup], group_of_row: NDArray[np.int_]) -> pd.DataFrame:
    """Labels are typed once for each group and then repeated, which is much quicker than copying them into rows."""
    measured = pd.DataFrame([row for group in groups for row in group.rows])
    columns = {str(name): typed(values, str(name)) for name, values in measured.items()}
    for name, values in pd.DataFrame([group.labels for group in groups]).items():
        label = pd.Series(typed(values, str(name)).array.take(group_of_row))
        if name not in columns:
            columns[str(name)] = label
        elif label.dtype == bool:  # either may say "simulated"
            columns[name] = label | columns[name]
        else:  # what the launcher knew wins
            columns[name] = label.fillna(columns[name])
    for name in COLUMNS.keys() - columns.keys():
        columns[name] = pd.Series(typed(pd.Series([None]), name).array.take(np.zeros_like(group_of_row)))
    return pd.DataFrame(columns)


def _settings(groups: list[RowGroup], taken: set[str]) -> pd.DataFrame:
    table = pd.DataFrame([group.settings for group in groups], dtype=object, index=range(len(groups)))
    columns = {}
    for name in map(str, table):
        if name not in _SETTINGS_WITH_COLUMNS:
            columns[f"setting.{name}" if name in taken else name] = uniform(table[name])
    return pd.DataFrame(columns, index=table.index)


def _derive(frame: pd.DataFrame) -> pd.DataFrame:
    """Per-GPU figures as InferenceX defines them: output over decode's GPUs, input over prefill's, total over all."""
    gpus = _positive(frame["total_gpus"])
    prefill_gpus = _positive(frame["prefill_gpus"])
    decode_gpus = _positive(frame["decode_gpus"])
    disaggregated = prefill_gpus.notna() & decode_gpus.notna()
    total = frame["total_token_throughput"]
    output = frame["output_throughput"]
    completed = _positive(frame["completed"])
    derived: Row = {
        "tput_per_gpu": total / gpus,
        "output_tput_per_gpu": output / decode_gpus.where(disaggregated, gpus),
        "input_tput_per_gpu": (total - output) / prefill_gpus.where(disaggregated, gpus),
        "interactivity": 1000 / _positive(frame["median_tpot_ms"]),
        "mean_isl": frame["total_input_tokens"].astype(float) / completed,
        "mean_osl": frame["total_output_tokens"].astype(float) / completed,
        "caveat": _caveats(frame),
    }
    if "model_id" in frame:
        derived["model"] = frame["model"].fillna(frame["model_id"].astype("string"))
    if "power_w" in frame:
        derived["joules_per_token"] = frame["power_w"] / _positive(total)
        derived["joules_per_output_token"] = frame["power_w"] / _positive(output)
    return frame.assign(**derived)


def _positive(column: "pd.Series[float]") -> "pd.Series[float]":
    """A column to divide by."""
    values = column.astype(float)
    return values.where(values > 0)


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
    # Each combination that occurs is put into words once.
    bits = pd.DataFrame(flags).to_numpy(dtype=int) @ (1 << np.arange(len(flags)))
    combinations, combination_of_row = np.unique(bits, return_inverse=True)
    texts = []
    for combination in combinations:
        words = [word for bit, word in enumerate(flags) if combination >> bit & 1]
        texts.append(", ".join(words) or None)
    return pd.Series(pd.array(texts, dtype="string").take(combination_of_row))


def _check_figures(frame: pd.DataFrame, problems: Problems) -> None:
    hollow = (frame["status"] == "ok") & frame["result_file"].notna() & ~np.isfinite(frame["output_throughput"])
    if hollow.any():
        frame.loc[hollow, ["status", "error"]] = ["unreadable", "its throughput is not a number"]
        problems += [f"{path}: its throughput is not a number" for path in frame.loc[hollow, "result_file"]]

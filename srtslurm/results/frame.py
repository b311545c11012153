"""The frame of results: rows, their labels and settings, and the figures that derive from others."""

import itertools
from typing import Any, Self

import pandas as pd

from srtslurm.results import traffic
from srtslurm.results.columns import COLUMNS, INDEX, positive
from srtslurm.results.files import JUDGED_HERE, Problems, Row, as_text
from srtslurm.results.table import RowTable
from srtslurm.results.verdicts import caveats, check_figures, check_lengths

WORKLOAD_LABELS = ["simulated", "model", "benchmark", "dataset", "isl", "osl", "prefix_ratio"]
_SOURCE = ["path", "result_file", "measurement_id", "concurrency"]


class _Uncopied:
    """pandas copies a frame's attrs deeply at every step, which takes seconds once they list thousands of files."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _AttrsList(_Uncopied, list[str]):
    pass


class _AttrsDict(_Uncopied, dict[str, Any]):
    pass


def to_frame(table: RowTable, runs: list[str], problems: Problems) -> pd.DataFrame:
    columns = table.take_columns()
    _derive(columns)
    settings = table.settings.columns(set(columns))
    group_of_row = table.group_of_row()
    for name in settings:
        columns[str(name)] = pd.Series(settings[name].array.take(group_of_row))
    frame = _sorted(columns, [*COLUMNS, *map(str, settings)])
    check_figures(frame, problems)
    check_lengths(frame)
    frame["caveat"] = caveats(frame)
    frame["workload"] = _workload_notes(frame)
    frame = _without_exported_copies(frame).drop(columns=JUDGED_HERE, errors="ignore").set_index(INDEX)
    frame.attrs = {
        "runs": _AttrsList(runs),
        "settings": _AttrsList(map(str, settings)),
        "shared_settings": _AttrsDict(table.settings.shared()),
        "problems": _AttrsList(dict.fromkeys(problems)),
    }
    return frame


def _sorted(columns: dict[str, pd.Series], first: list[str]) -> pd.DataFrame:
    """The columns as a frame in the order of its index. They are given up one by one, so that none is held twice."""
    order = pd.DataFrame({name: columns[name] for name in INDEX}).sort_values(INDEX, kind="stable").index.to_numpy()
    names = dict.fromkeys([*first, *columns])
    is_float = {name: columns[name].dtype == float for name in names}
    parts = []
    for floats, neighbours in itertools.groupby(names, is_float.__getitem__):
        # Copying joins neighbouring floats in one block. Past 100 blocks, pandas warns whenever a column is added.
        parts.append(pd.DataFrame({name: columns.pop(name).array.take(order) for name in neighbours}, copy=floats))
    return pd.concat(parts, axis=1)


def _derive(columns: dict[str, pd.Series]) -> None:
    """Per-GPU figures as InferenceX defines them: output over decode's GPUs, input over prefill's, total over all."""
    gpus = positive(columns["total_gpus"])
    prefill_gpus = positive(columns["prefill_gpus"])
    decode_gpus = positive(columns["decode_gpus"])
    disaggregated = prefill_gpus.notna() & decode_gpus.notna()
    total = columns["total_token_throughput"]
    output = columns["output_throughput"]
    completed = positive(columns["completed"])
    columns["tput_per_gpu"] = total / gpus
    columns["output_tput_per_gpu"] = output / decode_gpus.where(disaggregated, gpus)
    columns["input_tput_per_gpu"] = (total - output) / prefill_gpus.where(disaggregated, gpus)
    columns["interactivity"] = 1000 / positive(columns["median_tpot_ms"])
    columns["mean_isl"] = columns["total_input_tokens"].astype(float) / completed
    columns["mean_osl"] = columns["total_output_tokens"].astype(float) / completed
    if "model_id" in columns:
        columns["model"] = columns["model"].fillna(columns["model_id"].astype("string"))
    if "power_w" in columns:
        columns["joules_per_token"] = columns["power_w"] / positive(total)
        columns["joules_per_output_token"] = columns["power_w"] / positive(output)


def _workload_notes(frame: pd.DataFrame) -> pd.Series:
    """For workloads with the same model, benchmark and lengths, the settings that tell each from the others."""
    notes = pd.Series(None, frame.index, "string")
    if frame["traffic"].nunique(dropna=False) == 1:
        return notes
    labels = frame[WORKLOAD_LABELS].fillna({"prefix_ratio": 0})
    for _, texts in frame["traffic"].fillna("{}").groupby([labels[name] for name in labels], dropna=False):
        kinds = {text: traffic.decode(text) for text in texts.unique()}
        if len(kinds) > 1:
            notes[texts.index] = texts.map({text: _note(kind, list(kinds.values())) for text, kind in kinds.items()})
    return notes


def _note(own: Row, everyone: list[Row]) -> str | None:
    differing = [name for name, value in own.items() if any(other.get(name) != value for other in everyone)]
    return ", ".join(f"{name}={as_text(own[name])}" for name in differing) or None


def _without_exported_copies(frame: pd.DataFrame) -> pd.DataFrame:
    """An export that lies beside its run, or beside another export of it, must not count as a repeat."""
    if "export_file" not in frame:
        return frame
    origin = frame["export_file"].fillna("")
    first_origin = origin.groupby([frame[name] for name in _SOURCE], dropna=False).transform("min")
    return frame[origin == first_origin]

"""Gathers groups of rows into columns as they are read, so that a large run is never held as dictionaries."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from srtslurm.results.columns import COLUMNS, typed
from srtslurm.results.files import JUDGED_HERE, Row, RowGroup
from srtslurm.results.settings import SettingsTable

_ROWS_AT_ONCE = 4096
_BRIEF = {name for name in COLUMNS if not name.endswith("_ms") or name.startswith(("median_t", "loop_lag"))} | {
    *("slo_met", "at_search_bound", "steady", "agentic", "p90_e2e_interactivity", "accuracy_score"),
    *("cache_hit_rate", "predicted_cache_hit_rate", "export_file", "repeats", JUDGED_HERE),
}


class _Columns:
    """Takes dictionaries one by one, and gives them back as typed columns."""

    def __init__(self, only: set[str] | None = None) -> None:
        self._only = only
        self._pending: list[Row] = []
        self._parts: list[pd.DataFrame] = []

    def extend(self, rows: list[Row]) -> None:
        self._pending += rows
        if len(self._pending) >= _ROWS_AT_ONCE:
            self._convert()

    def _convert(self) -> None:
        if self._pending:
            names = list(set().union(*self._pending) & self._only) if self._only else None
            self._parts.append(pd.DataFrame(self._pending, range(len(self._pending)), names))
            self._pending = []

    def take(self) -> dict[str, pd.Series]:
        self._convert()
        whole = pd.concat(self._parts, ignore_index=True)
        self._parts.clear()
        return {str(name): typed(values, str(name)) for name, values in whole.items()}


class RowTable:
    def __init__(self, brief: bool) -> None:
        self.settings = SettingsTable()
        self._rows = _Columns(_BRIEF if brief else None)
        self._labels = _Columns()
        self._late_labels: list[Row] = []
        self._sizes: list[int] = []

    def add(self, group: RowGroup) -> None:
        self._rows.extend(group.rows)
        self._labels.extend([group.labels])
        self._late_labels.append(group.late_labels)
        self._sizes.append(len(group.rows))
        self.settings.add(group)

    def group_of_row(self) -> NDArray[np.int_]:
        return np.repeat(np.arange(len(self._sizes)), self._sizes)

    def take_columns(self) -> dict[str, pd.Series]:
        """The rows with their labels, typed, which empties the table.

        Labels are typed once for each group and then repeated, which is much quicker than copying them into rows.
        """
        columns = self._rows.take()
        late = _Columns()
        late.extend(self._late_labels)
        group_of_row = self.group_of_row()
        for name, values in (*self._labels.take().items(), *late.take().items()):
            label = pd.Series(values.array.take(group_of_row), copy=False)
            columns[name] = _merged(label, columns[name]) if name in columns else label
        for name in COLUMNS.keys() - columns.keys():
            empty = False if COLUMNS[name] == "bool" else None
            columns[name] = pd.Series(empty, range(len(group_of_row)), COLUMNS[name])
        return columns


def _merged(label: pd.Series, measured: pd.Series) -> pd.Series:
    """What the launcher knew wins over what the client wrote, except that either may raise a flag."""
    if label.dtype == bool:
        return label | measured
    if label.dtype != measured.dtype:
        return typed(label.astype(object).where(label.notna(), measured.astype(object)), "")
    return label.fillna(measured)

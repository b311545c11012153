"""Gathers groups of rows into columns as they are read, so that a large run is never held as dictionaries."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from srtslurm.results.columns import COLUMNS, typed
from srtslurm.results.files import Row, RowGroup
from srtslurm.results.settings import SettingsTable

_ROWS_AT_ONCE = 8192


class RowTable:
    def __init__(self) -> None:
        self.settings = SettingsTable()
        self._labels: list[Row] = []
        self._sizes: list[int] = []
        self._pending: list[Row] = []
        self._parts: list[pd.DataFrame] = []

    def add(self, group: RowGroup) -> None:
        """Take a group's rows as they are now. Its labels may still change until the frame is made."""
        self._labels.append(group.labels)
        self._sizes.append(len(group.rows))
        self.settings.add(group)
        self._pending += group.rows
        if len(self._pending) >= _ROWS_AT_ONCE:
            self._convert_pending()

    def _convert_pending(self) -> None:
        if self._pending:
            self._parts.append(pd.DataFrame(self._pending))
            self._pending = []

    def group_of_row(self) -> NDArray[np.int_]:
        return np.repeat(np.arange(len(self._sizes)), self._sizes)

    def take_columns(self) -> dict[str, pd.Series]:
        """The rows with their labels, typed, which empties the table.

        Labels are typed once for each group and then repeated, which is much quicker than copying them into rows.
        """
        self._convert_pending()
        measured = pd.concat(self._parts, ignore_index=True)
        self._parts.clear()
        columns = {str(name): typed(values, str(name)) for name, values in measured.items()}
        labels = pd.DataFrame(self._labels)
        self._labels.clear()
        group_of_row = self.group_of_row()
        for name in map(str, labels):
            label = pd.Series(typed(labels[name], name).array.take(group_of_row))
            columns[name] = _merged(label, columns[name]) if name in columns else label
        for name in COLUMNS.keys() - columns.keys():
            columns[name] = pd.Series(typed(pd.Series([None]), name).array.take(np.zeros_like(group_of_row)))
        return columns


def _merged(label: pd.Series, measured: pd.Series) -> pd.Series:
    """What the launcher knew wins over what the client wrote, except that either may raise a flag."""
    if label.dtype == bool:
        return label | measured
    if label.dtype != measured.dtype:
        return typed(label.astype(object).where(label.notna(), measured.astype(object)), "")
    return label.fillna(measured)

"""Frames as compact columns of JSON, which the page's script turns back into rows."""

from typing import TypedDict

import msgspec
import numpy as np
import pandas as pd

_DIGITS = 7


class CodedColumn(TypedDict):
    values: list[object]  # each once
    codes: list[int]  # a position among them for each row, or -1


class PackedTable(TypedDict):
    length: int
    columns: dict[str, msgspec.Raw]  # each a CodedColumn or a list of numbers, encoded at once to save memory


def pack(frame: pd.DataFrame) -> PackedTable:
    columns = {str(name): msgspec.Raw(msgspec.json.encode(_column(values))) for name, values in frame.items()}
    return {"length": len(frame), "columns": columns}


def _column(values: pd.Series) -> CodedColumn | list[float]:
    if values.dtype.kind == "f":
        return _rounded(values.to_numpy(dtype=float, na_value=np.nan))
    codes, distinct = pd.factorize(values)
    return {"values": distinct.tolist(), "codes": codes.tolist()}


def _rounded(numbers: np.ndarray) -> list[float]:
    """Keeps a few significant digits, which halves a large page. What is not finite is written as null."""
    with np.errstate(all="ignore"):
        scale = 10.0 ** (_DIGITS - 1 - np.floor(np.log10(np.abs(numbers))).clip(-9, _DIGITS - 1))
        rounded: list[float] = (np.round(numbers * scale) / scale).tolist()
    return rounded

"""What `srtslurm results` writes as CSV, JSON or Parquet, read back as the rows that it held."""

import io
import re

from srtslurm.results.columns import dtype_of
from srtslurm.results.files import JsonObject, Row
from srtslurm.results.formats.sheet import Sheet, SheetLine

TITLES = ("group", "zip_index", "concurrency", "run", "status", "tput_per_gpu")
_APOSTROPHE = re.compile(r"^'(?=\s*[=+\-@]|[\t\r])")  # which kept a spreadsheet from running the text
_FLAGS = {"true": True, "false": False}


def read(fields: JsonObject, path: str) -> Row:
    return {name: value for name, value in fields.items() if value is not None} | {"export_file": path}


def read_parquet(data: bytes, path: str) -> list[Row]:
    import pyarrow.parquet as pq

    table = pq.read_table(io.BytesIO(data))
    if not set(TITLES) <= set(table.column_names):
        raise ValueError("not a benchmark result")
    return [read(fields, path) for fields in table.to_pylist()]


def read_sheet(sheet: Sheet, path: str) -> list[Row]:
    header, *lines = sheet.lines
    if short := [line for line in lines if len(line.cells) < len(header.cells)]:
        raise ValueError(f"cut short: line {short[0].number} has too few cells")
    columns = {}
    for position, title in enumerate(header.cells):
        if name := _APOSTROPHE.sub("", title):
            columns[name] = _column(sheet, lines, position, dtype_of(name))
    return [read(dict(zip(columns, values, strict=True)), path) for values in zip(*columns.values(), strict=True)]


def _column(sheet: Sheet, lines: list[SheetLine], position: int, dtype: str | None) -> list[object]:
    cells = [line.cells[position] for line in lines]
    if dtype != "string":
        if all(cell.lower() in _FLAGS for cell in cells if cell):
            return [_FLAGS.get(cell.lower()) for cell in cells]
        try:
            return [_number(sheet, line, line.cells[position]) for line in lines]
        except ValueError:
            if dtype is not None:
                raise
    return [_APOSTROPHE.sub("", cell) or None for cell in cells]


def _number(sheet: Sheet, line: SheetLine, cell: str) -> float | None:
    if cell.removeprefix("-").isdecimal():
        return int(cell)
    if cell == "inf":
        return float(cell)
    return sheet.number(line, cell)

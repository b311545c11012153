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
    if not fields["status"]:
        raise ValueError("a row has no status; remove it, or export the run again")
    return {name: value for name, value in fields.items() if value is not None} | {"export_file": path}


def read_parquet(data: bytes, path: str) -> list[Row]:
    import pyarrow.parquet as pq

    table = pq.read_table(io.BytesIO(data))
    if not set(TITLES) <= set(table.column_names):
        raise ValueError("not a benchmark result")
    return [read(fields, path) for fields in table.to_pylist()]


def read_sheet(sheet: Sheet, path: str) -> list[Row]:
    if renamed := [title for title in TITLES if title not in sheet.titles]:
        raise ValueError(f"the column {renamed[0]} was renamed; restore the titles that `srtslurm results` wrote")
    lines = _measurement_lines(sheet)
    columns = {}
    for position, title in enumerate(sheet.titles):
        if name := _APOSTROPHE.sub("", title):
            columns[name] = _column(sheet, lines, position, dtype_of(name))
    return [read(dict(zip(columns, values, strict=True)), path) for values in zip(*columns.values(), strict=True)]


def _measurement_lines(sheet: Sheet) -> list[SheetLine]:
    """Every measurement has a status, which tells a group that is named `total` from a total."""
    status = sheet.titles.index("status")
    lines = []
    for line in sheet.body():
        has_status = len(line.cells) > status and line.cells[status] != ""
        if line.is_total and not has_status:
            continue
        line.require_width(len(sheet.titles))
        if not has_status:
            raise ValueError(f"line {line.number} has no status; if it is a total or a note, remove it")
        lines.append(line)
    return lines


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

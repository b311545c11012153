"""The report's sortable tables."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from srtslurm.report import words
from srtslurm.results.details import settings_of, varying
from srtslurm.results.files import Row

_FIGURES = {
    "tput_per_gpu": "Tok/s per GPU",
    "output_throughput": "Output tok/s",
    "interactivity": "Tok/s per user",
    "median_ttft_ms": "TTFT ms",
    "p99_ttft_ms": "p99 TTFT ms",
    "median_tpot_ms": "TPOT ms",
    "p99_tpot_ms": "p99 TPOT ms",
    "request_goodput": "Goodput req/s",
    "accept_length": "Accept length",
    "prefix_hit_rate": "Prefix hit rate",
    "joules_per_token": "Joules per token",
    "accuracy_score": "Accuracy",
}


class Cell(NamedTuple):
    value: object  # what it sorts by
    text: str


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    columns: dict[str, list[Cell]]


def measurements_table(rows: list[Row]) -> Table:
    columns = _point_columns(rows)
    for key, title in (("total_gpus", "GPUs"), ("concurrency", "Concurrency")):
        columns[title] = [Cell(row[key], words.count(row[key])) for row in rows]
    for key, title in _FIGURES.items():
        columns[title] = [Cell(row.get(key), words.figure(row.get(key))) for row in rows]
    columns["Status"] = _text_cells(", ".join([row["status"], *words.marks(row, True)]) for row in rows)
    return Table(rows, _without_empty(columns))


def differences_table(points: list[Row]) -> Table | None:
    """The settings on which some of the points differ; None if there are none."""
    settings = [settings_of(point) for point in points]
    keys = varying(settings)
    if not keys:
        return None
    columns = _point_columns(points)
    for key in keys:
        columns[key] = _text_cells(each.get(key) for each in settings)
    return Table(points, _without_empty(columns))


def _point_columns(rows: list[Row]) -> dict[str, list[Cell]]:
    return {
        "Point": _text_cells(row["title"] for row in rows),
        "Topology": _text_cells(row["topology"] for row in rows),
    }


def _text_cells(values: Iterable[str | None]) -> list[Cell]:
    return [Cell(value, "-" if value is None else value) for value in values]


def _without_empty(columns: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
    return {title: cells for title, cells in columns.items() if any(cell.value is not None for cell in cells)}

"""What a reader hands back, and the reading of single files.

Paths are plain strings here: over thousands of small files, pathlib costs more than the parsing does.
"""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from srtslurm.errors import why_unreadable
from srtslurm.rundir.facts import LoadFacts
from srtslurm.rundir.files import read_file
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.records import DamagedFileError

# The columns of a frame depend on the client that measured and on what the sweep varied, so a row is no fixed record.
Row = dict[str, Any]
JsonObject = dict[str, Any]  # as another program wrote it
WITHIN_POINT = PointDir(Path())  # its paths are relative to any point's folder
JUDGED_HERE = "_judged"  # marks a result whose client gave no status, until the frame is made
ROLES = ("prefill", "decode", "agg")

# All that a file of the wrong shape can raise in code that takes its shape for granted.
BAD_FILE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    csv.Error,
    msgspec.DecodeError,
    DamagedFileError,
)
NOT_A_RESULT = "not a benchmark result"
_BLANKS = re.compile(r"\s*")


@dataclass
class RowGroup:
    """The rows of one deployment under one load. Its labels become columns of each."""

    labels: Row
    rows: list[Row] = field(default_factory=list)
    # Only our own points have these.
    swept: Row = field(default_factory=dict)  # the settings that its sweep varies
    deployment: Row = field(default_factory=dict)  # every setting of its servers
    load: LoadFacts | None = None
    # Labels that are known only once more has been read, such as the run's name. They may be added after the rows.
    late_labels: Row = field(default_factory=dict)


@dataclass(frozen=True)
class Scope:
    """How much of a run to read."""

    replaced: bool = False  # also the measurements that its newest sweep no longer has
    # Only what a table for the terminal shows: few of the client's figures, and the engines' for one row of each load.
    brief: bool = False


class Problems(list[str]):
    """The files that could not be read, each with its cause."""

    @contextmanager
    def reading(self, path: object) -> Iterator[None]:
        """Name a bad file and carry on, so that it does not cost the good ones."""
        try:
            yield
        except BAD_FILE as error:
            self.add(path, error)

    def add(self, path: object, error: Exception) -> str:
        cause = error.cause if isinstance(error, DamagedFileError) else why_unreadable(error)
        self.append(f"{path}: {cause}")
        return self[-1]


def to_text(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 as Windows programs write it. Only names can hold other bytes, so those are replaced."""
    return data.decode(json.detect_encoding(data), errors="replace")


def parse(data: bytes) -> JsonObject:
    try:
        value = msgspec.json.decode(data)
    except msgspec.DecodeError:
        value = json.loads(data)  # Python's clients write NaN and Infinity, which are not JSON
    if not isinstance(value, dict):
        raise ValueError(NOT_A_RESULT)
    return value


def parse_objects(data: bytes) -> list[JsonObject]:
    """The objects of a JSON file: one, a list of them, or several that were appended to each other."""
    try:
        values = [msgspec.json.decode(data)]
    except (msgspec.DecodeError, UnicodeDecodeError):
        values = _successive_values(to_text(data))
    if len(values) == 1 and isinstance(values[0], dict):
        return values
    objects = []
    for value in values:
        objects += value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError(NOT_A_RESULT)
    return objects


def _successive_values(text: str) -> list[object]:
    """The standard library also takes NaN and Infinity, which Python's clients write though they are not JSON."""
    decoder = json.JSONDecoder()
    values: list[object] = []
    position = 0
    while (position := _BLANKS.match(text, position).end()) < len(text) or not values:  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        values.append(value)
    return values


def read_object(path: str) -> JsonObject:
    return parse(read_file(path))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def worker_labels(role: str, workers: int, gpus_per_worker: int) -> Row:
    return {f"{role}_workers": workers, f"{role}_gpus": workers * gpus_per_worker}


def gpu_labels(total: int, prefill: int = 0, decode: int = 0) -> Row:
    if not (prefill and decode):  # aggregated workers, which other tools list under either role
        return {"total_gpus": total, "prefill_gpus": 0, "decode_gpus": 0, "agg_gpus": total}
    return {"total_gpus": total, "prefill_gpus": prefill, "decode_gpus": decode, "agg_gpus": 0}


def mark_answer(probes: list[Row]) -> None:
    """Mark the highest probe of a search that kept within the limits."""
    within = [row for row in probes if row.get("slo_met") and row["status"] == "ok" and row["concurrency"]]
    if within:
        answer = max(within, key=lambda row: row["concurrency"])
        answer["answer"] = True
        answer["at_search_bound"] = all((row["concurrency"] or 0) <= answer["concurrency"] for row in probes)

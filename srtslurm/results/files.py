"""What a reader hands back, and the reading of single files.

Paths are plain strings here: over thousands of small files, pathlib costs more than the parsing does.
"""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec

from srtslurm.rundir.records import DamagedFileError

# The columns of a frame depend on the client that measured and on what the sweep varied, so a row is no fixed record.
Row = dict[str, Any]
JsonObject = dict[str, Any]  # as another program wrote it
ROLES = ("prefill", "decode", "agg")


@dataclass
class RowGroup:
    """The rows of one deployment under one load. Its labels and settings become columns of each."""

    labels: Row
    rows: list[Row] = field(default_factory=list)
    settings: Row = field(default_factory=dict)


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
        if isinstance(error, DamagedFileError):
            cause = error.cause
        elif isinstance(error, json.JSONDecodeError):
            cause = f"cut short or not JSON (line {error.lineno}, column {error.colno})"
        elif isinstance(error, OSError):
            cause = error.strerror or str(error)
        elif type(error) is ValueError or isinstance(error, msgspec.DecodeError):
            cause = str(error)
        else:
            cause = f"not in the expected form ({type(error).__name__}: {error})"
        self.append(f"{path}: {cause}")
        return self[-1]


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


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()


def parse(data: bytes) -> JsonObject:
    try:
        value = msgspec.json.decode(data)
    except msgspec.DecodeError:
        value = json.loads(data)  # Python's clients write NaN and Infinity, which are not JSON
    if not isinstance(value, dict):
        raise ValueError("not a benchmark result")
    return value


def read_object(path: str) -> JsonObject:
    return parse(read_bytes(path))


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
        max(within, key=lambda row: row["concurrency"])["answer"] = True

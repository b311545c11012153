"""How a point's files are read. Paths are strings, since over thousands of points pathlib costs more than parsing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from srtslurm.rundir import records
from srtslurm.rundir.files import read_json
from srtslurm.rundir.measurement import fingerprint_of

R = TypeVar("R")
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


class FileReader:
    """Reads with the standard library. A caller that has faster tools overrides how, and the rules stay here."""

    def record(self, kind: type[R], path: str, upgrade: Upgrade = dict) -> R:
        """Raises FileNotFoundError or DamagedFileError."""
        return records.read(kind, Path(path), upgrade)

    def json(self, path: str) -> Any:
        """Raises OSError or ValueError."""
        return read_json(Path(path))

    def fingerprint(self, path: str) -> str:
        """Raises OSError."""
        return fingerprint_of(path)


PLAIN_READER = FileReader()

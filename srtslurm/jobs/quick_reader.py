"""Reads a run's records several times faster than the standard library can."""

import msgspec

from srtslurm.rundir import FORMAT
from srtslurm.rundir.files import read_file
from srtslurm.rundir.reader import FileReader, R, Upgrade
from srtslurm.rundir.runs import StoredRun


class QuickReader(FileReader):
    def __init__(self, current_format: bool = False) -> None:
        """`current_format` promises that no record needs upgrading, so that each is decoded in one pass."""
        self._current_format = current_format

    def record(self, kind: type[R], path: str, upgrade: Upgrade = dict) -> R:
        try:
            if self._current_format:
                return msgspec.json.decode(read_file(path), type=kind)
            return msgspec.convert(upgrade(msgspec.json.decode(read_file(path), type=dict)), kind)
        except FileNotFoundError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError):
            return super().record(kind, path, upgrade)  # which also reads Infinity, and names any cause


def is_current(run: StoredRun) -> bool:
    """Whether all of a run is known to be in today's format."""
    return run.manifest.format == FORMAT and not run.damaged

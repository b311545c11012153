"""Reads a point's files for rundir's rules, several times faster than the standard library can."""

from typing import Any

import msgspec

from srtslurm.results.files import BAD_FILE, parse
from srtslurm.rundir import FORMAT
from srtslurm.rundir.files import read_file
from srtslurm.rundir.measurement import fingerprint
from srtslurm.rundir.reader import FileReader, R, Upgrade
from srtslurm.rundir.runs import StoredRun


class FastReader(FileReader):
    """Serves one point. It keeps the results that it checks, so that the figures are those that were checked."""

    def __init__(self, current_format: bool = False) -> None:
        """`current_format` promises that no record needs upgrading, so that each is decoded in one pass."""
        self._current_format = current_format
        self._contents: dict[str, bytes] = {}

    def record(self, kind: type[R], path: str, upgrade: Upgrade = dict) -> R:
        try:
            if self._current_format:
                return msgspec.json.decode(read_file(path), type=kind)
            return msgspec.convert(upgrade(parse(read_file(path))), kind)
        except FileNotFoundError:
            raise
        except BAD_FILE:
            return super().record(kind, path, upgrade)  # which names the cause

    def json(self, path: str) -> Any:
        return parse(self.content(path))

    def fingerprint(self, path: str) -> str:
        content = self.content(path)
        return fingerprint(len(content), content)

    def content(self, path: str) -> bytes:
        if path not in self._contents:
            self._contents[path] = read_file(path)
        return self._contents[path]


def is_current(run: StoredRun) -> bool:
    """Whether all of a run is known to be in today's format."""
    return run.manifest.format == FORMAT and not run.damaged

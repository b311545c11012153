"""Reads one point's files for its rows."""

from typing import Any

from srtslurm.jobs.quick_reader import QuickReader
from srtslurm.results.files import parse
from srtslurm.rundir.files import read_file
from srtslurm.rundir.measurement import fingerprint


class PointReader(QuickReader):
    """It keeps the results that it checks, so that the figures are those that were checked."""

    def __init__(self, current_format: bool = False) -> None:
        super().__init__(current_format)
        self._contents: dict[str, bytes] = {}

    def json(self, path: str) -> Any:
        return parse(self.content(path))

    def fingerprint(self, path: str) -> str:
        content = self.content(path)
        return fingerprint(len(content), content)

    def content(self, path: str) -> bytes:
        if path not in self._contents:
            self._contents[path] = read_file(path)
        return self._contents[path]

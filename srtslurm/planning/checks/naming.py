"""Gives each point of a run its own folder, and its own place in the frame of results."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from srtslurm.recipe.points import RawPoint
from srtslurm.recipe.selector import REPEAT_SUFFIX

_MAX_FOLDER_BYTES = 200


@dataclass(frozen=True)
class RunName:
    folder: str
    group: str


class Namer:
    """Names points as they come, knowing only which files have which groups."""

    def __init__(self, groups: Iterable[tuple[str, str]]) -> None:
        self._files: dict[str, set[str]] = defaultdict(set)
        for file, group in groups:
            self._files[group].add(file)
        self._folders: dict[str, int] = {}
        self._places: dict[int, dict[str, int]] = defaultdict(dict)  # the groups taken at each zip index

    def names(self, point: RawPoint, repeats: int) -> list[RunName]:
        """A name for each repeat of a point. The first has the point's own, so that a run can be given more later."""
        group = point.group
        if len(self._files[group]) > 1:
            group = f"{PurePath(point.document.file).stem}/{group}"
        group = _unique(group, self._places[point.zip_index])
        first = _unique(_folder_name(point.name), self._folders)
        others = [_unique(f"{first}{REPEAT_SUFFIX}{repeat}", self._folders) for repeat in range(1, repeats)]
        return [RunName(folder, group) for folder in (first, *others)]


def _folder_name(name: str) -> str:
    encoding = sys.getfilesystemencoding()
    short = name.encode(encoding, "replace")[:_MAX_FOLDER_BYTES].decode(encoding, "ignore")
    return re.sub(r"^\.|[/\\%?]", "_", short)


def _unique(name: str, taken: dict[str, int]) -> str:
    """The name, or else NAME~2, NAME~3 and so on. `taken` keeps the last number given to each."""
    candidate = name
    while candidate in taken:
        taken[name] += 1
        candidate = f"{name}~{taken[name]}"
    taken[candidate] = 1
    return candidate

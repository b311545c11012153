"""Writes each point of a sweep as a recipe of its own, as srtctl's `resolve-override` does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from srtslurm.planning.checks.examine import without_scratch
from srtslurm.recipe import document, schema1, secrets
from srtslurm.recipe.edits import Edit
from srtslurm.recipe.expand import expand
from srtslurm.recipe.findings import refusal
from srtslurm.recipe.points import RawPoint
from srtslurm.recipe.sources import Selection

_HEADING = "# Written by `srtslurm resolve-override`, which may replace it.\n"


@dataclass(frozen=True)
class ResolvedPoint:
    suffix: str  # GROUP, or GROUP_INDEX
    text: str


def resolve(selection: Selection, edits: Sequence[Edit]) -> list[ResolvedPoint]:
    """The points are not validated, since a fragment may be finished by whatever reads them next."""
    resolved = []
    for point in expand(selection.document, selection.selector, list(schema1.in_either_schema(edits))):
        secrets.refuse_to_print(point.data, point.document.file)
        resolved.append(ResolvedPoint(_suffix(point), document.dump(without_scratch(point))))
    return resolved


def write_beside(file: str, points: Sequence[ResolvedPoint]) -> list[Path]:
    """Writes FILE_SUFFIX.yaml for each point. If one would replace a file that someone else wrote, none is written."""
    paths = [Path(file).with_name(f"{Path(file).stem}_{point.suffix}.yaml") for point in points]
    for path in paths:
        if path.exists() and not path.read_bytes().startswith(_HEADING.encode()):
            raise refusal(str(path), "the file exists, and would be lost", "remove it, or pass --stdout")
    for path, point in zip(paths, points, strict=True):
        path.write_text(_HEADING + point.text, encoding="utf-8")
    return paths


def _suffix(point: RawPoint) -> str:
    group = point.group.replace("/", "_")
    is_zipped = any(str(name).startswith("zip_") for name in point.sections[0])
    if is_zipped or point.parameters:
        return f"{group}_{point.zip_index}"
    return group

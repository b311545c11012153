"""The points of one run: all valid, or none."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from srtslurm.planning.checks.examine import ValidPoint
from srtslurm.planning.checks.review import Review
from srtslurm.planning.facts import setting
from srtslurm.planning.records import PlannedPoint
from srtslurm.recipe.edits import parse_edits
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import inspect_site


def load_points(targets: Sequence[str], cluster: Cluster, **options: Any) -> list[PlannedPoint]:
    """Takes the options of `load_valid_points`."""
    return as_one_run([point.planned for point in load_valid_points(targets, cluster, **options)])


def load_valid_points(
    targets: Sequence[str],
    cluster: Cluster,
    *,
    sets: Sequence[str] = (),
    unsets: Sequence[str] = (),
    simulate: bool = False,
    local: bool = False,
    server: str = "",
) -> Iterator[ValidPoint]:
    """After the last point, prints warnings to standard error, and raises UserError with every error."""
    review = Review(inspect_site(cluster, simulate=simulate, local=local, server=server), parse_edits(sets, unsets))
    yield from review.run(targets)
    review.require_no_errors()


def as_one_run(points: list[PlannedPoint]) -> list[PlannedPoint]:
    """Gives each point its own folder and its own place in the frame, and a value for whatever any of them sweeps."""
    swept = dict.fromkeys(name for point in points for name in point.facts.settings)
    files: dict[str, set[str]] = {}
    for point in points:
        files.setdefault(point.facts.group, set()).add(point.facts.file)
    names: dict[str, int] = {}
    places: dict[str, int] = {}
    run = []
    for point in points:
        facts = point.facts
        name = _unique(_folder_name(facts.name), names)
        group = facts.group if len(files[facts.group]) == 1 else f"{Path(facts.file).stem}/{facts.group}"
        group = _unique(f"{facts.zip_index}:{group}", places).partition(":")[2]
        settings = {key: facts.settings.get(key, setting(facts, key)) for key in swept}
        facts = replace(facts, name=name, group=group, settings=settings)
        run.append(replace(point, facts=facts, plan=replace(point.plan, name=name)))
    return run


def _folder_name(name: str) -> str:
    encoding = sys.getfilesystemencoding()
    return re.sub(r"^\.|[/\\%?]", "_", name.encode(encoding, "replace")[:200].decode(encoding, "ignore"))


def _unique(name: str, taken: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        taken[name] += 1
        candidate = f"{name}~{taken[name]}"
    taken[candidate] = 1
    return candidate

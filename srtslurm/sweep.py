"""The one path from recipes to a run's planned points. Checking, previewing and submitting all take it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from srtslurm.planning.checks.examine import ValidPoint
from srtslurm.planning.checks.review import Review
from srtslurm.planning.facts import setting
from srtslurm.planning.records import PlannedPoint
from srtslurm.recipe import sources as recipe_sources
from srtslurm.recipe.edits import Edit
from srtslurm.recipe.findings import Finding, InvalidRecipeError
from srtslurm.recipe.sources import RecipeSource, Selection
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site, inspect_site, read_cluster


@dataclass(frozen=True, repr=False)
class Sweep:
    """Planned points, named as the run will name them."""

    points: list[PlannedPoint]
    findings: list[Finding]  # notes and warnings
    site: Site  # what they were planned for: its cluster, and whether they are local or simulated
    valid_points: list[ValidPoint]  # what each was planned from
    sources: list[Selection]  # as they were read: with `edits`, they plan the same sweep for another site
    edits: Sequence[Edit]

    def __len__(self) -> int:
        return len(self.points)

    def __iter__(self) -> Iterator[PlannedPoint]:
        return iter(self.points)

    def __repr__(self) -> str:
        return f"Sweep({', '.join(point.facts.name for point in self.points)})"


def plan(
    sources: Sequence[RecipeSource],
    edits: Sequence[Edit] = (),
    *,
    cluster: Cluster | None = None,
    simulate: bool = False,
    local: bool = False,
    server: str = "",
) -> Sweep:
    """Plans every point, or raises InvalidRecipeError with all that was found. By default the cluster file is read."""
    review = start_review(edits, cluster=cluster, simulate=simulate, local=local, server=server)
    return collect(review, list(stream(review, sources)))


def start_review(
    edits: Sequence[Edit] = (),
    *,
    cluster: Cluster | None = None,
    simulate: bool = False,
    local: bool = False,
    server: str = "",
) -> Review:
    warnings: list[Finding] = []
    if cluster is None:
        cluster, warnings = read_cluster()
    review = Review(inspect_site(cluster, simulate=simulate, local=local, server=server), edits)
    review.add(warnings)
    return review


def stream(review: Review, sources: Sequence[RecipeSource]) -> Iterator[ValidPoint]:
    """Yields the valid points one at a time, so that a large sweep needs little memory. `review` keeps the rest."""
    selections: list[Selection] = []
    for number, source in enumerate(sources):
        try:
            selections.append(recipe_sources.read(source, number))
        except InvalidRecipeError as error:
            review.add(error.findings)
    return review.run(selections)


def collect(review: Review, points: list[ValidPoint]) -> Sweep:
    """The sweep of all that `stream` gave. Raises InvalidRecipeError if the review found an error."""
    if review.count("error"):
        raise InvalidRecipeError(review.findings)
    planned = _with_common_settings([point.planned for point in points])
    return Sweep(planned, review.findings, review.site, points, review.selections, review.edits)


def _with_common_settings(points: list[PlannedPoint]) -> list[PlannedPoint]:
    """Gives each point a value for whatever any of them sweeps."""
    swept = dict.fromkeys(name for point in points for name in point.facts.settings)
    completed = []
    for point in points:
        settings = {name: point.facts.settings.get(name, setting(point.facts, name)) for name in swept}
        completed.append(replace(point, facts=replace(point.facts, settings=settings)))
    return completed

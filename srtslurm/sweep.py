"""The one path from recipes to a run's planned points. Checking, previewing and submitting all take it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from srtslurm.planning.checks.examine import Adjust, ValidPoint
from srtslurm.planning.checks.review import Review
from srtslurm.planning.facts import setting
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.sharing import sharing_steps
from srtslurm.recipe import document
from srtslurm.recipe import sources as recipe_sources
from srtslurm.recipe.edits import Edit
from srtslurm.recipe.findings import Finding, InvalidRecipeError
from srtslurm.recipe.sources import RecipeSource, Selection
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.records import revised
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site, inspect_site, read_cluster


@dataclass(frozen=True, repr=False)
class Sweep:
    """Valid points, named as the run will name them. Their steps are planned when they are first asked for."""

    valid_points: list[ValidPoint]
    findings: list[Finding]  # notes and warnings
    site: Site  # what they were planned for: its cluster, and whether they are local or simulated
    sources: list[Selection]  # as they were read: with `edits`, they plan the same sweep for another site
    edits: Sequence[Edit]
    max_gpus: int | None = None
    is_partial: bool = False  # a selector or a limit on GPUs may have left some of the files' points out

    @cached_property
    def facts(self) -> list[Facts]:
        """The labels of each point, with a value for whatever any of them sweeps."""
        own = [point.facts for point in self.valid_points]
        swept = dict.fromkeys(name for facts in own for name in facts.settings)
        completed = []
        for facts in own:
            if facts.settings.keys() != swept.keys():
                settings = {name: facts.settings.get(name, setting(facts, name)) for name in swept}
                facts = revised(facts, settings=settings)
            completed.append(facts)
        return completed

    @cached_property
    def points(self) -> list[PlannedPoint]:
        planned = sharing_steps(point.planned for point in self.valid_points)
        return [revised(point, facts=facts) for point, facts in zip(planned, self.facts, strict=True)]

    def __len__(self) -> int:
        return len(self.valid_points)

    def __iter__(self) -> Iterator[PlannedPoint]:
        return iter(self.points)

    def __repr__(self) -> str:
        return f"Sweep({', '.join(facts.name for facts in self.facts)})"


def plan(
    sources: Sequence[RecipeSource],
    edits: Sequence[Edit] = (),
    *,
    cluster: Cluster | None = None,
    simulate: bool = False,
    local: bool = False,
    server: str = "",
    defaults: Sequence[str] = (),
    max_gpus: int | None = None,
    adjust: Adjust | None = None,
) -> Sweep:
    """Checks every point, and raises InvalidRecipeError with all that was found if any has an error.

    Without `cluster`, the cluster file is read. `defaults` are files to merge beneath each recipe, the last strongest.
    `adjust` may change each point's data, in schema 2, just before it is validated.
    """
    review = start_review(
        edits, cluster=cluster, simulate=simulate, local=local, server=server, max_gpus=max_gpus, adjust=adjust
    )
    return collect(review, list(stream(review, sources, defaults)))


def start_review(
    edits: Sequence[Edit] = (),
    *,
    cluster: Cluster | None = None,
    simulate: bool = False,
    local: bool = False,
    server: str = "",
    max_gpus: int | None = None,
    adjust: Adjust | None = None,
) -> Review:
    warnings: list[Finding] = []
    if cluster is None:
        cluster, warnings = read_cluster()
    review = Review(inspect_site(cluster, simulate=simulate, local=local, server=server), edits, max_gpus, adjust)
    review.add(warnings)
    return review


def read_sources(review: Review, sources: Sequence[RecipeSource], defaults: Sequence[str] = ()) -> list[Selection]:
    """The sources that can be read, each over the defaults. The review is told of the others."""
    files = [*reversed(defaults), review.site.cluster.recipe_defaults]
    beneath = [document.read(file) for file in files if file]
    selections = []
    for number, source in enumerate(sources):
        try:
            selections.append(recipe_sources.read(source, number, beneath))
        except InvalidRecipeError as error:
            review.add(error.findings)
    return selections


def stream(review: Review, sources: Sequence[RecipeSource], defaults: Sequence[str] = ()) -> Iterator[ValidPoint]:
    """Yields the valid points one at a time, so that a large sweep needs little memory. `review` keeps the rest."""
    return review.run(read_sources(review, sources, defaults))


def collect(review: Review, points: list[ValidPoint]) -> Sweep:
    """The sweep of all that `stream` gave. Raises InvalidRecipeError if the review found an error."""
    if review.count("error"):
        raise InvalidRecipeError(review.findings)
    is_partial = bool(review.too_large) or any(selection.selector for selection in review.selections)
    return Sweep(points, review.findings, review.site, review.selections, review.edits, review.max_gpus, is_partial)

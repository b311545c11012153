"""Takes one point from raw data to a plan, collecting every problem on the way."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from srtslurm.checks import rules
from srtslurm.errors import Problem, RecipeError, did_you_mean
from srtslurm.planning.context import Context
from srtslurm.planning.facts import Origin
from srtslurm.planning.placement import place
from srtslurm.planning.plan import plan_point
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.roles import size_roles
from srtslurm.recipe import foreign, schema1, secrets
from srtslurm.recipe.model import Recipe
from srtslurm.recipe.site import Site
from srtslurm.recipe.validation import validate
from srtslurm.sweep.expand import Point, is_scratch, placeholders

_SIZING = {"", "name", "model", "roles", "resources", "engine", "topology", "schema"}
_RUNTIME_PLACEHOLDERS = ("node", "node_id", "job_id", "port")


@dataclass(frozen=True)
class Verdict:
    point: Point
    problems: list[Problem]
    planned: PlannedPoint | None  # None if any problem is an error
    recipe: Recipe | None = None

    @property
    def skipped(self) -> bool:
        """A grid's corners need not all be possible."""
        levels = {problem.level for problem in self.problems}
        return bool(self.point.parameters.keys() - {"topology"}) and "unfit" in levels and "error" not in levels


def to_schema_2(point: Point, problems: list[Problem]) -> dict[str, Any]:
    data = {
        name: value
        for name, value in point.data.items()
        if name in Recipe.model_fields or name in ("backend", "infra") or not is_scratch(point.document, name)
    }
    if type(version := data.get("schema", 1)) is not int or version not in (1, 2):
        raise RecipeError(Problem("schema", f"there is no schema {version!r}", "write schema: 2"))
    data = schema1.translate(foreign.drop_reporting(data, problems), problems)
    if refused := list(foreign.unsupported(data)):
        raise RecipeError(*refused)
    return data


def examine(point: Point, site: Site) -> Verdict:
    problems: list[Problem] = []
    recipe = planned = None
    try:
        data, hidden = secrets.extract(to_schema_2(point, problems))
        problems += _stray_placeholders(point, data)
        recipe = _validate(data, problems)
        roles = size_roles(recipe, site)
        problems += rules.review(recipe, roles)
        context = Context(recipe, site, roles, place(recipe, roles, site.cluster.use_het_jobs), hidden, problems)
        problems += rules.review_layout(roles, context.layout)
        problems += rules.review_image(context.image())
        axes = tuple(map(schema1.new_key, point.axes))
        planned = plan_point(
            context, Origin(point.document.file, point.group, point.zip_index, axes, point.parameters), data
        )
        problems += secrets.misplaced(
            planned.facts.deployment | {f"benchmark.{k}": v for k, v in planned.facts.load.items()}
        )
    except RecipeError as error:
        problems += error.problems
    failed = any(problem.level in ("error", "unfit") for problem in problems)
    return Verdict(point, problems, None if failed else planned, recipe)


def _validate(data: dict[str, Any], problems: list[Problem]) -> Recipe:
    """Sets faulty sections aside where the rest still makes sense, so that its mistakes show in the same run."""
    try:
        return validate(Recipe, data, schema1.old_names)
    except RecipeError as error:
        faulty = {problem.key.partition(".")[0] for problem in error.problems}
        if faulty & _SIZING or not faulty <= data.keys():
            raise
        problems += error.problems
    return validate(Recipe, {name: value for name, value in data.items() if name not in faulty})


def _stray_placeholders(point: Point, data: dict[str, Any]) -> Iterator[Problem]:
    if not point.document.has_placeholders:
        return
    for key, name, whole in placeholders({k: v for k, v in data.items() if k not in ("services", "container_mounts")}):
        fix = did_you_mean(name, point.parameters) if point.parameters else "add it to a `sweep`, or write its value"
        if name not in _RUNTIME_PLACEHOLDERS and (whole or fix.startswith("did")):
            yield Problem(".".join(map(str, key)), f"{{{name}}} is not a parameter of the sweep", fix)

"""Takes one point from raw data to a plan, collecting every problem on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from srtslurm.errors import Problem, RecipeError
from srtslurm.planning import isolation, older_defaults
from srtslurm.planning.checks import flags, ignored, placeholders, rules, wiring
from srtslurm.planning.checks.naming import RunName
from srtslurm.planning.context import Context
from srtslurm.planning.facts import SweepPosition, describe
from srtslurm.planning.placement import place
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.roles import size_roles
from srtslurm.recipe import foreign, schema1, secrets
from srtslurm.recipe.document import Key, dotted, undotted
from srtslurm.recipe.edits import TYPED_SECTIONS
from srtslurm.recipe.model import Recipe
from srtslurm.recipe.points import RawPoint
from srtslurm.recipe.validation import validate
from srtslurm.recipe.variants import is_scratch
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.records import revised
from srtslurm.site.references import fill_references
from srtslurm.site.site import Site

Adjust = Callable[[dict[str, Any]], dict[str, Any]]

_KNOWN = {*Recipe.model_fields, "backend", "infra"}
_SIZING = {"", "name", "model", "roles", "resources", "engine", "topology", "schema"}


@dataclass(frozen=True)
class ValidPoint:
    """A point in which no error was found. It is labelled and planned only if that is asked for."""

    context: Context
    raw: RawPoint
    resolved: dict[str, Any]
    run_name: RunName | None = None
    repeat: int = 0

    @cached_property
    def facts(self) -> Facts:
        point = self.raw
        axes = tuple(_setting_key(key) for key in point.axes if key != ("repeat",))
        # A parameter that changes nothing must not label the results.
        labels = {name: value for name, value in point.parameters.items() if name not in point.unused}
        position = SweepPosition(point.document.file, point.group, point.zip_index, axes, labels, self.repeat)
        facts = describe(self.context, position)
        if self.run_name:
            return revised(facts, name=self.run_name.folder, group=self.run_name.group)
        return facts

    @property
    def planned(self) -> PlannedPoint:
        """It is planned anew each time, so that a large sweep need not hold every plan."""
        from srtslurm.planning.plan import plan_point  # `check` and the table of a dry run plan no steps

        return plan_point(self.context, self.facts, self.resolved)


@dataclass(frozen=True)
class Verdict:
    point: RawPoint
    problems: list[Problem]
    valid: ValidPoint | None = None

    @property
    def planned(self) -> PlannedPoint | None:
        return self.valid.planned if self.valid else None

    @property
    def optional(self) -> bool:
        """A grid's corners need not all be possible."""
        return bool(self.point.parameters.keys() - {"topology"})

    @property
    def skipped(self) -> bool:
        levels = {problem.level for problem in self.problems}
        return self.optional and "unfit" in levels and "error" not in levels


def _setting_key(axis: Key) -> Key:
    """The setting that an axis varies, in schema 2. `engine: vllm` varies engine.type."""
    key = schema1.new_key(axis)
    if key[-1] in TYPED_SECTIONS and (len(key) == 1 or key[::2] == ("roles", "engine")):
        return (*key, "type")
    return key


def without_scratch(point: RawPoint) -> dict[str, Any]:
    """A copy of the point's data without the top-level keys that only hold anchors."""
    return {name: value for name, value in point.data.items() if name in _KNOWN or not is_scratch(point.document, name)}


def to_schema_2(point: RawPoint, problems: list[Problem]) -> dict[str, Any]:
    data = without_scratch(point)
    if (version := str(data.get("schema", 1))) not in ("1", "2"):
        raise RecipeError(Problem("schema", f"there is no schema {version}", "write schema: 2"))
    data["schema"] = int(version)
    return foreign.strip(schema1.translate(data, problems), problems)


def examine(point: RawPoint, site: Site, adjust: Adjust | None = None) -> Verdict:
    problems = list(placeholders.of_the_grid(point))
    unfilled = list(problems)
    try:
        data = to_schema_2(point, problems)
        if adjust:
            data = adjust(data)
        environments = secrets.recipe_environments(data)
        hidden = dict(site.secrets)
        data = secrets.extract(data, environments, hidden)
        problems += secrets.misplaced(data, environments)
        if point.has_foreign_marks:
            foreign_ones: list[Problem] = list(placeholders.of_other_tools(data))
            data = fill_references(data, site, foreign_ones)
            problems += foreign_ones
            unfilled += foreign_ones
        recipe = isolation.fitted(_validate(data, problems))
        roles = size_roles(recipe, site)
        for role in roles:
            problems += flags.review(role)
        problems += rules.review(recipe, roles)
        context = Context(recipe, site, roles, place(recipe, roles, site.cluster.use_het_jobs), hidden)
        rules.require_few_nodes(roles, context.layout)
    except RecipeError as error:
        problems += [problem for problem in error.problems if not _follows_from(problem, unfilled)]
        return Verdict(point, problems)
    problems += wiring.review(context)
    problems += rules.review_layout(roles, context.layout)
    problems += rules.review_image(context.model_image)
    problems += ignored.review(point, context)
    if any(problem.level in ("error", "unfit") for problem in problems):
        return Verdict(point, problems)
    if schema1.is_schema_1(point.data):
        problems += older_defaults.review(context)
    return Verdict(point, problems, ValidPoint(context, point, data))


def _follows_from(problem: Problem, unfilled: list[Problem]) -> bool:
    """A placeholder left unfilled is the cause of whatever else its value then fails."""
    keys = (dotted(schema1.new_key(undotted(each.key))).replace("_", "-") for each in unfilled if each.level == "error")
    return any(f"{key}.".startswith(problem.key.replace("_", "-") + ".") and "." in problem.key for key in keys)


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

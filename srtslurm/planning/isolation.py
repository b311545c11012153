"""Cuts a recipe down to one worker of one role, which is then measured alone."""

from srtslurm.engines import DEFAULT_ENGINE, ENGINES
from srtslurm.errors import Problem, RecipeError
from srtslurm.frontends import FRONTENDS
from srtslurm.recipe.model import Recipe
from srtslurm.recipe.sections import Profiling
from srtslurm.recipe.services import Service

_DYNAMO_SERVICES = ("etcd", "nats")


def fitted(recipe: Recipe) -> Recipe:
    """The recipe of the role that `isolate` names, on the fewest nodes and behind what its engine needs for that."""
    if not recipe.isolate:
        return recipe
    role = recipe.roles.get(recipe.isolate)
    if role is None:
        raise RecipeError(Problem("isolate", f"the recipe has no {recipe.isolate} role", f"add roles.{recipe.isolate}"))
    if not recipe.benchmark.isolates or recipe.evaluations:
        cause = "a role that runs alone gives no real answers, so it can take only a load of fixed lengths"
        raise RecipeError(Problem("isolate", cause, "use sa-bench, with no evaluations"))
    engine = role.engine or recipe.engine or ENGINES[DEFAULT_ENGINE].default()
    if not engine.frontend_alone:
        cause = f"{engine.type} has no way to run one role alone"
        raise RecipeError(Problem("isolate", cause, "measure prefill and decode together"))
    frontend = FRONTENDS[engine.frontend_alone].default()
    changes = {
        "topology": None,
        "roles": {recipe.isolate: role.model_copy(update={"workers": 1, "nodes": None, "kv_events": False})},
        "frontend": frontend,
        "services": _services(recipe, frontend.uses_dynamo),
        "benchmark": recipe.benchmark.model_copy(update={"placement": recipe.benchmark.placement.default()}),
        "resources": recipe.resources.model_copy(update={"het_jobs": False}),
        "dynamo": recipe.dynamo if frontend.uses_dynamo else recipe.dynamo.default(),
        "profiling": Profiling.default(),
    }
    return recipe.model_copy(update=changes)


def _services(recipe: Recipe, under_dynamo: bool) -> tuple[Service, ...]:
    other_role = "decode" if recipe.isolate == "prefill" else "prefill"
    kept = []
    for service in recipe.services:
        if service.placement.node == other_role or (service.type in _DYNAMO_SERVICES and not under_dynamo):
            continue
        if service.placement.node == "dedicated":
            service = service.model_copy(update={"placement": service.placement.default()})
        kept.append(service)
    return tuple(kept)

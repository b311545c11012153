"""Whether a point's parts fit together. A point that passes can be planned without fail."""

import re
from collections.abc import Iterator

from srtslurm.errors import Problem, RecipeError
from srtslurm.frontends import FRONTENDS
from srtslurm.planning import reuse, service_types
from srtslurm.planning.context import Context
from srtslurm.planning.profiling import profiler_for
from srtslurm.planning.roles import within_args
from srtslurm.planning.target import base_target
from srtslurm.recipe.services import INFRASTRUCTURE
from srtslurm.rundir import tokens
from srtslurm.rundir.records import revised

_OUR_DIRECTIVES = {
    "nodes": "the roles decide it; remove it",
    "time": "set slurm.time_limit",
    "job-name": "set name",
    **dict.fromkeys(("output", "error", "array", "wrap", "wait", "signal", "open-mode"), "remove it"),
}


def review(context: Context) -> list[Problem]:
    parts = (_frontend, _engines, _site, _services, _profiling, _clients, _slurm_options)
    problems = [problem for part in parts for problem in part(context)]
    if not any(problem.level in ("error", "unfit") for problem in problems):
        problems += _caches(context)  # this plans the workers, which takes all the rest to be right
    return problems


def _frontend(context: Context) -> Iterator[Problem]:
    frontend = context.recipe.frontend
    roles = context.roles
    direct = context.router is None
    for role in roles:
        if not frontend.serves(role.engine):
            able = [name for name, other in FRONTENDS.items() if other.default().serves(role.engine)]
            cause = f"the {frontend.type} frontend cannot serve {role.engine.type} workers"
            yield Problem("frontend.type", cause, f"use one of: {', '.join(able)}")
    if direct and sum(role.workers for role in roles) != 1:
        cause = f"{frontend.type} has no router here, so it serves one aggregated worker and not {roles.topology}"
        yield Problem("frontend.type", cause, "choose a frontend that routes")
    if direct and (frontend.args or frontend.placement.node != "head"):
        yield Problem("frontend.args", "there is no router to configure or place", "remove those settings")
    if context.serving.registry and (direct or frontend.uses_dynamo or "agg" in roles.by_name):
        cause = f"the {roles.decoding.engine.announces} connector needs prefill and decode behind the engine's router"
        yield Problem("engine.connector", cause, "choose that router, or another connector")
    if frontend.uses_dynamo and len({role.engine.type for role in roles}) > 1:
        yield Problem("roles.decode.engine", "Dynamo cannot pair two engines", "use one for both roles")
    yield from frontend.problems(context.serving)


def _engines(context: Context) -> Iterator[Problem]:
    for role in context.roles:
        yield from within_args(role.name, role.engine.problems(context.pool(role), context.serving))


def _site(context: Context) -> Iterator[Problem]:
    site = context.site
    roles = context.roles
    for key, mount in context.given_mounts:
        if not re.fullmatch(r"[^:,]+:/.*", tokens.PATTERN.sub("x", mount)):
            yield Problem(key, f"{mount} is not a mount", "write HOST_PATH:/CONTAINER_PATH, with no comma in either")
    if site.server:
        if context.recipe.benchmark.holds:
            yield Problem("benchmark.type", "there is nothing to run against the server", "name a benchmark type")
        return
    runtime = site.cluster.container_runtime
    for role in roles:
        if context.contained and not context.image(role):
            fix = "name one, or set container_runtime: none in srtslurm.yaml to use what is installed"
            yield Problem("model.container", f"there is no image for {role.engine.type}", fix)
        has_ranks = role.engine.uses_mpi and role.gpus > 1
        if has_ranks and context.contained and not site.local and runtime in ("docker", "podman"):
            cause = f"Slurm cannot start {role.engine.type}'s MPI ranks in {runtime}"
            yield Problem("engine", cause, "set container_runtime to pyxis or apptainer")
    if site.local and not site.simulate and not roles.decoding.engine.simulated and len(context.layout.nodes_of()) > 1:
        cause = f"--local has one machine, and these workers need {len(context.layout.nodes_of())}"
        yield Problem("roles", cause, "set decode's nodes to colocate, or add --simulate")


def _services(context: Context) -> Iterator[Problem]:
    owners: dict[object, str] = {}
    for index, service in enumerate(context.recipe.services):
        key = f"services.{index}"
        place = service_types.place(service)
        nodes = service_types.nodes_for(context, service)
        claims: list[tuple[object, str]] = [(service.name, "that name")]
        if service.type in INFRASTRUCTURE:
            claims.append(((service.type,), f"to be {service.type}"))
        if service.enabled and (port := service.readiness and service.readiness.probed_port):
            claims += [((node, port), f"port {port} on one node") for node in nodes]
        for claim, what in claims:
            if claim in owners:
                cause = f"{owners[claim]} and {service.name} both want {what}"
                yield Problem(f"{key}.name", cause, "give each its own")
            owners[claim] = service.name
        if service.terminal and not context.recipe.benchmark.holds:
            cause = f"both {service.name} and the benchmark would end the point"
            yield Problem(f"{key}.terminal", cause, "set benchmark.type: manual")
        if not nodes or (service.placement.per == "worker" and place in ("head", "infra", "dedicated", "all")):
            yield Problem(f"{key}.placement", f"{service.name} has no {place} workers to run beside", "name a role")


def _profiling(context: Context) -> Iterator[Problem]:
    profiling = context.recipe.profiling
    if profiling.type == "none":
        return
    for name, chosen in profiling.by_role.items():
        key = f"profiling.{'aggregated' if name == 'agg' else name}"
        if not (role := context.roles.by_name.get(name)):
            yield Problem(key, f"there are no {name} workers to profile", "remove it")
        elif chosen.worker_index >= role.workers:
            yield Problem(f"{key}.worker_index", f"{name} has {role.workers} workers", "count from 0")
        else:
            try:
                profiler_for(context, role)
            except RecipeError as error:
                yield from error.problems


def _benchmark_key(index: int) -> str:
    return f"evaluations.{index - 1}" if index else "benchmark"


def _clients(context: Context) -> Iterator[Problem]:
    target = revised(
        base_target(context),
        forced_acceptance=context.roles.decoding.shape.forced_acceptance,
        isolated=context.recipe.isolate or "",
    )
    for index, benchmark in enumerate(context.recipe.benchmarks):
        key = _benchmark_key(index)
        if index and benchmark.holds:
            cause = f"{benchmark.type} cannot follow another benchmark"
            yield Problem(f"{key}.type", cause, "use it only as the recipe's `benchmark`")
        for problem in benchmark.problems(revised(target, evaluation=index > 0)):
            yield revised(problem, key=problem.key.replace("benchmark", key, 1))


def _caches(context: Context) -> Iterator[Problem]:
    for index, benchmark in enumerate(context.recipe.benchmarks):
        if benchmark.empties_caches and not context.site.server and not reuse.can_empty_caches(context):
            cause = "these workers have a cache that cannot be emptied while they run"
            yield Problem(f"{_benchmark_key(index)}.workers", cause, "use `workers: fresh`")


def _slurm_options(context: Context) -> Iterator[Problem]:
    recipe = context.recipe
    for key, options in (("sbatch_directives", context.directives), ("srun_options", recipe.srun_options)):
        for name, value in options.items():
            if not re.fullmatch(r"-*[A-Za-z][\w-]+", name) or re.search(r"[\r\n]", value):
                yield Problem(f"{key}.{name}", f"{name!r} is not a long option on one line", "write name: value")
    for name in context.directives.keys() & _OUR_DIRECTIVES.keys():
        yield Problem(f"sbatch_directives.{name}", f"srtslurm sets --{name} itself", _OUR_DIRECTIVES[name])

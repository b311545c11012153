"""When servers that have taken one load may take another: in a packed job, or with their caches emptied."""

from collections.abc import Collection

from srtslurm.engines.ports import Ports
from srtslurm.planning.context import Context
from srtslurm.planning.servers import Servers, launch_workers
from srtslurm.planning.service_types import CACHE_SERVICES
from srtslurm.planning.services import wanted_services
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Call, Step


def with_reuse_keys(steps: list[Step], context: Context, facts: Facts, registries: Collection[str]) -> list[Step]:
    """Gives each service its `reuse_key`. `registries` names the steps with which workers register."""
    # A repeat is there to show how figures vary from one start to the next.
    repeat_key = f"repeat {facts.repeat}"
    own_key = f"{repeat_key} of {facts.name}"
    if any(benchmark.fresh_workers for benchmark in context.recipe.benchmarks):
        repeat_key = own_key
    worker_key = repeat_key
    if not all(benchmark.fresh_prompts for benchmark in context.recipe.benchmarks):
        # The last point may have sent the same prompts, and left them in the workers' caches.
        worker_key = own_key

    def keyed(step: Step) -> Step:
        if step.name in registries:
            return revised(step, reuse_key=worker_key, registry=True)
        return revised(step, reuse_key=repeat_key if step.worker is None else worker_key)

    return [keyed(step) if step.service else step for step in steps]


def cache_reset(servers: Servers) -> tuple[Call, ...] | None:
    """The requests that empty every tier of every worker's cache, or None if some tier cannot be emptied."""
    context = servers.context
    if any(service.type in CACHE_SERVICES for service in wanted_services(context)):
        return None
    if any(servers.engines[role.name].outlives_flush(role.effective) for role in context.roles):
        return None
    calls = []
    for process in servers.leaders.values():
        call = servers.engines[process.role].flush(process, servers.serving)
        if not call:
            return None
        calls.append(call)
    return tuple(calls)


def can_empty_caches(context: Context) -> bool:
    return cache_reset(launch_workers(context, Ports())) is not None

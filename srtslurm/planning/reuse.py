"""When a packed job must start a service again, although the next point would launch it in the same way."""

from collections.abc import Collection
from dataclasses import replace

from srtslurm.planning.context import Context
from srtslurm.rundir.facts import Facts, content_id
from srtslurm.rundir.steps import Step


def with_reuse_keys(steps: list[Step], context: Context, facts: Facts, registries: Collection[str]) -> list[Step]:
    """Gives each service its `reuse_key`. `registries` names the steps with which workers register."""
    # A repeat is there to show how figures vary from one start to the next.
    repeat_key = f"repeat {facts.repeat}"
    worker_key = repeat_key
    if not all(benchmark.fresh_prompts for benchmark in context.recipe.benchmarks):
        # The last point may have sent the same prompts, and left them in the workers' caches.
        worker_key = f"{repeat_key} of {facts.name}"
    # etcd and NATS remember stopped workers for a while, and a ready check would count those.
    launches = [(step.argv, step.env, step.files, step.container) for step in steps if step.worker is not None]
    registry_key = content_id(worker_key, launches) if registries else ""

    def key(step: Step) -> str:
        if step.worker is not None:
            return worker_key
        if step.name in registries:
            return registry_key
        return repeat_key

    return [replace(step, reuse_key=key(step)) if step.service else step for step in steps]

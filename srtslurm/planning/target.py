"""A deployment as its clients see it, as far as that is known before any step is planned."""

from srtslurm.benchmarks.base import Target
from srtslurm.evals.prompt_cache import PromptCache
from srtslurm.planning.context import Context, slurm_options
from srtslurm.rundir import tokens


def base_target(context: Context) -> Target:
    """What clients can be told before any step is planned."""
    decoding = context.roles.decoding
    gpus = {}
    if not context.undescribed and all(role.gpus_known for role in context.roles):
        gpus = {role.name: role.workers * role.working_gpus for role in context.roles}
    return Target(
        url=context.site.server,
        served_name=context.served_name,
        model=context.model,
        node=0 if context.site.server else context.layout.client,
        container=None,
        prepared=(),
        env={"SRT_LOG_DIR": tokens.LOGS, "SRTCTL_FRONTEND_TYPE": context.recipe.frontend.type},
        gpus=gpus,
        shape=decoding.shape,
        capacity=decoding.capacity,
        workers=[],
        direct_workers=not context.recipe.frontend.uses_dynamo,
        mounts=context.mounts,
        simulated=context.site.simulate,
        srun_options=slurm_options(context.recipe.srun_options),
        point=context.recipe.name,
        mocked=any(role.engine.simulated for role in context.roles),
        standing=bool(context.site.server),
        architecture=context.site.cluster.architecture or context.roles.hardware.cpu,
        prompt_cache=_prompt_cache(context),
    )


def _prompt_cache(context: Context) -> PromptCache:
    if context.undescribed:
        return PromptCache()
    role = context.roles.by_name.get("prefill") or context.roles.decoding
    stated = role.shape.kv_cache_tokens
    return PromptCache(role.name, role.workers * role.shape.dp, stated and stated * role.workers)

"""Labels a point's results from what was planned, never from what a job was told."""

from dataclasses import dataclass, field
from typing import Any

from srtslurm.benchmarks.loads import load_facts
from srtslurm.planning.context import Context
from srtslurm.planning.deployment import deployment_id, deployment_settings
from srtslurm.planning.roles import Roles, SizedRole
from srtslurm.recipe.document import Key
from srtslurm.rundir.facts import NO_OFFLOAD, Facts, RoleFacts
from srtslurm.rundir.records import revised

_OWN_COLUMNS = ("name", "topology", "concurrencies")  # every row has these, whether or not they are swept


@dataclass(frozen=True)
class SweepPosition:
    """Where in its sweep a point stands."""

    file: str
    group: str
    zip_index: int
    axes: tuple[Key, ...] = ()  # in schema 2
    parameters: dict[str, Any] = field(default_factory=dict)
    repeat: int = 0


def short_name(key: Key) -> str:
    """Gives `decode.max-running-requests` for roles.decode.args.max-running-requests, and `isl` for benchmark.isl."""
    if key[0] == "roles" and key[2:3] == ("args",):
        key = (key[1], *key[3:])
    elif key[0] in ("roles", "benchmark"):
        key = key[1:]
    return ".".join(map(str, key))


def setting(facts: Facts, name: str) -> Any:
    """The value of a setting of the servers or the benchmark, by its short name in either spelling."""
    benchmark = facts.loads[0].settings if facts.loads else {}
    for spelling in (name, name.replace("_", "-"), name.replace("-", "_")):
        if spelling in facts.deployment:
            return facts.deployment[spelling]
        if spelling in benchmark:
            return benchmark[spelling]
    return None


def describe(context: Context, position: SweepPosition) -> Facts:
    recipe = context.recipe
    roles = context.roles
    deployment = deployment_settings(context)
    facts = Facts(
        name=recipe.name,
        deployment_id=deployment_id(context, deployment),
        loads=load_facts(recipe.benchmarks),
        recipe_name=recipe.name,
        repeat=position.repeat,
        file=position.file,
        group=position.group,
        zip_index=position.zip_index,
        topology=roles.topology,
        nodes=context.layout.nodes,
        gpus_per_node=roles.gpus_per_node,
        total_gpus=_total_gpus(roles),
        backend=roles.decoding.engine.type,
        frontend=recipe.frontend.type,
        benchmark=recipe.benchmark.type,
        prefill=_role_facts(roles.by_name.get("prefill")),
        decode=_role_facts(roles.by_name.get("decode")),
        agg=_role_facts(roles.by_name.get("agg")),
        model=_model_name(context),
        image=recipe.identity.container.image or context.model_image,
        precision=recipe.model.precision,
        gpu_type=roles.gpu_type,
        spec_decoding=roles.decoding.shape.spec_decoding,
        kv_offload=_kv_offload(context),
        simulated=context.site.simulate or any(role.engine.simulated for role in roles),
        profiled=recipe.profiling.type != "none" and not context.site.simulate,
        isolated=recipe.isolate or "",
        server=context.site.server,
        deployment=deployment,
    )
    swept = {name: value for name, value in position.parameters.items() if name != "topology"}
    for name in map(short_name, position.axes):
        if name not in _OWN_COLUMNS:
            swept[name] = setting(facts, name)
    facts = revised(facts, settings=swept)
    if context.undescribed:
        return _without_deployment(facts)
    return facts


def _total_gpus(roles: Roles) -> int:
    if not all(role.gpus_known for role in roles):
        return 0
    return sum(role.workers * role.working_gpus for role in roles)


def _model_name(context: Context) -> str:
    if context.recipe.identity.model.repo:
        return context.recipe.identity.model.repo
    return context.served_name if context.model_folder else context.model


def _role_facts(role: SizedRole | None) -> RoleFacts:
    if not role:
        return RoleFacts()
    shape = role.shape
    if not role.gpus_known:
        return RoleFacts(workers=role.workers, held_gpus=role.gpus, max_batch=shape.max_batch)
    return RoleFacts(
        workers=role.workers,
        working_gpus=role.working_gpus,
        held_gpus=role.gpus,
        tp=shape.tp,
        pp=shape.pp,
        ep=shape.ep,
        dp=shape.dp,
        dp_attention=shape.dp_attention,
        max_batch=shape.max_batch,
    )


def _without_deployment(facts: Facts) -> Facts:
    """Drops the defaults that stood in for a server that the recipe does not describe."""
    return revised(
        facts, topology="", backend="", frontend="", image="", nodes=0, total_gpus=0, agg=RoleFacts(), deployment={}
    )


def _kv_offload(context: Context) -> str:
    if context.undescribed:
        return ""
    for role in context.roles:
        if backend := role.engine.offload_backend(role.effective):
            return backend
        if role.spec.mooncake_store_config:
            return "mooncake"
    return NO_OFFLOAD

"""Labels a point's results from what was planned, never from what a job was told."""

from dataclasses import dataclass, field, replace
from typing import Any

from srtslurm.benchmarks.base import Benchmark
from srtslurm.fields import Model
from srtslurm.planning.context import Context
from srtslurm.planning.records import Facts, RoleFacts
from srtslurm.planning.roles import SizedRole
from srtslurm.recipe.document import Key


@dataclass(frozen=True)
class Origin:
    """Where in its sweep a point stands."""

    file: str
    group: str
    zip_index: int
    axes: tuple[Key, ...] = ()  # in schema 2
    parameters: dict[str, Any] = field(default_factory=dict)


def short_name(key: Key) -> str:
    """`decode.max-running-requests` for roles.decode.args.max-running-requests, and `isl` for benchmark.isl."""
    if key[0] == "roles":
        key = key[1:2] + key[3:] if key[2:3] == ("args",) else key[1:]
    return ".".join(map(str, key[1:] if key[0] == "benchmark" else key))


def setting(facts: Facts, name: str) -> Any:
    """A setting by its short name, in whichever spelling the engine uses."""
    for spelling in (name, name.replace("_", "-"), name.replace("-", "_")):
        if spelling in facts.deployment or spelling in facts.load:
            return facts.deployment.get(spelling, facts.load.get(spelling))
    return None


def _flatten(into: dict[str, Any], prefix: str, data: dict[str, Any]) -> dict[str, Any]:
    for name, value in data.items():
        if isinstance(value, dict):
            _flatten(into, f"{prefix}{name}.", value)
        else:
            into[prefix + name] = value
    return into


def _changed(section: Model) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_defaults=True) if section.model_fields_set - {"type"} else {}


def _deployment(context: Context) -> dict[str, Any]:
    recipe = context.recipe
    flat: dict[str, Any] = {"model.path": recipe.model.path, "model.container": context.model_image}
    flat |= {"model.precision": recipe.model.precision, "frontend.type": recipe.frontend.type}
    for role in context.roles:
        spec = role.spec.model_dump(mode="json", exclude_defaults=True, exclude={"args", "engine"})
        sizes = {"workers": role.workers, "gpus": role.gpus, "nodes": len(context.layout.nodes_of(role.name))}
        _flatten(flat, f"{role.name}.", role.args | spec | sizes)
        _flatten(
            flat,
            f"{role.name}.engine." if role.spec.engine else "engine.",
            {"type": role.engine.type} | _changed(role.engine),
        )
    sections = {name: _changed(getattr(recipe, name)) for name in ("frontend", "dynamo", "resources", "simulation")}
    sections["services"] = {service.name: _changed(service) for service in recipe.services}
    sections["host_setup"] = _changed(recipe.host_setup) if recipe.host_setup else {}
    _flatten(flat, "", {**sections, "environment": recipe.environment, "srun_options": recipe.srun_options})
    return flat | ({"setup_script": recipe.setup_script} if recipe.setup_script else {})


def _load(benchmark: Benchmark) -> dict[str, Any]:
    return _flatten({}, "", benchmark.model_dump(mode="json", exclude={"concurrencies"}))


def _role(role: SizedRole | None) -> RoleFacts:
    if not role:
        return RoleFacts()
    s = role.shape
    return RoleFacts(role.workers, role.working_gpus, s.tp, s.pp, s.ep, s.dp, s.dp_attention, s.max_batch, role.gpus)


def describe(context: Context, origin: Origin) -> Facts:
    recipe, roles, benchmark = context.recipe, context.roles, context.recipe.benchmark
    facts = Facts(
        name=recipe.name,
        file=origin.file,
        group=origin.group,
        zip_index=origin.zip_index,
        topology=roles.topology,
        nodes=context.layout.nodes,
        gpus_per_node=roles.gpus_per_node,
        total_gpus=sum(role.workers * role.working_gpus for role in roles),
        backend=roles.decoding.engine.type,
        frontend=recipe.frontend.type,
        benchmark=benchmark.type,
        isl=benchmark.isl,
        osl=benchmark.osl,
        concurrencies=list(benchmark.measured),
        prefill=_role(roles.by_name.get("prefill")),
        decode=_role(roles.by_name.get("decode")),
        agg=_role(roles.by_name.get("agg")),
        model=recipe.identity.model.repo or (context.served_name if context.model_folder else context.model),
        image=recipe.identity.container.image or context.model_image,
        precision=recipe.model.precision,
        gpu_type=roles.gpu_type,
        spec_decoding=roles.decoding.shape.spec_decoding,
        simulated=context.site.simulate or any(role.engine.simulated for role in roles),
        profiled=recipe.profiling.type != "none" and not context.site.simulate,
        settings={name: value for name, value in origin.parameters.items() if name != "topology"},
        deployment=_deployment(context),
        load=_load(benchmark),
        evaluations=[{"concurrencies": list(each.measured), "load": _load(each)} for each in recipe.benchmarks[1:]],
    )
    for name in map(short_name, origin.axes):
        if name not in ("name", "topology", "concurrencies"):
            facts.settings[name] = setting(facts, name)
    if context.undescribed:
        unknown: dict[str, Any] = dict.fromkeys(("topology", "backend", "frontend", "image"), "")
        return replace(facts, **unknown, nodes=0, total_gpus=0, agg=RoleFacts(), deployment={})
    return facts

"""What a point's servers are: their settings by name, and an id that two points share only if those are the same."""

from typing import Any

from srtslurm.benchmarks.base import flatten
from srtslurm.fields import Model
from srtslurm.planning.context import Context
from srtslurm.planning.roles import SizedRole
from srtslurm.recipe.secrets import REFERENCE
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import content_id
from srtslurm.rundir.secrets import is_secret
from srtslurm.site.hardware import row_name

# The sbatch options that change what the servers run on. The others only decide when they run, and who pays.
_HARDWARE_DIRECTIVES = (
    *("constraint", "cpu-freq", "cpus-per", "exclusive", "gpu-freq", "gres", "hint", "mem", "network"),
    *("oversubscribe", "segment", "switches", "threads-per-core"),
)
# Settings that only label the servers, or whose resolved values count instead.
_NOT_IDENTIFYING = ("model.path", "model.precision", "resources.gpu_type", "resources.gpus_per_node")


def deployment_settings(context: Context) -> dict[str, Any]:
    """The recipe's settings of the servers, by dotted path."""
    recipe = context.recipe
    settings: dict[str, Any] = {
        "model.path": recipe.model.path,
        "model.container": context.model_image,
        "model.precision": recipe.model.precision,
        "frontend.type": recipe.frontend.type,
    }
    for role in context.roles:
        settings |= _role_settings(context, role)
    sections = {
        "frontend": _changed(recipe.frontend),
        "dynamo": _changed(recipe.dynamo),
        "resources": _changed(recipe.resources),
        "simulation": _changed(recipe.simulation),
        "services": {service.name: _changed(service) for service in recipe.services},
        "host_setup": _changed(recipe.host_setup),
        "environment": recipe.environment,
        "srun_options": recipe.srun_options,
    }
    settings |= flatten(sections)
    if forced := context.roles.decoding.shape.forced_acceptance:
        settings["acceptance_length"] = forced
    if recipe.setup_script:
        settings["setup_script"] = recipe.setup_script
    return settings


def deployment_id(context: Context, settings: dict[str, Any]) -> str:
    """A name for `settings` as this site resolves them. Nothing in it depends on the point's name, file or load."""
    recipe = context.recipe
    site = context.site
    identifying = dict(settings)
    for name in _NOT_IDENTIFYING:
        identifying.pop(name, None)
    if recipe.simulation.model_fields_set and not site.simulate:
        identifying = {name: value for name, value in identifying.items() if not name.startswith("simulation.")}
    resolved = {
        "model": context.model_folder or context.model,
        "revision": recipe.identity.model.revision,
        "staged_model": context.staged_model,
        "images": [context.image(role) for role in context.roles],
        "other_images": other_images(context),
        "gpu_type": row_name(context.roles.gpu_type),
        "gpus_per_node": context.roles.gpus_per_node,
        "heterogeneous": len(context.layout.components) > 1,
        "mounts": _mounts(context, identifying),
        "variables": _referenced_variables(context, identifying),
        "profiling": _changed(recipe.profiling),
        "telemetry": _changed(recipe.telemetry) if recipe.telemetry.enabled else {},
        "isolated": recipe.isolate,
        "sessions": context.serving.sessions,
        "simulated": site.simulate,
        "local": site.local,
        "server": site.server,
    }
    return content_id(identifying, resolved, _cluster_settings(context))


def _role_settings(context: Context, role: SizedRole) -> dict[str, Any]:
    spec = role.spec.model_dump(mode="json", exclude_defaults=True, exclude={"args", "engine"})
    sizes = {"workers": role.workers, "gpus": role.gpus, "nodes": len(context.layout.nodes_of(role.name))}
    engine = {"type": role.engine.type} | _changed(role.engine)
    engine_prefix = f"{role.name}.engine." if role.spec.engine else "engine."
    return flatten(role.args | spec | sizes, f"{role.name}.") | flatten(engine, engine_prefix)


def _cluster_settings(context: Context) -> dict[str, Any]:
    """What the cluster file adds to the servers."""
    cluster = context.site.cluster
    hardware = context.roles.hardware
    directives = context.directives
    return {
        "variables": [hardware.env | role.defaults.env for role in context.roles],
        "unset": hardware.unset,
        "devices": hardware.devices,
        "preamble": context.preamble,
        "host_setup": {} if context.recipe.host_setup else _changed(cluster.default_host_setup),
        "container_runtime": cluster.container_runtime,
        "container_args": cluster.container_args,
        "network_interface": cluster.network_interface,
        "directives": {name: directives[name] for name in directives if name.startswith(_HARDWARE_DIRECTIVES)},
    }


def other_images(context: Context) -> list[str]:
    names = [context.recipe.frontend.container_image, *(service.container for service in context.recipe.services)]
    return [context.site.image(name) for name in names if name]


def _mounts(context: Context, settings: dict[str, Any]) -> list[str]:
    """The mounts that can bring the servers something."""
    mounts = []
    for mount in context.mounts:
        source, _, target = mount.partition(":/")
        if tokens.JOB_ID in source:  # a new folder for each job's output
            continue
        if target == "infmax-workspace":  # the clients' scripts
            continue
        if target == "configs" and not (context.recipe.setup_script or "/configs" in str(list(settings.values()))):
            continue
        mounts.append(mount)
    return sorted(mounts)


def _referenced_variables(context: Context, settings: dict[str, Any]) -> dict[str, str]:
    """The values behind `${env:NAME}`. Credentials are left out: a new token makes no new deployment."""
    hardware = context.roles.hardware
    given = settings | hardware.env
    for role in context.roles:
        given |= role.defaults.env
    values = {}
    for path, text in given.items():
        if not isinstance(text, str) or "${env:" not in text:
            continue
        for name in REFERENCE.findall(text):
            value = context.site.environ.get(name, "")
            credential = name in context.secrets or is_secret(name, value) or is_secret(path, value)
            if not credential:
                values[name] = value
    return values


def _changed(section: Model | None) -> dict[str, Any]:
    """The settings of a section that are not at their defaults."""
    if section is None or not section.model_fields_set - {"type"}:
        return {}
    return section.model_dump(mode="json", exclude_defaults=True)

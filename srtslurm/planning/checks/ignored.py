"""Settings that are valid, and yet would have no effect."""

import re
from collections.abc import Iterator

from srtslurm.errors import Problem, did_you_mean
from srtslurm.planning.context import Context
from srtslurm.recipe import schema1
from srtslurm.recipe.document import dotted
from srtslurm.recipe.edits import get
from srtslurm.recipe.model import ROLES
from srtslurm.recipe.points import RawPoint
from srtslurm.site.hardware import row_name

_ROLE_SETTINGS = {
    role: [key for part in ("args", "env") for key in schema1.spellings(("roles", role, part))] for role in ROLES
}


def review(point: RawPoint, context: Context) -> Iterator[Problem]:
    for key, cause, fix in (*_idle_roles(point, context), *_switched_off(context), *_misread(point, context)):
        yield Problem(key, cause, fix, "warning")
    recipe = context.recipe
    roles = context.roles
    site = context.site
    if recipe.dynamo.source and recipe.dynamo.install and not recipe.frontend.uses_dynamo:
        cause = f"Dynamo is not installed, since the frontend is {recipe.frontend.type}"
        yield Problem("dynamo", cause, "remove the section", "note")
    stated = recipe.resources.gpus_per_node or site.cluster.gpus_per_node
    if roles.gpu_type and not stated and row_name(roles.gpu_type) not in site.hardware:
        cause = f"{roles.gpu_type} is not in the hardware table, so nodes are taken to have {roles.gpus_per_node} GPUs"
        fix = f"set gpus_per_node, or {did_you_mean(roles.gpu_type, filter(None, site.hardware))}"
        yield Problem("resources.gpu_type", cause, fix, "warning")


def _idle_roles(point: RawPoint, context: Context) -> Iterator[tuple[str, str, str]]:
    for role, keys in _ROLE_SETTINGS.items():
        if role in context.roles.by_name or context.recipe.isolate:
            continue
        given = [key for key in keys if get(point.data, key)]
        if given and not _used_elsewhere(point, role):
            cause = f"there are no {role} workers, so {dotted(given[0])} is not used"
            yield dotted(given[0]), cause, f"move it to {' or '.join(context.roles.by_name)}, or remove it"


def _used_elsewhere(point: RawPoint, role: str) -> bool:
    """Whether another point of the file has the role. A sweep over layouts keeps settings for every role."""
    data = point.document.data
    topologies = str([get(section, ("topology",)) for section in (data, *data.values())])
    variants = [section for name, section in data.items() if "override_" in name]
    counts = (get(variant, key) for variant in variants for key in schema1.spellings(("roles", role, "workers")))
    return bool(re.search(rf"\d{role[0]}|\{{", topologies, re.IGNORECASE)) or any(counts)


def _switched_off(context: Context) -> Iterator[tuple[str, str, str]]:
    recipe = context.recipe
    switches = [("profiling", recipe.profiling, "type"), ("telemetry", recipe.telemetry, "enabled")]
    switches += [(f"roles.{role.name}.restart", role.spec.restart, "policy") for role in context.roles]
    for key, section, switch in switches:
        if section.model_fields_set and switch not in section.model_fields_set:
            yield key, f"{key} is off, so its settings are not used", f"set {key}.{switch}"
    if recipe.model.stage_dir and not context.model_folder:
        yield "model.stage_dir", "a model from the hub is not staged", "remove stage_dir, or give a folder as the path"


def _misread(point: RawPoint, context: Context) -> Iterator[tuple[str, str, str]]:
    """Values that are accepted, as srtctl accepts them, and probably do not mean what their author thinks."""
    for name in context.recipe.benchmark.zero_is_default:
        if get(point.data, ("benchmark", name)) == 0:
            yield f"benchmark.{name}", f"{name} is 0, which stands for its default", "remove it, or give a number"
    limit = str(get(point.data, ("slurm", "time_limit")))
    if re.fullmatch(r"[1-9]|\d?\d:\d\d", limit):
        cause = f"Slurm reads the time_limit {limit} as {context.time_limit_s / 60:g} minutes, not as hours"
        yield "slurm.time_limit", cause, "write hours:minutes:seconds"

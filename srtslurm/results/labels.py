"""A point's typed records, as the columns that its rows share."""

from collections.abc import Iterable

from srtslurm.results import traffic
from srtslurm.results.columns import limit_text
from srtslurm.results.files import ROLES, Row, worker_labels
from srtslurm.results.timeline import warm_start
from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind, RoleFacts
from srtslurm.rundir.state import Cause, State, StepState

_POINT_FIELDS = (
    "group",
    "zip_index",
    "repeat",
    "batch",
    "deployment_id",
    "benchmark",
    "simulated",
    "profiled",
    "gpus_per_node",
    "model",
    "precision",
    "gpu_type",
    "spec_decoding",
)
# These are not known of a server that the recipe only names.
_DEPLOYMENT_FIELDS = ("topology", "backend", "frontend", "image", "nodes", "total_gpus")
_ROLE_FIELDS = ("tp", "pp", "ep", "dp", "dp_attention", "max_batch")
_TRAFFIC: dict[str, str | None] = {}  # by the id of a load, which its settings decide
_LOG_FACTS = ("kv_cache_tokens", "max_concurrency")


def fact_labels(facts: Facts) -> Row:
    labels = {name: getattr(facts, name) for name in _POINT_FIELDS}
    labels["name"] = facts.recipe_name or facts.name
    labels["point"] = facts.name
    if forced := facts.deployment.get("acceptance_length"):
        labels["acceptance_length"] = forced
    if facts.kv_offload:
        labels["kv_offload"] = facts.kv_offload
    if facts.isolated:
        labels["isolated"] = facts.isolated
    if prefix := _model_prefix(facts):
        labels["model_prefix"] = prefix
    if facts.server:
        labels["external"] = True
        labels["unverified"] = not facts.server_verified
    if facts.server and not facts.total_gpus:
        return labels
    for name in _DEPLOYMENT_FIELDS:
        labels[name] = getattr(facts, name) or None
    for role in ROLES:
        labels |= _role_labels(role, getattr(facts, role))
    return labels


def setting_columns(facts: Facts) -> Row:
    """What the sweep varies, and the server that the load was sent to if it was already up."""
    if not facts.server:
        return facts.settings
    note = "" if facts.server_verified else " (its settings are unverified)"
    return {"server": facts.server + note} | facts.settings


def _role_labels(role: str, shape: RoleFacts) -> Row:
    labels = worker_labels(role, shape.workers, shape.working_gpus)
    if shape.workers and not shape.working_gpus:  # its parallelism could not be read
        labels[f"{role}_gpus"] = None
    elif shape.workers:
        for name in _ROLE_FIELDS:
            labels[f"{role}_{name}"] = getattr(shape, name)
    return labels


def _model_prefix(facts: Facts) -> object:
    """InferenceX's nickname for the model, which its recipes keep in a variable."""
    for load in facts.loads:
        if prefix := load.settings.get("env.MODEL_PREFIX"):
            return prefix
    return facts.deployment.get("environment.MODEL_PREFIX")


def load_labels(load: LoadFacts) -> Row:
    labels: Row = {
        "load_id": load.id,
        "benchmark": load.benchmark,
        "evaluation": load.evaluation,
        "search": load.kind is LoadKind.SEARCH,
        "isl": load.isl,
        "osl": load.osl,
        "dataset": load.dataset,
    }
    if load.kind is not LoadKind.COMMAND:  # only its results can tell what a user's command sent
        labels["prefix_ratio"] = load.prefix_ratio
        labels["traffic"] = _traffic(load)
    if load.kind is LoadKind.SEARCH:
        labels["slo"] = _limits(load)
    return labels


def _traffic(load: LoadFacts) -> str | None:
    if load.id not in _TRAFFIC:
        _TRAFFIC[load.id] = traffic.encode(traffic.of_settings(load.settings))
    return _TRAFFIC[load.id]


def _limits(load: LoadFacts) -> str | None:
    """A search's limits, such as `p99_ttft_ms <= 2000`."""
    limits = []
    for name, limit in load.settings.items():
        if name.startswith("slo.") and limit is not None:
            limits.append(limit_text(name.removeprefix("slo."), limit))
    return ", ".join(limits) or None


def state_labels(state: State) -> Row:
    labels = _step_labels(state.steps.values())
    if state.provenance.mismatches:
        labels["mismatches"] = "; ".join(state.provenance.mismatches)
    if (warm := warm_start(state)) is not None:
        labels["warm_start"] = warm
    if state.packed_with:
        labels["packed"] = True
    return labels


def _step_labels(steps: Iterable[StepState]) -> Row:
    """The slowest worker's load time, and of each role's log facts the smallest, which is the one that binds."""
    labels: Row = {}
    for step in steps:
        if step.role not in ROLES:
            continue
        if step.ready and step.started:
            labels["load_s"] = max(labels.get("load_s", 0), step.ready - step.started)
        for fact in _LOG_FACTS:
            if (value := step.log_facts.get(fact)) is not None:
                column = f"{step.role}_{fact}"
                labels[column] = min(labels.get(column, value), value)
    return labels


def failure_labels(cause: Cause) -> Row:
    where = " on ".join(filter(None, (cause.step, cause.node)))
    return {"point_error": ": ".join(filter(None, (where, cause.error))), "fix": cause.fix or None}

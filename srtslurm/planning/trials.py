"""Turns a recipe with a `tune` section into a search space, and each trial of that space into an ordinary recipe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from srtslurm.benchmarks.sa_bench import SaBench
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import clock
from srtslurm.planning.checks.examine import Verdict, examine, to_schema_2
from srtslurm.planning.roles import SizedRole
from srtslurm.recipe.document import Key, dotted, undotted
from srtslurm.recipe.edits import apply, get, in_full, merge, spelling
from srtslurm.recipe.points import RawPoint
from srtslurm.recipe.tune import Tune
from srtslurm.recipe.validation import validate
from srtslurm.site.site import Site
from srtslurm.tuning.budget import Booking, Budget, book_round
from srtslurm.tuning.records import FULL_WAVES, Role, Space, Trial

SLURM_OVERRUN_S = 60  # Slurm looks at time limits every 30 s, and by default gives a job 30 s more to end
_ROLES: tuple[Role, ...] = ("prefill", "decode")
_CHOSEN_BY_TUNE: tuple[Key, ...] = (
    ("topology",),
    ("isolate",),
    *(("roles", role, "workers") for role in _ROLES),
    *(("benchmark", name) for name in ("concurrencies", "slo", "max_concurrency", "start_concurrency")),
)


@dataclass(frozen=True)
class TuningRecipe:
    source: RawPoint  # in schema 2, with its `tune` section
    site: Site
    space: Space
    budget: Budget  # before anything is spent
    decode_roles: dict[str, SizedRole]  # by shape
    benchmark: SaBench
    _held_gpus: dict[Trial, int] = field(default_factory=dict)

    def point(self, booking: Booking, round_number: int, index: int) -> RawPoint:
        trial = booking.trial
        data = _with_workers(self.source.data, trial)
        data["name"] = f"{self.source.name}_{trial_name(trial)}"
        data["benchmark"] = self._load(trial)
        if trial.interactivity is None:
            data.pop("evaluations", None)
        if trial.decode and trial.max_batch:
            engine = self.decode_roles[trial.decode].engine
            args = get(data, ("roles", "decode", "args")) or {}
            data = apply(data, ("roles", "decode", "args"), engine.with_batch(args, trial.max_batch))
        data = apply(data, ("slurm", "time_limit"), clock(booking.time_limit_s))
        # A job that Slurm started again would have its whole time limit again.
        data = apply(data, ("sbatch_directives", "no-requeue"), True)
        return replace(self.source, data=data, group=f"round{round_number}", zip_index=index)

    def held_gpus(self, trial: Trial) -> int:
        """All the GPUs of a trial's nodes; 0 if it cannot be planned."""
        if trial not in self._held_gpus:
            valid = examine(self.point(Booking(trial, self.budget.time_limit_s), 0, 0), self.site).valid
            self._held_gpus[trial] = valid.facts.nodes * valid.facts.gpus_per_node if valid else 0
        return self._held_gpus[trial]

    def first_round(self) -> list[Booking]:
        bookings = book_round(self.space, [], self.budget, self.held_gpus)
        if not bookings:
            cause = f"no job of {clock(self.budget.time_limit_s)} fits in {self.budget.gpu_hours:g} GPU-hours"
            raise RecipeError(Problem("tune.budget_gpu_hours", cause, "raise it, or lower slurm.time_limit"))
        return bookings

    def _load(self, trial: Trial) -> dict[str, Any]:
        load = dict(in_full("benchmark", self.source.data["benchmark"]))
        if trial.interactivity:
            limits = {"interactivity": trial.interactivity, "median_ttft_ms": self.space.max_median_ttft_ms}
            start = trial.expected_concurrency or 1
            # Far past what is expected, more streams would only queue.
            return merge(load, {"slo": limits, "start_concurrency": start, "max_concurrency": 2 * start + 4})
        waves = max(2, round(self.benchmark.num_prompts_mult * trial.waves / FULL_WAVES))
        short = {"num_prompts_mult": waves, "num_warmup_mult": min(self.benchmark.num_warmup_mult, 1), "steady": None}
        return merge(load, short | {"concurrencies": list(trial.concurrencies)})


def trial_name(trial: Trial) -> str:
    if trial.decode is None:
        return f"prefill_{trial.prefill}"
    if trial.prefill is None:
        return f"decode_{trial.decode}"
    deployment = f"{trial.prefill_workers}x{trial.prefill}_{trial.decode_workers}x{trial.decode}"
    if trial.interactivity:
        return f"search_{trial.interactivity:g}_{deployment}"
    return f"check_{deployment}"


def first_round(point: RawPoint, site: Site) -> list[RawPoint]:
    """The points that `srtslurm tune` would start with. Raises RecipeError."""
    recipe = read_tuning(point, site)
    return [recipe.point(booking, 1, index) for index, booking in enumerate(recipe.first_round())]


def read_tuning(point: RawPoint, site: Site) -> TuningRecipe:
    """Checks every shape, also those that would first run hours later. Raises RecipeError."""
    source = replace(point, data=to_schema_2(point, []))
    tune = _section(source.data)
    if problems := list(_conflicts(source, site)):
        raise RecipeError(*problems)
    pairs = {
        (prefill, decode): _examine_pair(source, site, prefill, decode)
        for prefill in tune.prefill
        for decode in tune.decode
    }
    sized = _sized_shapes(source, tune, pairs)
    context = next(verdict.valid.context for verdict in pairs.values() if verdict.valid)
    benchmark = context.recipe.benchmark
    assert isinstance(benchmark, SaBench)
    if not (benchmark.isl and benchmark.osl and benchmark.osl > 1):
        raise RecipeError(Problem("benchmark", "tune needs the requests' lengths", "give isl, and an osl above 1"))
    if math.isfinite(benchmark.req_rate):
        raise RecipeError(Problem("benchmark.req_rate", "tune finds the rate that each deployment serves", "remove it"))
    space = Space(
        isl=benchmark.isl,
        osl=benchmark.osl,
        max_gpus=tune.max_gpus,
        gpus_per_node=context.roles.gpus_per_node,
        prefill={name: role.gpus for name, role in sized["prefill"].items()},
        decode={name: role.gpus for name, role in sized["decode"].items()},
        interactivity=tune.interactivity,
        max_median_ttft_ms=tune.max_median_ttft_ms,
        max_batch={name: role.shape.max_batch for name, role in sized["decode"].items() if role.shape.max_batch},
    )
    if (least := min(space.prefill.values()) + min(space.decode.values())) > tune.max_gpus:
        raise RecipeError(Problem("tune.max_gpus", f"the smallest deployment has {least} GPUs", "raise max_gpus"))
    budget = Budget(
        gpu_hours=tune.budget_gpu_hours,
        time_limit_s=60 * math.ceil(context.time_limit_s / 60),
        overrun_s=SLURM_OVERRUN_S,
    )
    return TuningRecipe(source, site, space, budget, sized["decode"], benchmark)


def _section(data: dict[str, Any]) -> Tune:
    try:
        return validate(Tune, data["tune"] or {})
    except RecipeError as error:
        raise RecipeError(*(replace(each, key=f"tune.{each.key}".rstrip(".")) for each in error.problems)) from None


def _conflicts(source: RawPoint, site: Site) -> Iterator[Problem]:
    data = source.data
    for key in _CHOSEN_BY_TUNE:
        if get(data, key) is not None:
            yield Problem(dotted(key), f"tune chooses {key[-1]} itself", "remove it")
    for role in _ROLES:
        if get(data, ("roles", role, "nodes")) not in (None, "colocate"):
            yield Problem(f"roles.{role}.nodes", "tune chooses the number of nodes itself", "remove it")
    if get(data, ("roles", "agg")) is not None:
        yield Problem("roles.agg", "tune chooses among disaggregated deployments", "give prefill and decode")
    kind = get(in_full("benchmark", data.get("benchmark")), ("type",))
    if kind is None:
        yield Problem("benchmark", "tune has no load to measure with", "give a benchmark of type sa-bench")
    elif kind != "sa-bench":
        cause = f"tune cannot search under {kind}, whose roles cannot be timed apart"
        yield Problem("benchmark.type", cause, "use sa-bench, or sweep topologies with `srtslurm submit`")
    if data.get("repeat") not in (None, 1):
        yield Problem("repeat", "tune measures each deployment once", "repeat its winners instead")
    if get(data, ("profiling", "type")) not in (None, "none"):
        yield Problem("profiling", "a profiler would slow what tune measures", "profile its winners instead")
    if source.parameters:
        yield Problem("sweep", "tune takes one recipe", "make shapes of what the sweep varies")
    if site.server:
        yield Problem("tune", "tune starts its own servers", "drop --server")


def _with_workers(data: dict[str, Any], trial: Trial) -> dict[str, Any]:
    """The recipe with the trial's shapes and counts in place of its `tune` section."""
    counts = {"prefill": trial.prefill_workers, "decode": trial.decode_workers}
    roles = {}
    for role in _ROLES:
        if name := trial.shape(role):
            roles[role] = merge(get(data, ("roles", role)) or {}, data["tune"][role][name] or {})
    recipe = {name: value for name, value in data.items() if name != "tune"} | {"roles": roles}
    if not trial.isolated:
        return recipe | {"topology": f"{trial.prefill_workers}p{trial.decode_workers}d"}
    (role,) = roles
    roles[role] = merge(roles[role], {"workers": counts[role], "nodes": None})
    return recipe | {"isolate": role}


def _examine_pair(source: RawPoint, site: Site, prefill: str, decode: str) -> Verdict:
    data = _with_workers(source.data, Trial(prefill=prefill, decode=decode, prefill_workers=1, decode_workers=1))
    return examine(replace(source, data=apply(data, ("benchmark", "concurrencies"), 1)), site)


def _sized_shapes(
    source: RawPoint, tune: Tune, pairs: dict[tuple[str, str], Verdict]
) -> dict[Role, dict[str, SizedRole]]:
    """Each shape as a role. Raises the problems of any that can run with no shape of the other role."""
    sized: dict[Role, dict[str, SizedRole]] = {"prefill": {}, "decode": {}}
    for names, verdict in pairs.items():
        for role, name in zip(_ROLES, names, strict=True):
            if verdict.valid:
                sized[role][name] = verdict.valid.context.roles.by_name[role]
    problems = [
        _in_shape(source, problem, dict(zip(_ROLES, names, strict=True)))
        for names, verdict in pairs.items()
        if names[0] not in sized["prefill"] or names[1] not in sized["decode"]
        for problem in verdict.problems
        if problem.level in ("error", "unfit")
    ]
    if problems:
        raise RecipeError(*dict.fromkeys(problems))
    return {
        "prefill": {name: sized["prefill"][name] for name in tune.prefill},
        "decode": {name: sized["decode"][name] for name in tune.decode},
    }


def _in_shape(source: RawPoint, problem: Problem, names: dict[Role, str]) -> Problem:
    """A problem with a role, moved to the shape unless it is about a key that only the role gives."""
    key = undotted(problem.key)
    for role, name in names.items():
        if key[:2] != ("roles", role):
            continue
        shape_key = ("tune", role, name, *key[2:])
        if _gives(source.data, shape_key) or not _gives(source.data, key):
            return replace(problem, key=dotted(shape_key), cause=f"{name}: {problem.cause}", level="error")
    return replace(problem, level="error")


def _gives(data: dict[str, Any], key: Key) -> bool:
    section = get(data, key[:-1])
    return isinstance(section, dict) and spelling(section, str(key[-1])) in section

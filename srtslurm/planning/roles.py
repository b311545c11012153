"""Works out each role's engine, settings and size from whichever of them the recipe states."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from srtslurm.engines import DEFAULT_ENGINE, ENGINES
from srtslurm.engines.base import Engine, Shape
from srtslurm.engines.flags import parse_words, without
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags
from srtslurm.recipe.model import ROLES, Recipe, Role, parse_topology
from srtslurm.rundir.records import value_class
from srtslurm.site.hardware import EngineDefaults, Hardware, row_name
from srtslurm.site.site import Site


@value_class
class SizedRole:
    name: str
    spec: Role
    engine: Engine
    defaults: EngineDefaults
    args: Flags  # for its command
    effective: Flags  # what the engine will make of those and the extra arguments
    shape: Shape
    workers: int
    gpus: int  # for each worker

    @cached_property
    def states_parallelism(self) -> bool:
        return any(name in self.effective for name in self.engine.flag_names.parallelism)

    @property
    def working_gpus(self) -> int:
        """The GPUs of a worker that its parallelism uses."""
        if self.states_parallelism and self.shape.gpus:
            return min(self.shape.gpus, self.gpus)
        return self.gpus  # it may be set some other way, and too few GPUs would inflate per-GPU figures

    @property
    def gpus_known(self) -> bool:
        """Whether `working_gpus` is a fact, rather than only the most that it can be."""
        return not self.shape.unreadable or self.gpus == 1

    @property
    def capacity(self) -> int | None:
        """The requests that all its workers run at once."""
        return self.shape.max_batch * self.workers if self.shape.max_batch else None


@value_class
class Roles:
    by_name: dict[str, SizedRole]
    gpu_type: str
    hardware: Hardware
    gpus_per_node: int

    def __iter__(self) -> Iterator[SizedRole]:
        return iter(self.by_name.values())

    @property
    def decoding(self) -> SizedRole:
        """The role that answers clients."""
        return list(self.by_name.values())[-1]

    @property
    def topology(self) -> str:
        return "".join(f"{role.workers}{role.name[0]}" for role in self)


def within_args(role: str, problems: Iterable[Problem], extra_args: Sequence[str] = ()) -> list[Problem]:
    """Gives an engine's problems their whole key."""
    keyed = []
    for problem in problems:
        if problem.key.startswith("/"):
            keyed.append(replace(problem, key=problem.key[1:]))
            continue
        extra = any(problem.key.startswith(name) for name, _ in parse_words(extra_args))
        key = f"roles.{role}.extra_args" if extra else f"roles.{role}.args.{problem.key}"
        keyed.append(replace(problem, key=key, cause=f"{role}: {problem.cause}"))
    return keyed


def size_roles(recipe: Recipe, site: Site) -> Roles:
    gpu_type = recipe.resources.gpu_type or site.cluster.default_gpu_type
    hardware = site.hardware.get(row_name(gpu_type)) or site.hardware[""]
    per_node = recipe.resources.gpus_per_node or site.cluster.gpus_per_node or hardware.gpus_per_node
    counts = parse_topology(recipe.topology) if recipe.topology else {}
    given: dict[str, Role] = {str(name): role for name, role in recipe.roles.items()}
    specs = {name: given.get(name, Role.default()) for name in ROLES if name in (counts or given)}
    if site.server and not specs:  # a recipe for someone else's server need not say what that is
        specs = {"agg": Role.default()}
    if list(specs) not in (["prefill", "decode"], ["agg"], [recipe.isolate]):
        cause = f"the recipe has {' and '.join(specs) or 'no'} workers"
        raise RecipeError(Problem("roles", cause, "give it prefill and decode, or agg alone"))
    problems = list(_disagreements(recipe, counts, specs))
    roles = {}
    for name, spec in specs.items():
        try:
            roles[name] = _size(name, spec, recipe, counts, hardware, per_node)
        except RecipeError as error:
            problems += error.problems
    if problems:
        raise RecipeError(*problems)
    return Roles(roles, gpu_type, hardware, per_node)


def _disagreements(recipe: Recipe, counts: dict[str, int], specs: dict[str, Role]) -> Iterator[Problem]:
    if counts and recipe.roles and not counts.keys() & recipe.roles.keys():
        cause = f"topology {recipe.topology} has no use for the settings of {' and '.join(recipe.roles)}"
        yield Problem("topology", cause, f"give settings to {' and '.join(counts)}")
    for name, spec in specs.items():
        if spec.workers and counts and spec.workers != counts[name]:
            cause = f"{name} has {spec.workers} workers, but topology {recipe.topology} has {counts[name]}"
            yield Problem(f"roles.{name}.workers", cause, "remove it: the topology is enough")
        if spec.nodes == "colocate" and name != "decode":
            yield Problem(f"roles.{name}.nodes", "only decode can be colocated", "give a number, or leave it out")
        if any(other.engine for other in specs.values()) and (recipe.engine or not spec.engine):
            yield Problem(
                f"roles.{name}.engine", "engines are named in two ways", "name one at the top, or on every role"
            )


def _size(
    name: str, spec: Role, recipe: Recipe, counts: dict[str, int], hardware: Hardware, per_node: int
) -> SizedRole:
    engine = spec.engine or recipe.engine or ENGINES[DEFAULT_ENGINE].default()
    defaults = hardware.engines.get(engine.type) or EngineDefaults.default()
    env = hardware.env | defaults.env | spec.env | recipe.environment
    workers = _worker_count(name, spec, counts)
    with _keyed_within(name, spec):
        args = engine.settings(spec.args)
        if defaults.args:
            args = _over_defaults(engine, args, engine.settings(defaults.args))
        effective = engine.effective(args, spec.extra_args)
        shape = _shape(engine, effective, env)
    gpus = _held_gpus(name, spec, shape, workers, per_node)
    with _keyed_within(name, spec):
        if filling := engine.filling(effective, gpus):
            args = args | filling
            effective = effective | filling
            shape = _shape(engine, effective, env)
    if engine.acceptance_length and name != "prefill" and shape.forced_acceptance != engine.acceptance_length:
        key = f"roles.{name}.engine" if spec.engine else "engine"
        cause = f"{name}'s args turn on no speculative decoding whose acceptance could be forced"
        raise RecipeError(Problem(f"{key}.acceptance_length", cause, "turn it on there, or remove this key"))
    return SizedRole(name, spec, engine, defaults, args, effective, shape, workers, gpus)


@contextlib.contextmanager
def _keyed_within(name: str, spec: Role) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise RecipeError(*within_args(name, error.problems, spec.extra_args)) from None


def _shape(engine: Engine, effective: Flags, env: dict[str, str]) -> Shape:
    """What the engine reads from its flags, and from the variables that bear on that."""
    shape = engine.shape(effective)
    for variable in engine.size_variables:
        if env.get(variable, "1") != "1":
            shape = replace(shape, gpus=None, unreadable=f"{variable} may change its parallelism")
    forced = engine.forced_acceptance(effective, env) if shape.spec_decoding != "none" else None
    if forced is None:
        return shape
    try:
        length = float(str(forced))
    except ValueError:
        cause = f"the forced acceptance length is {forced}, which cannot be recorded with the results"
        raise RecipeError(Problem("/engine.acceptance_length", cause, "give it as a number, in this key")) from None
    return replace(shape, forced_acceptance=length) if length > 0 else shape


def _over_defaults(engine: Engine, args: Flags, defaults: Flags) -> Flags:
    """Puts a role's flags over the hardware's, also where the two spell a setting differently."""
    names = engine.flag_names
    stated = [names.spellings(full) for full in map(names.resolve, args) if full]
    return without(names, defaults, *stated) | args


def _worker_count(name: str, spec: Role, counts: dict[str, int]) -> int:
    if stated := spec.workers or counts.get(name):
        return stated
    if name == "agg" and spec.nodes in (None, 1):
        return 1
    raise RecipeError(Problem(f"roles.{name}.workers", f"{name} has no workers", "give their number, or a topology"))


def _held_gpus(name: str, spec: Role, shape: Shape, workers: int, per_node: int) -> int:
    gpus = spec.gpus or shape.gpus or per_node
    if isinstance(spec.nodes, int) and not spec.gpus:
        gpus, spare = divmod(spec.nodes * per_node, workers)
        if spare:
            cause = f"{name}'s {spec.nodes * per_node} GPUs do not divide among {workers} workers"
            fix = "state the GPUs per worker, or change a count"
            raise RecipeError(Problem(f"roles.{name}.workers", cause, fix, "unfit"))
    if gpus > per_node and gpus % per_node:
        cause = f"a {name} worker's {gpus} GPUs do not divide into nodes of {per_node}"
        raise RecipeError(Problem(f"roles.{name}.gpus", cause, f"use a multiple of {per_node}", "unfit"))
    return gpus

"""Mistakes that a valid recipe can still hold."""

import math
import re
from collections.abc import Iterable, Iterator

from srtslurm.errors import Problem, RecipeError
from srtslurm.planning.placement import MAX_NODES, Layout
from srtslurm.planning.roles import Roles, SizedRole
from srtslurm.recipe.edits import get
from srtslurm.recipe.model import Recipe

# Published sweeps overfill decode on purpose, to keep it busy while other requests are in prefill.
OVERFILL = 2
_GRAPH_EXCESS = 4
_MOVING_TAGS = re.compile(r"(latest|nightly|main|master|dev|head)(-(cu|rocm)\w+|-x86_64|-aarch64|-arm64|-amd64)*")


def review(recipe: Recipe, roles: Roles) -> Iterator[Problem]:
    for role in roles:
        yield from _parallelism(role)
        yield from _context_length(recipe, role)
    if len(roles.by_name) == 2:
        yield from _agreement(roles.by_name["prefill"], roles.by_name["decode"])
    yield from _load(recipe, roles.decoding)
    benchmark = recipe.benchmark
    if len(set(benchmark.concurrencies)) < len(benchmark.concurrencies):
        cause = "a concurrency is listed twice, and will be measured once"
        yield Problem("benchmark.concurrencies", cause, "drop the repeat; num_warmup_mult adds warm-up", "warning")
    if benchmark.holds and (benchmark.isl or benchmark.concurrencies):
        cause = "the benchmark is manual, so the job will hold its GPUs and measure nothing"
        yield Problem("benchmark.type", cause, "set type: sa-bench to run this load", "warning")


def _flag(role: SizedRole, names: Iterable[str]) -> str:
    """The key of the first of these flags that the role sets, or else of its flags as a whole."""
    for name in names:
        if name.partition(".")[0] in role.args:
            return f"roles.{role.name}.args.{name}"
    return f"roles.{role.name}.args"


def _parallelism(role: SizedRole) -> Iterator[Problem]:
    if role.shape.unreadable:
        cause = f"{role.name}: {role.shape.unreadable}, so figures per GPU will be empty"
        yield Problem(f"roles.{role.name}.args", cause, "state every parallel size in args", "warning")
        return
    if not (needed := role.shape.gpus) or needed == role.gpus:
        return
    key = _flag(role, role.engine.flag_names.parallelism)
    if needed > role.gpus:
        cause = f"{role.name}'s parallelism needs {needed} GPUs, but a worker has {role.gpus}"
        yield Problem(key, cause, "lower it, or give the worker more GPUs", "unfit")
    elif not role.states_parallelism:
        cause = (
            f"{role.name}'s args set no parallelism, yet all {role.gpus} GPUs of a worker will be counted as working"
        )
        yield Problem(key, cause, "set its tensor parallelism; the engine's default is one GPU", "note")


def _context_length(recipe: Recipe, role: SizedRole) -> Iterator[Problem]:
    benchmark = recipe.benchmark
    context = role.shape.context
    if not (context and benchmark.sends_lengths and benchmark.isl and benchmark.osl):
        return
    needed = benchmark.isl
    sum_of = "isl"
    if role.name != "prefill" or role.engine.prefill_sees_output:
        needed += benchmark.osl
        sum_of = "isl + osl"
    if context < needed:
        cause = f"{role.name}'s context of {context} tokens is shorter than {sum_of}, {needed}"
        yield Problem(_flag(role, role.engine.flag_names.context), cause, "raise it", "unfit")


def _agreement(prefill: SizedRole, decode: SizedRole) -> Iterator[Problem]:
    pairs = {"served-model-name": [role.engine.served_name(role.args) for role in (prefill, decode)]}
    if prefill.engine.type == decode.engine.type:
        for name in decode.engine.must_agree:
            pairs[name] = [get(role.args, tuple(name.split("."))) for role in (prefill, decode)]
    for name, (one, other) in pairs.items():
        values = {str(one).lower(), str(other).lower()}
        if len(values) > 1 and values.isdisjoint({"none", "auto", "default"}):
            cause = f"{name} is {one} for prefill but {other} for decode, which cannot work together"
            yield Problem(f"roles.decode.args.{name}", cause, "give both the same")


def _load(recipe: Recipe, role: SizedRole) -> Iterator[Problem]:
    if not (most := max(recipe.benchmark.measured, default=0)):
        return
    shape = role.shape
    capacity = role.capacity
    if capacity and most > OVERFILL * capacity:
        cause = f"concurrency {most} is far beyond the {capacity} requests that {role.name} runs at once"
        yield Problem("benchmark.concurrencies", cause, "raise the batch cap; the rest only queue", "warning")
    per_rank = math.ceil(min(most, capacity or most) / (role.workers * shape.dp))
    if not shape.graph_max:
        return
    key = _flag(role, role.engine.flag_names.graph_max)
    if per_rank > shape.graph_max:
        cause = (
            f"concurrency {most} puts {per_rank} requests on a rank, past its largest CUDA graph of {shape.graph_max}"
        )
        yield Problem(key, cause, "raise that maximum; larger batches run without graphs", "warning")
    captured = min(shape.graph_max, (shape.max_batch or math.inf) / shape.dp)  # a batch cap bounds it too
    if not recipe.evaluations and captured >= max(_GRAPH_EXCESS * per_rank, per_rank + 64):
        cause = f"{role.name} captures CUDA graphs for {captured:.0f} requests, but no rank gets more than {per_rank}"
        yield Problem(key, cause, "lower it, since capturing takes minutes", "warning")


def require_few_nodes(roles: Roles, layout: Layout) -> None:
    if layout.nodes > MAX_NODES:
        largest = max(roles, key=lambda role: role.spec.nodes if isinstance(role.spec.nodes, int) else role.workers)
        key = f"roles.{largest.name}.{'nodes' if isinstance(largest.spec.nodes, int) else 'workers'}"
        cause = f"the point has {layout.nodes:,} nodes, over the limit of {MAX_NODES:,}"
        raise RecipeError(Problem(key, cause, "check its counts"))


def review_layout(roles: Roles, layout: Layout) -> Iterator[Problem]:
    for role in roles:
        span = role.gpus // roles.gpus_per_node
        if span > 1 and role.working_gpus <= role.gpus - roles.gpus_per_node:
            cause = f"a {role.name} worker holds {span} nodes, but its parallelism uses {role.working_gpus} GPUs"
            yield Problem(f"roles.{role.name}.nodes", cause, "lower its nodes, so that none stands idle", "warning")
    if idle := len(layout.engine_nodes) - len(layout.nodes_of()):
        spare = (r for r in roles if isinstance(r.spec.nodes, int) and r.spec.nodes > len(layout.nodes_of(r.name)))
        key = f"roles.{next(spare, roles.decoding).name}.nodes"
        cause = f"{idle} of {layout.nodes} nodes would stand idle"
        yield Problem(key, cause, "lower the count, or leave it out", "warning")


def review_image(image: str) -> Iterator[Problem]:
    if image.startswith("/") or "@sha256:" in image or "/" not in image:  # a file, pinned, or an alias
        return
    tag = image.rpartition("/")[2].partition(":")[2] or "latest"
    if re.search(r"nightly-([\w.]+-)*[0-9a-f]{7,40}\b", tag):
        cause = f"{image} is a per-commit nightly, and registries prune those within weeks"
        yield Problem("model.container", cause, "import it to a file now, or use a release", "warning")
    elif _MOVING_TAGS.fullmatch(tag):
        cause = f"the tag {tag} moves, so a later run would measure another image"
        yield Problem("model.container", cause, "name a release or a digest", "warning")

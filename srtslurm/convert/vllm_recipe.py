"""Turns a model file of vllm-project/recipes into a recipe that has passed our own checks."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from srtslurm.convert import vllm_layers
from srtslurm.convert.vllm_choice import DISAGGREGATED, Choice, ImportOptions, choose, features
from srtslurm.convert.vllm_format import Feature, ModelSource, unknown_keys
from srtslurm.engines.base import Shape
from srtslurm.engines.vllm import VLLM
from srtslurm.errors import Problem, RecipeError
from srtslurm.planning.checks.examine import examine
from srtslurm.recipe import document
from srtslurm.recipe.expand import expand
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site

ROUTER_IMAGE = "vllm/vllm-router:v0.1.17"

# The plan sets these, from the nodes and ports that the job gets.
_WIRING_FLAGS = {"host", "port", "data-parallel-hybrid-lb", "data-parallel-size-local"}
_WIRING_ENV = re.compile(r"VLLM_NIXL_SIDE_CHANNEL_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES")
_WIRING_VALUE = re.compile(r"\$(IFACE_NAME|HEAD_IP|(PREFILL|DECODE)_NODE_\d+)")
_SITE = Site(Cluster.model_construct())


@dataclass(frozen=True)
class Imported:
    text: str
    messages: list[str]  # also at the head of the text, as comments


def convert(source: ModelSource, options: ImportOptions) -> Imported:
    choice = choose(source, options)
    enabled = features(choice, options)
    try:
        recipe, findings = _recipe(choice, enabled)
    except RecipeError as error:
        raise source.refuse((), error.problems[0].cause, error.problems[0].fix) from None
    except ValueError as error:
        raise source.refuse(("model", "base_args"), str(error), "put its flag before it") from None
    body = yaml.dump(recipe, Dumper=document.Dumper, sort_keys=False, width=1_000_000)
    findings += [*_remarks(choice, enabled), *_left_in_guide(source.spec.guide, recipe), *_check(source, body)]
    is_verified = source.spec.meta.hardware.get(choice.profile.id) == "verified"
    lines = [
        f"{Path(source.document.file).name} of vllm-project/recipes: variant {choice.variant_name}, {choice.strategy}.",
        f"Features: {', '.join(enabled) or 'none'}.",
        f"{choice.profile.id} {'is' if is_verified else 'is not'} marked verified for this model.",
        *(f"{finding.level}: {finding.cause}; {finding.fix}" for finding in dict.fromkeys(findings)),
    ]
    # A line break in the file's own text would end the comment.
    lines = ["".join(char if char.isprintable() else " " for char in line) for line in lines]
    return Imported("".join(f"# {line}\n" for line in lines) + body, lines)


def _note(cause: str, fix: str, level: str = "note") -> Problem:
    return Problem("", cause, fix, level)


def _recipe(choice: Choice, enabled: dict[str, Feature]) -> tuple[dict[str, Any], list[Problem]]:
    profile = choice.profile
    divided = choice.strategy == DISAGGREGATED
    model = choice.variant.model_id or choice.source.spec.model.model_id
    last = [word for feature in enabled.values() for word in feature.args or ()]
    roles: dict[str, dict[str, Any]] = {}
    findings: list[Problem] = []
    shapes: list[Shape] = []
    routed = divided
    names = ("prefill", "decode") if divided else ("agg",)
    for name in names:
        args, env = vllm_layers.stack(choice, name, last)
        # Under hybrid balancing each node serves only its own ranks, so without a router the others would idle.
        routed |= "data-parallel-hybrid-lb" in args
        args = {flag: value for flag, value in args.items() if flag not in _WIRING_FLAGS}
        env = {k: v for k, v in env.items() if not (_WIRING_ENV.fullmatch(k) or _WIRING_VALUE.fullmatch(v))}
        roles[name] = {"env": env, "args": args}
        shapes.append(VLLM.model_construct().shape(args))
        findings += [*_fit(choice, name, shapes[-1]), *_loose_ends(args | env)]
    if divided and not any(map(choice.nodes_of, roles)):
        if sum(shape.gpus or 1 for shape in shapes) <= profile.gpu_count:
            roles["decode"] = {"nodes": "colocate", **roles["decode"]}
        else:
            findings.append(_note("the two roles' ranks do not fit the one node they would share", "each has its own"))
    recipe = {
        "schema": 2,
        "name": f"{model.rpartition('/')[2]}-{profile.id}-{choice.strategy}".lower(),
        "model": {"path": f"hf:{model}", "container": vllm_layers.image(choice), "precision": choice.variant.precision},
        "resources": {"gpu_type": profile.id, "gpus_per_node": profile.gpu_count},
        "slurm": {"time_limit": "2:00:00"},
        "health_check": {"max_attempts": 360},
        "engine": "vllm",
        "frontend": _router(choice, shapes) if routed else {"type": "vllm"},
        "topology": "1p1d" if divided else "1a",
        "roles": roles,
        "benchmark": _benchmark(choice, shapes),
    }
    if profile.brand == "AMD":
        findings += _mend_for_amd(recipe)
    return recipe, findings


def _router(choice: Choice, shapes: list[Shape]) -> dict[str, Any]:
    own = choice.overrides.router
    usual = choice.source.strategies[choice.strategy].router
    args: dict[str, Any] = {"policy": own.policy or usual.policy or "round_robin"}
    # The router names a rank in each request, so it may only count ranks that both pools have on every node.
    ranks = min(min(shape.dp, choice.profile.gpu_count // (shape.tp * shape.pp)) for shape in shapes)
    ranks = own.intra_node_data_parallel_size or ranks
    if len(shapes) > 1 and ranks > 1:
        args["intra-node-data-parallel-size"] = ranks
    return {"type": "vllm-router", "container_image": ROUTER_IMAGE, "enable_multiple_frontends": False, "args": args}


def _fit(choice: Choice, role: str, shape: Shape) -> Iterator[Problem]:
    profile = choice.profile
    needed = choice.variant.vram_minimum_gb
    gpus = shape.gpus or profile.gpu_count
    offered = max(1, choice.nodes_of(role))
    nodes = math.ceil(gpus / profile.gpu_count)
    key = ("variants", choice.variant_name, "vram_minimum_gb")
    cause = f"the {choice.variant_name} variant needs {needed:g} GB"
    if needed > nodes * profile.vram_gb:
        cause += f", and {nodes} {profile.id} node{'s have' if nodes > 1 else ' has'} {nodes * profile.vram_gb:g}"
        wider = "a multi_node --strategy" if choice.strategy.startswith("single") else "more --nodes"
        raise choice.source.refuse(key, cause, f"it cannot fit: choose a smaller --variant, or {wider}")
    if needed > (held := gpus * profile.vram_gb / profile.gpu_count):
        yield _note(f"{cause}, and a worker's {gpus} GPUs have {held:g}", "raise its parallelism", "warning")
    if nodes != offered:
        cause = f"the file's own flags give a worker {gpus} GPUs, so it takes {nodes} nodes, not {offered}"
        if choice.nodes:
            raise choice.source.refuse((), cause, "drop --nodes, or choose another --strategy")
        yield _note(cause, "the recipe follows the flags", "warning")
    if (stated := profile.number(choice.overrides.role(role).nodes)) and stated != nodes and not choice.nodes:
        yield _note(f"the file suggests {stated} nodes for {role}, which has {nodes}", f"pass --nodes {stated}")


def _loose_ends(settings: dict[str, Any]) -> Iterator[Problem]:
    for name, value in settings.items():
        if re.search(r"\$[{A-Z]", str(value)):
            yield _note(f"{name} is {value}, and no shell will expand that", "write its value", "warning")
        elif re.fullmatch(r"\S+\.(py|jinja|json|ya?ml)", str(value)):
            yield _note(f"{name} names the file {value}", "mount it with extra_mount unless the image has it")


def _mend_for_amd(recipe: dict[str, Any]) -> list[Problem]:
    findings = []
    for role in recipe["roles"].values():
        if "VLLM_ROCM_USE_AITER" not in role["env"]:
            role["env"]["VLLM_ROCM_USE_AITER"] = "0"
            findings.append(_note("the file leaves AITER off, and our hardware table would turn it on", "it stays off"))
        if "NixlConnector" in str(role["args"].get("kv-transfer-config")) and "decode" in recipe["roles"]:
            del role["args"]["kv-transfer-config"]
            recipe["engine"] = {"type": "vllm", "connector": "moriio"}
            findings.append(_note("the strategy names NIXL whatever the hardware", "on AMD the recipe uses MoRI-IO"))
    return findings


def _benchmark(choice: Choice, shapes: list[Shape]) -> dict[str, Any]:
    """A first benchmark that the servers can take, since their files have none."""
    contexts = filter(None, (shape.context or choice.source.spec.model.context_length for shape in shapes))
    length = min([1024, *(context // 2 for context in contexts)])
    most = min(64, shapes[-1].max_batch or 64, shapes[-1].graph_max or 64)
    return {"type": "sa-bench", "isl": length, "osl": length, "concurrencies": sorted({1, min(8, most), most})}


def _remarks(choice: Choice, enabled: dict[str, Feature]) -> Iterator[Problem]:
    source = choice.source
    spec = source.spec
    if not source.checkout:
        yield _note("no taxonomy.yaml and strategies/ lie above the file", "our own hardware and strategies were used")
    for key in unknown_keys(spec):
        cause = f"unknown key {'.'.join(map(str, key))} on line {source.document.line(key)}"
        yield _note(cause, "it was not applied", "warning")
    for key, first, last in source.document.repeats:
        yield _note(f"{key[-1]} is given twice, on lines {first} and {last}", "the last was used", "warning")
    if version := choice.variant.min_vllm_version or spec.model.min_vllm_version:
        yield _note(f"the model needs vLLM {version} or newer", "keep to that if you change the image")
    for need in spec.dependencies:
        if not need.optional and choice.profile.brand in (need.brand or choice.profile.brand):
            yield _note(f"the file asks for `{need.command}`", "put it in a setup_script if the image lacks it")
    for name in (name for name, feature in enabled.items() if feature.companion):
        yield _note(f"{name} needs a second process, which is not started", "add it to services", "warning")
    if "embedding" in spec.meta.tasks:
        yield _note("an embedding model generates no tokens", "readiness and sa-bench both need them", "warning")


def _left_in_guide(guide: str, recipe: dict[str, Any]) -> Iterator[Problem]:
    """A guide is prose for people, and can hold settings that its author never put into the data."""
    commands = " ".join(re.findall(r"vllm serve .*", guide.replace("\\\n", " ")))
    known = {name.partition(".")[0] for role in recipe["roles"].values() for name in role["args"]} | _WIRING_FLAGS
    named = (name.replace("_", "-") for name in re.findall(r" --([\w-]+)", commands))
    if missing := [name for name in dict.fromkeys(named) if name not in known]:
        yield _note(f"commands in the file's guide also set {', '.join(missing)}", "add those that suit this hardware")


def _check(source: ModelSource, text: str) -> list[Problem]:
    """Reads the recipe back as `check` will."""
    (point,) = expand(document.parse(text, source.document.file))
    verdict = examine(point, _SITE)
    if not verdict.planned:
        problem = next(problem for problem in verdict.problems if problem.level in ("error", "unfit"))
        raise source.refuse((), f"the recipe could not run: {problem.cause}", problem.fix)
    return verdict.problems

"""Stacks a model file's layers into the image, and into each role's flags and variables."""

import re
from collections.abc import Iterable

from srtslurm.convert.vllm_choice import Choice
from srtslurm.convert.vllm_format import Layer
from srtslurm.engines.base import kebab
from srtslurm.fields import Flags

_TP, _PP, _DP = (f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data"))
_SHORT = {"-tp": _TP, "-pp": _PP, "-dp": _DP, "-ep": "--enable-expert-parallel", "-sc": "--speculative-config"}
# Their builder keeps these only for the NVL72 racks.
_RACK_ONLY = {"VLLM_USE_NCCL_SYMM_MEM", "NCCL_CUMEM_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "UCX_NET_DEVICES"}


def image(choice: Choice) -> str:
    model, brand = choice.source.spec.model, choice.profile.brand.lower()
    exact = choice.variant.hardware_overrides.get(choice.profile.id)
    if exact and exact.docker_image and isinstance(exact.docker_image, str):
        return exact.docker_image
    for given in (choice.variant.docker_image, model.docker_image):
        # An image that names no brand is a CUDA one.
        found = given[brand] if isinstance(given, dict) and brand in given else given if brand == "nvidia" else ""
        name = found.get("cu130") or found.get("cu129") if isinstance(found, dict) else found
        if name and isinstance(name, str):
            return name
    return f"vllm/vllm-openai{'-rocm' * (brand == 'amd')}:{'nightly' if model.nightly_required else 'latest'}"


def stack(choice: Choice, role: str, last: Iterable[str]) -> tuple[Flags, dict[str, str]]:
    """A role's flags and variables. The words in `last` go over all the layers."""
    spec, profile, variant, overrides = choice.source.spec, choice.profile, choice.variant, choice.overrides
    by_family = profile.by_family(overrides.hardware_overrides)
    layers = [
        spec.model,
        variant,
        variant.hardware_overrides.get(profile.id),
        choice.source.strategies[choice.strategy].role(role),
        Layer(vllm_args=tuple(_parallelism(choice, role))),
        Layer(env=overrides.env),
        overrides.role(role),
        *([by_family] if by_family else (profile.by_family(owner.hardware_overrides) for owner in (spec, variant))),
        overrides.hardware_overrides.get(profile.id),
        overrides.role(role).hardware_overrides.get(profile.id),
    ]
    words: list[str] = []
    env: dict[str, str] = {}
    for layer in filter(None, layers):
        words += [*layer.base_args, *layer.extra_args, *layer.vllm_args]
        env |= layer.base_env | layer.env | layer.extra_env
    if role != "agg" and profile.id not in ("gb200", "gb300"):
        env = {name: value for name, value in env.items() if name not in _RACK_ONLY}
    return parse([*words, *last]), env


def _parallelism(choice: Choice, role: str) -> list[str]:
    profile, mode, nodes = choice.profile, choice.mode(role), choice.nodes_of(role)
    local = profile.gpu_count
    gpus = nodes * local or local // 2
    if choice.strategy == "single_node_tp":
        fits_one = 0 < choice.variant.vram_minimum_gb <= profile.vram_gb / local
        stated = profile.number(choice.variant.tp) or profile.number(choice.overrides.tp)
        sizes = {_TP: min(stated or (1 if fits_one else local), local)}
    elif mode in ("tp_pp", "tp_dp"):
        sizes = {_TP: local, _PP if mode == "tp_pp" else _DP: nodes}
    elif mode != "dep":
        sizes = {_TP: gpus}
    elif role != "agg" and (tp := profile.number(choice.overrides.role(role).tp)):
        sizes = {_TP: tp, _DP: max(1, nodes) * max(1, local // tp)}
    else:
        sizes = {_DP: max(gpus, local)}
    experts = ["--enable-expert-parallel"] * (role != "agg" and mode != "tp")
    return [*(f"{flag}={size}" for flag, size in sizes.items()), *experts]


def parse(words: Iterable[str]) -> Flags:
    """As vLLM's parser reads them: the last of a flag wins, however each is spelt. Raises ValueError."""
    values: dict[str, list[str]] = {}
    name = ""
    for word in filter(None, words):
        if flag := re.fullmatch(r"(--?[A-Za-z][^\s=]*)(?:(?:=|\s+)(.*))?", word.strip(), re.DOTALL):
            (name,) = kebab({_SHORT.get(flag[1], flag[1]): None})
            values.pop(name.removeprefix("no-") if name.startswith("no-") else f"no-{name}", None)
            values[name] = [] if flag[2] is None else [flag[2]]
        elif name:
            values[name].append(word)
        else:
            raise ValueError(f"{word} follows no flag")
    return {name: _typed(given[0]) if len(given) == 1 else given or True for name, given in values.items()}


def _typed(text: str) -> str | float:
    """A number only where it would be written back the same."""
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    return float(text) if re.fullmatch(r"[0-9]+\.[0-9]+", text) and str(float(text)) == text else text

"""Stacks a model file's layers into the image, and into each role's flags and variables."""

import re
from collections.abc import Iterable

from srtslurm.convert.vllm_choice import Choice
from srtslurm.convert.vllm_format import Layer
from srtslurm.engines.flags import kebab
from srtslurm.fields import Flags

_TP = "--tensor-parallel-size"
_PP = "--pipeline-parallel-size"
_DP = "--data-parallel-size"
_SHORT = {"-tp": _TP, "-pp": _PP, "-dp": _DP, "-ep": "--enable-expert-parallel", "-sc": "--speculative-config"}
# Their builder keeps these only for the NVL72 racks.
_RACK_ONLY = {"VLLM_USE_NCCL_SYMM_MEM", "NCCL_CUMEM_ENABLE", "NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "UCX_NET_DEVICES"}


def image(choice: Choice) -> str:
    model = choice.source.spec.model
    brand = choice.profile.brand.lower()
    exact = choice.variant.hardware_overrides.get(choice.profile.id)
    if exact and exact.docker_image and isinstance(exact.docker_image, str):
        return exact.docker_image
    for layer in (choice.variant, model):
        if name := _image_for(layer, brand):
            return name
    repository = "vllm/vllm-openai-rocm" if brand == "amd" else "vllm/vllm-openai"
    tag = "nightly" if model.nightly_required else "latest"
    return f"{repository}:{tag}"


def _image_for(layer: Layer, brand: str) -> str:
    """A layer gives one image, or one for each brand, or one for each version of CUDA."""
    images: object = layer.docker_image
    if isinstance(images, dict) and brand in images:
        images = images[brand]
    elif brand != "nvidia":
        return ""  # an image that names no brand is a CUDA one
    if isinstance(images, dict):
        images = images.get("cu130") or images.get("cu129")
    return images if isinstance(images, str) else ""


def stack(choice: Choice, role: str, last: Iterable[str]) -> tuple[Flags, dict[str, str]]:
    """A role's flags and variables. The words in `last` go over all the layers."""
    spec = choice.source.spec
    profile = choice.profile
    variant = choice.variant
    overrides = choice.overrides
    by_family = [profile.by_family(overrides.hardware_overrides)]
    if not by_family[0]:
        by_family = [profile.by_family(spec.hardware_overrides), profile.by_family(variant.hardware_overrides)]
    layers = [
        spec.model,
        variant,
        variant.hardware_overrides.get(profile.id),
        choice.source.strategies[choice.strategy].role(role),
        Layer(vllm_args=tuple(_parallelism(choice, role))),
        Layer(env=overrides.env),
        overrides.role(role),
        *by_family,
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
    profile = choice.profile
    mode = choice.mode(role)
    nodes = choice.nodes_of(role)
    local = profile.gpu_count
    gpus = nodes * local or local // 2
    if choice.strategy == "single_node_tp":
        fits_one = 0 < choice.variant.vram_minimum_gb <= profile.vram_gb / local
        stated = profile.number(choice.variant.tp) or profile.number(choice.overrides.tp)
        usual = 1 if fits_one else local
        sizes = {_TP: min(stated or usual, local)}
    elif mode == "tp_pp":
        sizes = {_TP: local, _PP: nodes}
    elif mode == "tp_dp":
        sizes = {_TP: local, _DP: nodes}
    elif mode != "dep":
        sizes = {_TP: gpus}
    elif role != "agg" and (tp := profile.number(choice.overrides.role(role).tp)):
        sizes = {_TP: tp, _DP: max(1, nodes) * max(1, local // tp)}
    else:
        sizes = {_DP: max(gpus, local)}
    words = [f"{flag}={size}" for flag, size in sizes.items()]
    if role != "agg" and mode != "tp":
        words.append("--enable-expert-parallel")
    return words


def parse(words: Iterable[str]) -> Flags:
    """Reads flags as vLLM's parser does: the last of each wins, however it is spelt. Raises ValueError."""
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
    return {name: _typed(given) for name, given in values.items()}


def _typed(words: list[str]) -> bool | float | str | list[str]:
    """A flag's value. It is a number only where that would be written back the same."""
    if not words:
        return True
    if len(words) > 1:
        return words
    text = words[0]
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    if re.fullmatch(r"[0-9]+\.[0-9]+", text) and str(float(text)) == text:
        return float(text)
    return text

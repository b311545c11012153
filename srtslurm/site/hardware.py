"""What we know about each kind of GPU node. The cluster file's `hardware` adds rows, and changes these."""

from typing import Any, Literal

from pydantic import Field

from srtslurm.fields import Count, Flags, Model, Options, Words


class EngineDefaults(Model):
    image: str = Field("", description="Used when the recipe names none.")
    env: Options = Field(default_factory=dict, description="Beneath the recipe's variables.")
    args: Flags = Field(default_factory=dict, description="Beneath the recipe's flags.")


class Hardware(Model):
    vendor: Literal["nvidia", "amd"] = Field("nvidia", description="Who makes the GPU.")
    arch: str = Field("", description="Its compiler target, such as `sm_100` or `gfx942`.")
    cpu: str = Field("", description="The node's `uname -m`.")
    gpus_per_node: Count = Field(4, le=1024, description="GPUs in a node.")
    memory_gb: float | None = Field(None, description="Of one GPU.")
    visible_devices_env: str = Field("CUDA_VISIBLE_DEVICES", description="The variable that masks GPUs.")
    devices: Words = Field((), description="Device files that containers need.")
    env: Options = Field(default_factory=dict, description="For every engine, beneath the recipe's variables.")
    unset: Words = Field((), description="Variables to remove, unless the recipe sets them.")
    engines: dict[str, EngineDefaults] = Field(default_factory=dict, description="Defaults by engine type.")


def _nvidia(arch: str, cpu: str, gpus: int, memory_gb: int) -> dict[str, Any]:
    images = {
        "sglang": "lmsysorg/sglang:v0.5.11-cu130",
        "vllm": "vllm/vllm-openai:v0.23.0",
        "trtllm": "nvcr.io/nvidia/tensorrt-llm/release:1.2.0",
    }
    engines = {name: {"image": image} for name, image in images.items()}
    node = {"cpu": cpu, "gpus_per_node": gpus}
    return {"vendor": "nvidia", "arch": arch, **node, "memory_gb": memory_gb, "engines": engines}


_AMD = {
    "vendor": "amd",
    "cpu": "x86_64",
    "visible_devices_env": "ROCR_VISIBLE_DEVICES",
    "devices": ["/dev/kfd", "/dev/dri"],
}
_VLLM_ROCM = "vllm/vllm-openai-rocm:v0.23.0"


def _instinct(arch: str, memory_gb: int, family: str) -> dict[str, Any]:
    engines = {
        "vllm": {"image": _VLLM_ROCM, "env": {"VLLM_ROCM_USE_AITER": "1"}},
        "sglang": {
            "image": f"lmsysorg/sglang:v0.5.12-rocm720-{family}",
            "env": {"SGLANG_USE_AITER": "1", "SGLANG_AITER_MLA_PERSIST": "1"},
        },
    }
    env = {"HSA_NO_SCRATCH_RECLAIM": "1"}  # needed below MEC firmware 177, and a plan cannot know a node's firmware
    return {**_AMD, "arch": arch, "gpus_per_node": 8, "memory_gb": memory_gb, "env": env, "engines": engines}


_STRIX_HALO = {
    **_AMD,
    "arch": "gfx1151",
    "gpus_per_node": 1,
    "env": {"HSA_ENABLE_SDMA": "0"},
    # Left in a shell or an image, the first makes ROCm take it for another GPU; the others are for the MI series.
    "unset": ["HSA_OVERRIDE_GFX_VERSION", "HSA_NO_SCRATCH_RECLAIM", "SGLANG_AITER_MLA_PERSIST"],
    "engines": {
        "vllm": {"image": _VLLM_ROCM, "env": {f"VLLM_ROCM_USE_AITER{part}": "0" for part in ("", "_MHA", "_RMSNORM")}},
        "sglang": {
            "env": {"SGLANG_USE_AITER": "0"},
            # Its memory is the machine's own, so half is left to everything else.
            "args": {"attention-backend": "triton", "disable-cuda-graph": True, "mem-fraction-static": 0.5},
        },
    },
}

TABLE: dict[str, dict[str, Any]] = {
    "h100": _nvidia("sm_90", "x86_64", 8, 80),
    "h200": _nvidia("sm_90", "x86_64", 8, 141),
    "b200": _nvidia("sm_100", "x86_64", 8, 180),
    "b300": _nvidia("sm_103", "x86_64", 8, 268),
    "gb200": _nvidia("sm_100", "aarch64", 4, 192),
    "gb300": _nvidia("sm_103", "aarch64", 4, 288),
    "mi300x": _instinct("gfx942", 192, "mi30x"),
    "mi325x": _instinct("gfx942", 256, "mi30x"),
    "mi355x": _instinct("gfx950", 288, "mi35x"),
    "radeon8060s": _STRIX_HALO,
    "gfx1151": _STRIX_HALO,
}


def row_name(gpu_type: str) -> str:
    return "".join(filter(str.isalnum, gpu_type.lower()))

"""No router: one aggregated worker serves clients itself."""

from collections.abc import Collection
from typing import Literal

from srtslurm.engines.sglang import SGLang
from srtslurm.engines.vllm import VLLM
from srtslurm.frontends.base import Frontend


class Direct(Frontend):
    def is_direct(self, roles: Collection[str]) -> bool:
        return True


class DirectSGLang(Direct):
    type: Literal["sglang"] = "sglang"

    engines = (SGLang,)


class DirectVLLM(Direct):
    type: Literal["vllm"] = "vllm"

    engines = (VLLM,)

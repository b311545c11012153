"""No router: one aggregated worker serves clients itself."""

from collections.abc import Collection
from typing import Literal

from srtslurm.frontends.base import Frontend


class DirectSGLang(Frontend):
    type: Literal["sglang"] = "sglang"

    def router(self, roles: Collection[str]) -> None:
        return None


class DirectVLLM(Frontend):
    type: Literal["vllm"] = "vllm"

    def router(self, roles: Collection[str]) -> None:
        return None

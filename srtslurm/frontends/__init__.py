"""The frontends that a recipe can name. To add one, write its module and list it here."""

from srtslurm.fields import by_type
from srtslurm.frontends.atomesh import Atomesh
from srtslurm.frontends.base import Frontend
from srtslurm.frontends.direct import DirectSGLang, DirectVLLM
from srtslurm.frontends.dynamo import DynamoFrontend
from srtslurm.frontends.sglang_router import SGLangRouter
from srtslurm.frontends.trtllm_serve import TensorRTLLMServe
from srtslurm.frontends.vllm_router import VLLMRouter

FRONTENDS: dict[str, type[Frontend]] = by_type(
    DynamoFrontend, SGLangRouter, VLLMRouter, TensorRTLLMServe, Atomesh, DirectSGLang, DirectVLLM
)
DEFAULT_FRONTEND = "dynamo"

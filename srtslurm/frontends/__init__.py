"""The frontends that a recipe can name. To add one, write its module and list it here."""

from srtslurm.frontends.base import Frontend
from srtslurm.registry import TypeRegistry

FRONTENDS: TypeRegistry[Frontend] = TypeRegistry(
    __name__,
    {
        "dynamo": "dynamo.DynamoFrontend",
        "sglang-router": "sglang_router.SGLangRouter",
        "vllm-router": "vllm_router.VLLMRouter",
        "trtllm_serve": "trtllm_serve.TensorRTLLMServe",
        "atomesh": "atomesh.Atomesh",
        "sglang": "direct.DirectSGLang",
        "vllm": "direct.DirectVLLM",
    },
)
DEFAULT_FRONTEND = "dynamo"

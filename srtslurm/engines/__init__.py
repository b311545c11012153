"""The engines that a recipe can name. To add one, write its module and list it here."""

from srtslurm.engines.base import Engine
from srtslurm.registry import TypeRegistry

ENGINES: TypeRegistry[Engine] = TypeRegistry(
    __name__,
    {
        "sglang": "sglang.SGLang",
        "trtllm": "trtllm.TensorRTLLM",
        "vllm": "vllm.VLLM",
        "atom": "atom.Atom",
        "mocker": "mocker.Mocker",
    },
)
DEFAULT_ENGINE = "sglang"

"""The engines that a recipe can name. To add one, write its module and list it here."""

from srtslurm.engines.atom import Atom
from srtslurm.engines.base import Engine
from srtslurm.engines.mocker import Mocker
from srtslurm.engines.sglang import SGLang
from srtslurm.engines.trtllm import TensorRTLLM
from srtslurm.engines.vllm import VLLM
from srtslurm.fields import by_type

ENGINES: dict[str, type[Engine]] = by_type(SGLang, TensorRTLLM, VLLM, Atom, Mocker)
DEFAULT_ENGINE = "sglang"

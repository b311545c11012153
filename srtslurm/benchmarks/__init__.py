"""The benchmarks that a recipe can name. To add one, write its module and list it here."""

from srtslurm.benchmarks.accuracy import Gpqa, Gsm8k, LmEval, LongBenchV2, Mmlu
from srtslurm.benchmarks.agentx import AgentX
from srtslurm.benchmarks.base import Benchmark
from srtslurm.benchmarks.custom import Custom, Manual
from srtslurm.benchmarks.external import MooncakeRouter, SglangBench, TraceReplay
from srtslurm.benchmarks.inferencex import InferenceXEval
from srtslurm.benchmarks.router import RouterBench
from srtslurm.benchmarks.sa_bench import SaBench
from srtslurm.benchmarks.verify import Verify
from srtslurm.fields import by_type

BENCHMARKS: dict[str, type[Benchmark]] = by_type(
    SaBench,
    AgentX,
    Custom,
    Manual,
    LmEval,
    Gsm8k,
    Gpqa,
    Mmlu,
    LongBenchV2,
    Verify,
    InferenceXEval,
    TraceReplay,
    MooncakeRouter,
    RouterBench,
    SglangBench,
)
DEFAULT_BENCHMARK = "manual"

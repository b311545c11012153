"""The benchmarks that a recipe can name. To add one, write its module and list it here."""

from srtslurm.benchmarks.base import Benchmark
from srtslurm.registry import TypeRegistry

BENCHMARKS: TypeRegistry[Benchmark] = TypeRegistry(
    __name__,
    {
        "sa-bench": "sa_bench.SaBench",
        "agentx": "agentx.AgentX",
        "custom": "custom.Custom",
        "manual": "custom.Manual",
        "lm-eval": "accuracy.LmEval",
        "gsm8k": "accuracy.Gsm8k",
        "gpqa": "accuracy.Gpqa",
        "mmlu": "accuracy.Mmlu",
        "longbenchv2": "accuracy.LongBenchV2",
        "verify": "verify.Verify",
        "inferencex-eval": "inferencex.InferenceXEval",
        "trace-replay": "external.TraceReplay",
        "mooncake-router": "external.MooncakeRouter",
        "router": "router.RouterBench",
        "sglang-bench": "external.SglangBench",
    },
)
DEFAULT_BENCHMARK = "manual"

"""The benchmarks that a recipe can name. To add one, write its module and list it here."""

from srtslurm.benchmarks.base import Benchmark
from srtslurm.benchmarks.custom import Custom, Manual
from srtslurm.benchmarks.sa_bench import SaBench
from srtslurm.fields import by_type

BENCHMARKS: dict[str, type[Benchmark]] = by_type(SaBench, Custom, Manual)
DEFAULT_BENCHMARK = "manual"

"""Run directories and other tools' results, as pandas frames."""

from srtslurm.results.breakdown import load_metrics, load_requests
from srtslurm.results.comparison import Comparison, compare
from srtslurm.results.cost import load_costs
from srtslurm.results.engine_log import read_engine_log
from srtslurm.results.export import inferencex_records
from srtslurm.results.load import ResultsWarning, load_results
from srtslurm.results.repeats import pool_repeats
from srtslurm.results.select import best_under_slo, pareto
from srtslurm.results.trends import Trend, trend

__all__ = [
    "Comparison",
    "ResultsWarning",
    "Trend",
    "best_under_slo",
    "compare",
    "inferencex_records",
    "load_costs",
    "load_metrics",
    "load_requests",
    "load_results",
    "pareto",
    "pool_repeats",
    "read_engine_log",
    "trend",
]

"""Benchmark disaggregated LLM serving on Slurm."""

# Compute nodes import this file on a bare Python 3.9, so everything public is imported on first use.
from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = [
    "ResultsWarning",
    "best_under_slo",
    "compare",
    "inferencex_records",
    "load_costs",
    "load_metrics",
    "load_requests",
    "load_results",
    "pareto",
    "read_engine_log",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("srtslurm.results"), name)
    raise AttributeError(f"module 'srtslurm' has no attribute {name!r}")

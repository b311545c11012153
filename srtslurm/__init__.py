"""Benchmark disaggregated LLM serving on Slurm."""

# Compute nodes import this file on a bare Python 3.9, so everything public is imported on first use.
from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.2.0"

# Each public name, to the module that has it.
_MODULES = {
    "InvalidRecipeError": "recipe.findings",
    "ResultsWarning": "results",
    "Run": "api",
    "Status": "rundir.status",
    "Sweep": "sweep",
    "UserError": "errors",
    "best_under_slo": "results",
    "compare": "results",
    "inferencex_records": "results",
    "load_costs": "results",
    "load_metrics": "results",
    "load_requests": "results",
    "load_results": "results",
    "pareto": "results",
    "plan": "api",
    "pool_repeats": "results",
    "read_engine_log": "results",
    "submit": "api",
    "trend": "results",
    "tune": "api",
    "write_report": "report.page",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'srtslurm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"srtslurm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

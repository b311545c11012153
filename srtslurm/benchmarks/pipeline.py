"""What RUN_EVAL and EVAL_ONLY, the variables of InferenceX's pipeline, make of a recipe."""

import re
from collections.abc import Mapping
from typing import Any

# What the checkout's scripts read, to choose the task and to label its results.
_PASSED_ON = re.compile(
    r"(EVAL|PREFILL|DECODE|MODEL)_(?!.*(KEY|TOKEN$|SECRET|PASSWORD))\w+|MODEL|MAX_MODEL_LEN|IS_MULTINODE|IS_AGENTIC"
    r"|FRAMEWORK|PRECISION|RUNNER_TYPE|RESULT_FILENAME|SPEC_DECODING|ISL|OSL|RUN_EVAL"
)


def asks_for_evaluation(environ: Mapping[str, str]) -> bool:
    return _is_true(environ, "RUN_EVAL") or _is_true(environ, "EVAL_ONLY")


def with_evaluation(recipe: dict[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """Add the evaluation that RUN_EVAL asks for to a recipe, or for EVAL_ONLY put it in place of the benchmark."""
    if not asks_for_evaluation(environ):
        return recipe
    benchmark = recipe.get("benchmark")
    evaluation = _evaluation(benchmark if isinstance(benchmark, dict) else {}, environ)
    later = recipe.get("evaluations") or []
    if not isinstance(later, list):
        return recipe  # validation says what is wrong with it
    if not _is_true(environ, "EVAL_ONLY"):
        return {**recipe, "evaluations": [*later, evaluation]}
    without_power = {key: value for key, value in recipe.items() if key != "telemetry"}
    return {**without_power, "benchmark": evaluation, "evaluations": []}


def _is_true(environ: Mapping[str, str], name: str) -> bool:
    return environ.get(name, "").strip().lower() == "true"


def _evaluation(benchmark: dict[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    if environ.get("INFMAX_WORKSPACE"):
        env = {name: value for name, value in environ.items() if value and _PASSED_ON.fullmatch(name)}
        return {"type": "inferencex-eval", "concurrencies": benchmark.get("concurrencies"), "env": env}
    concurrency = environ.get("EVAL_CONC", "").split()
    return {"type": "gsm8k", "num_threads": concurrency[-1] if concurrency else None, "eval_results": True}

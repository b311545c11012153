"""What RUN_EVAL and EVAL_ONLY, the variables of InferenceX's pipeline, make of a recipe."""

import re
from collections.abc import Mapping
from typing import Any

from srtslurm.errors import Problem, RecipeError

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
    evaluation = _evaluation(benchmark if isinstance(benchmark, dict) else {}, _post_eval(recipe), environ)
    recipe = {key: value for key, value in recipe.items() if key != "post_eval"}
    later = recipe.get("evaluations") or []
    if not isinstance(later, list):
        return recipe  # validation says what is wrong with it
    if not _is_true(environ, "EVAL_ONLY"):
        return {**recipe, "evaluations": [*later, evaluation]}
    without_power = {key: value for key, value in recipe.items() if key != "telemetry"}
    return {**without_power, "benchmark": evaluation, "evaluations": []}


def _is_true(environ: Mapping[str, str], name: str) -> bool:
    return environ.get(name, "").strip().lower() == "true"


def _post_eval(recipe: dict[str, Any]) -> dict[str, Any]:
    """srt-slurm's section with the evaluation's command and further variables. InferenceX always sets it."""
    section = recipe.get("post_eval") or {}
    if not isinstance(section, dict) or not isinstance(section.get("passthrough_env") or [], list):
        fix = "give it a command and passthrough_env, each as a list"
        raise RecipeError(Problem("post_eval", "post_eval is not a mapping of lists", fix))
    return section


def _evaluation(benchmark: dict[str, Any], post_eval: dict[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    if environ.get("INFMAX_WORKSPACE") or post_eval.get("command"):
        listed = post_eval.get("passthrough_env") or []
        env = {name: value for name, value in environ.items() if name in listed or _PASSED_ON.fullmatch(name)}
        return {
            "type": "inferencex-eval",
            "command": post_eval.get("command"),
            "concurrencies": benchmark.get("concurrencies"),
            "env": {name: value for name, value in env.items() if value},
        }
    concurrency = environ.get("EVAL_CONC", "").split()
    return {"type": "gsm8k", "num_threads": concurrency[-1] if concurrency else None, "eval_results": True}

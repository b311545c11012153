"""InferenceX's own evaluation, which its pipeline asks for through RUN_EVAL and EVAL_ONLY."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from srtslurm.benchmarks.accuracy import forced_acceptance_problems
from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import EVAL_RESULTS, destination, evaluation_steps, seen_by_client
from srtslurm.errors import Problem
from srtslurm.evals.spec import WorkspaceEvaluation
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

# What the checkout's scripts read, to choose the task and to label its results.
_PASSED_ON = re.compile(
    r"(EVAL|PREFILL|DECODE|MODEL)_(?!.*(KEY|TOKEN$|SECRET|PASSWORD))\w+|MODEL|MAX_MODEL_LEN|IS_MULTINODE|IS_AGENTIC"
    r"|FRAMEWORK|PRECISION|RUNNER_TYPE|RESULT_FILENAME|SPEC_DECODING|ISL|OSL|RUN_EVAL"
)
_USUAL_CONCURRENCY = 256


class InferenceXEval(Benchmark):
    type: Literal["inferencex-eval"] = "inferencex-eval"
    min_score: float | None = Field(None, ge=0, le=1, description="From 0 to 1. Below it, the point fails.")

    local_clients = True

    @property
    def kind(self) -> LoadKind:
        return LoadKind.SCORE

    def problems(self, target: Target) -> Iterator[Problem]:
        yield from forced_acceptance_problems(target)
        if target.standing:
            cause = "InferenceX's evaluation sends its requests to its own node"
            yield Problem("benchmark.type", cause, "use gsm8k or lm-eval against a standing server")

    def steps(self, target: Target) -> list[Step]:
        spec = WorkspaceEvaluation(
            to=replace(destination(target), export=EVAL_RESULTS),
            workspace=seen_by_client("/infmax-workspace", target),
            port=target.env["SRT_FRONTEND_PORT"],
            min_score=self.min_score,
        )
        concurrency = self.env.get("EVAL_CONC") or str(max(self.concurrencies, default=_USUAL_CONCURRENCY))
        # Its metadata takes an aggregated worker's sizes from the first four.
        derived = {
            "TP": self.env.get("PREFILL_TP", "1"),
            "EP_SIZE": self.env.get("PREFILL_EP", "1"),
            "DP_ATTENTION": self.env.get("PREFILL_DP_ATTN", "false"),
            "CONC": concurrency.split()[0],
            "IS_MULTINODE": "true",
            "EVAL_CONCURRENT_REQUESTS": concurrency,
        }
        env = derived | target.env | {"MODEL_NAME": target.served_name}
        return evaluation_steps("inferencex", spec, replace(target, env=env))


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

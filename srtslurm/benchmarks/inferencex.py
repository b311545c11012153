"""InferenceX's own evaluation, which its pipeline asks for through RUN_EVAL and EVAL_ONLY."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field

from srtslurm.benchmarks.accuracy import forced_acceptance_problems
from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import EVAL_RESULTS, destination, evaluation_steps, seen_by_client
from srtslurm.errors import Problem
from srtslurm.evals.spec import WorkspaceEvaluation
from srtslurm.fields import Words
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

_USUAL_CONCURRENCY = 256


class InferenceXEval(Benchmark):
    type: Literal["inferencex-eval"] = "inferencex-eval"
    command: Words = Field(
        (), description="In place of the checkout's `run_eval`. It may hold `{endpoint}` and `{infmax_workspace}`."
    )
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
        workspace = seen_by_client("/infmax-workspace", target)
        spec = WorkspaceEvaluation(
            to=replace(destination(target), export=EVAL_RESULTS),
            workspace=workspace,
            port=target.env["SRT_FRONTEND_PORT"],
            min_score=self.min_score,
            command=tuple(
                word.replace("{endpoint}", target.url).replace("{infmax_workspace}", workspace) for word in self.command
            ),
        )
        defaults = self._command_variables() if self.command else self._library_variables()
        env = defaults | target.env | {"MODEL_NAME": target.served_name}
        return evaluation_steps("inferencex", spec, replace(target, env=env))

    def _command_variables(self) -> dict[str, str]:
        return {"EVAL_CONC": str(max(self.concurrencies))} if self.concurrencies else {}

    def _library_variables(self) -> dict[str, str]:
        concurrency = self.env.get("EVAL_CONC") or str(max(self.concurrencies, default=_USUAL_CONCURRENCY))
        # The library's metadata takes an aggregated worker's sizes and load from the first four.
        return {
            "TP": self.env.get("PREFILL_TP", "1"),
            "EP_SIZE": self.env.get("PREFILL_EP", "1"),
            "DP_ATTENTION": self.env.get("PREFILL_DP_ATTN", "false"),
            "CONC": concurrency.split()[0],
            "IS_MULTINODE": "true",
            "EVAL_CONCURRENT_REQUESTS": concurrency,
        }

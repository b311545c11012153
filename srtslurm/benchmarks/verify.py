"""What a recipe's author tries by hand before marking hardware as verified."""

from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from pydantic import Field

from srtslurm.benchmarks.accuracy import forced_acceptance_problems
from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import Listed, destination, evaluation_steps
from srtslurm.errors import Problem
from srtslurm.evals.spec import Verification
from srtslurm.fields import Count
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

Check = Literal["long_context", "reasoning", "no_thinking", "tool_call", "kv_cache", "acceptance_length"]


class Verify(Benchmark):
    type: Literal["verify"] = "verify"
    checks: Annotated[tuple[Check, ...], Listed] = Field(
        (), description="By default all, and acceptance_length only under speculative decoding."
    )
    max_context_length: Count | None = Field(None, description="By default the workers' setting, or the server's word.")
    max_tokens: Count = Field(4096, description="For each answer, reasoning included.")

    @property
    def kind(self) -> LoadKind:
        return LoadKind.SCORE

    @property
    def estimate_s(self) -> float:
        return 300

    def problems(self, target: Target) -> Iterator[Problem]:
        yield from forced_acceptance_problems(target)
        if self.concurrencies:
            yield Problem("benchmark.concurrencies", "verify sends one request at a time", "remove it", "warning")

    def steps(self, target: Target) -> list[Step]:
        speculates = target.shape.spec_decoding != "none"
        usual = [check for check in get_args(Check) if speculates or check != "acceptance_length"]
        spec = Verification(
            to=destination(target),
            point=tokens.POINT,
            checks=tuple(check for check in get_args(Check) if check in (self.checks or usual)),
            context=self.max_context_length or target.shape.context,
            max_tokens=self.max_tokens,
            scrapes=tuple(target.scrapes),
        )
        return evaluation_steps("verify", spec, target, on_host=True)

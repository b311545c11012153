"""Prompts that share a growing prefix, sent by our own load generator."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import Listed
from srtslurm.benchmarks.sa_bench import SaBench
from srtslurm.errors import Problem
from srtslurm.fields import Count
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadFacts
from srtslurm.rundir.steps import Step


def load_steps(name: str, bench: SaBench, target: Target, **changes: Any) -> list[Step]:
    """sa-bench's steps under another name, with changes to its loadgen.spec.Load."""
    *setup, client = bench.steps(target)
    # Without `point` it cannot take another load's result, at the same concurrency, for its own.
    load = json.loads(*client.files.values()) | {"output": f"{tokens.LOGS}/{name}", "point": None, **changes}
    setup = [replace(step, name=f"{name}-{step.name}") for step in setup]
    argv, files = (*client.argv[:-1], f"{tokens.FILES}/{name}.json"), {f"{name}.json": json.dumps(load)}
    return [*setup, replace(client, name=name, argv=argv, files=files, after=tuple(step.name for step in setup))]


class Router(Benchmark):
    type: Literal["router"] = "router"
    isl: Count = Field(14000, description="Input length in tokens.")
    osl: Count = Field(200, description="Output length in tokens.")
    concurrency: Count | None = Field(None, description="One value for `concurrencies`; by default 20.")
    num_requests: Count = Field(200, description="In each measurement.")
    prefix_ratios: Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], Listed] = Field(
        (0.1, 0.3, 0.5, 0.7, 0.9), min_length=1, description="Shares of a prompt that all have in common."
    )

    sends_lengths = True

    @model_validator(mode="after")
    def _one_spelling(self) -> "Router":
        if self.concurrency and self.concurrencies:
            raise ValueError("concurrency and concurrencies are one setting; keep one")
        return self

    @property
    def measured(self) -> tuple[int, ...]:
        return super().measured or (self.concurrency or 20,)

    def variants(self) -> list[Benchmark]:
        shared = {"concurrency": None, "concurrencies": self.measured}
        return [
            self.model_copy(update={**shared, "prefix_ratios": (ratio,)}) for ratio in dict.fromkeys(self.prefix_ratios)
        ]

    def describe(self) -> LoadFacts:
        return replace(super().describe(), prefix_ratio=self.prefix_ratios[0])

    def problems(self, target: Target) -> Iterator[Problem]:
        if self.num_requests < max(self.measured):
            cause = f"{self.num_requests} requests cannot fill a concurrency of {max(self.measured)}"
            yield Problem("benchmark.num_requests", cause, "send more, or lower the concurrency")

    def steps(self, target: Target) -> list[Step]:
        steps: list[Step] = []
        setup: list[Step] = []
        for ratio in dict.fromkeys(self.prefix_ratios):
            bench = SaBench(isl=self.isl, osl=self.osl, concurrencies=self.measured, random_range_ratio=1)
            count = None if target.simulated else self.num_requests
            *own, client = load_steps(f"router-{ratio}", bench, target, prefix_ratio=ratio, num_prompts=count)
            setup = setup or own  # one copy of the tokenizer serves them all
            steps.append(replace(client, after=tuple(step.name for step in setup)))
            target = replace(target, ready=client.name)
        return setup + steps

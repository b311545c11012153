"""Prompts that share a growing prefix, sent by our own load generator."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, model_validator

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import Listed
from srtslurm.benchmarks.sa_bench import SaBench
from srtslurm.errors import Problem
from srtslurm.fields import Count
from srtslurm.rundir.facts import LoadFacts
from srtslurm.rundir.steps import Step


class RouterBench(Benchmark):
    type: Literal["router"] = "router"
    isl: Count = Field(14000, description="Input length in tokens.")
    osl: Count = Field(200, description="Output length in tokens.")
    concurrency: Count | None = Field(None, description="One value for `concurrencies`; by default 20.")
    num_requests: Count = Field(200, description="In each measurement.")
    prefix_ratios: Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], Listed] = Field(
        (0.1, 0.3, 0.5, 0.7, 0.9), min_length=1, description="Shares of a prompt that all have in common."
    )

    sends_lengths = True
    zero_is_default = ("isl", "osl", "num_requests", "concurrency")

    @model_validator(mode="after")
    def _one_spelling(self) -> "RouterBench":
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

    @property
    def step_name(self) -> str:
        return f"router-{self.prefix_ratios[0]}"

    def describe(self) -> LoadFacts:
        return replace(super().describe(), prefix_ratio=self.prefix_ratios[0])

    def problems(self, target: Target) -> Iterator[Problem]:
        if self.num_requests < max(self.measured):
            cause = f"{self.num_requests} requests cannot fill a concurrency of {max(self.measured)}"
            yield Problem("benchmark.num_requests", cause, "send more, or lower the concurrency")

    def steps(self, target: Target) -> list[Step]:
        (ratio,) = self.prefix_ratios
        bench = SaBench(
            isl=self.isl, osl=self.osl, concurrencies=self.measured, random_range_ratio=1, prefix_ratio=ratio
        )
        return bench.steps_sending(self.num_requests, target)

"""The user's own client: a command, or by hand."""

from typing import Literal

from pydantic import Field

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step


class Custom(Benchmark):
    type: Literal["custom"] = "custom"
    command: str = Field(min_length=1, description="Run by `bash -lc` once the deployment is ready.")
    container_image: str | None = Field(None, description="By default the model's.")

    local_clients = True

    def steps(self, target: Target) -> list[Step]:
        labels = {"SRT_ISL": self.isl, "SRT_OSL": self.osl, "SRT_CONCURRENCIES": ",".join(map(str, self.concurrencies))}
        env = {name: str(value) for name, value in labels.items() if value} | target.env
        return [target.task("custom", ["bash", "-lc", self.command], container=target.container, env=env)]

    @property
    def kind(self) -> LoadKind:
        return LoadKind.COMMAND


class Manual(Benchmark):
    """Keeps the deployment up until the job is cancelled or runs out of time."""

    type: Literal["manual"] = "manual"

    holds = True
    local_clients = True

    def steps(self, target: Target) -> list[Step]:
        return []

    @property
    def kind(self) -> LoadKind:
        return LoadKind.COMMAND

"""The user's own client: a command, or by hand."""

from dataclasses import replace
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
        client = target.client(["bash", "-lc", self.command])
        return [replace(client, container=target.container, env=env, reports=False)]

    @property
    def client_image(self) -> str | None:
        return self.container_image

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

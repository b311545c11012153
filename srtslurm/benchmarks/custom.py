"""The user's own client: a command, or by hand."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.errors import Problem
from srtslurm.fields import Flags, as_text
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step


def _passed_on(variable: str) -> Any:
    return Field(None, description=f"Given to the command as `$SRT_{variable}`.")


class Custom(Benchmark):
    type: Literal["custom"] = "custom"
    command: str = Field(min_length=1, description="Run by `bash -lc` once the deployment is ready.")
    container_image: str | None = Field(None, description="By default the model's.")
    req_rate: str | None = _passed_on("REQ_RATE")
    warmup_req_rate: str | None = _passed_on("WARMUP_REQ_RATE")
    random_range_ratio: float | None = _passed_on("RANDOM_RANGE_RATIO")
    num_prompts_mult: str | None = _passed_on("NUM_PROMPTS_MULT")
    num_warmup_mult: str | None = _passed_on("NUM_WARMUP_MULT")
    use_chat_template: bool | None = _passed_on("USE_CHAT_TEMPLATE")
    custom_tokenizer: str | None = _passed_on("CUSTOM_TOKENIZER")
    aiperf_package: str | None = _passed_on("AIPERF_PACKAGE")
    aiperf_args: Flags | None = _passed_on("AIPERF_ARGS")

    local_clients = True

    def problems(self, target: Target) -> Iterator[Problem]:
        for key in self._client_settings():
            if f"SRT_{key.upper()}" not in self.command:
                cause = f"{key} has no effect unless your command reads $SRT_{key.upper()}"
                yield Problem(f"benchmark.{key}", cause, "read it there, or remove it", "warning")

    def _client_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={*Benchmark.model_fields, "command", "container_image"}, exclude_none=True)

    def steps(self, target: Target) -> list[Step]:
        labels = {"SRT_ISL": self.isl, "SRT_OSL": self.osl, "SRT_CONCURRENCIES": ",".join(map(str, self.concurrencies))}
        env = {name: str(value) for name, value in labels.items() if value}
        env |= {f"SRT_{key.upper()}": as_text(value) for key, value in self._client_settings().items()}
        env |= target.env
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

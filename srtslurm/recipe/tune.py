"""A recipe's `tune` section: the shapes among which `srtslurm tune` chooses, and what it aims for."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from srtslurm.fields import Count, Environment, Flags, Model, Words

MAX_SHAPES = 32  # of one role

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class WorkerShape(Model):
    """What sets one way to run a worker apart. It is merged over the role's own settings."""

    args: Flags = Field(default_factory=dict, description="Flags over the role's; null removes one.")
    extra_args: Words = Field((), description="In place of the role's.")
    env: Environment = Field(default_factory=dict, description="Variables over the role's.")
    gpus: Count | None = Field(None, le=4096, description="For each worker; by default from `args`.")

    @model_validator(mode="before")
    @classmethod
    def _flags_are_beneath_args(cls, data: Any) -> Any:
        if data is None:
            return {}
        if isinstance(data, dict) and (flags := [name for name in data if "-" in name or "parallel" in name]):
            raise ValueError(f"{flags[0]} is a flag of the engine; indent it beneath `args:`")
        return data


def _named_plainly(shapes: dict[str, WorkerShape]) -> dict[str, WorkerShape]:
    for name in shapes:
        if not (name.isascii() and name.replace("-", "").replace("_", "").replace(".", "").isalnum()) or len(name) > 40:
            raise ValueError(f"{name[:40]!r} would be part of folders' names; use up to 40 letters, digits and dashes")
    return shapes


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | float | str) else value


Shapes = Annotated[dict[str, WorkerShape], Field(min_length=1, max_length=MAX_SHAPES), AfterValidator(_named_plainly)]
Speeds = Annotated[tuple[Positive, ...], BeforeValidator(_as_list, json_schema_input_type=float | list[float])]


class Tune(Model):
    prefill: Shapes = Field(description="Each prefill shape's name, to its settings.")
    decode: Shapes = Field(description="Likewise for decode. A shape's batch cap is the most that is tried.")
    max_gpus: Count = Field(le=4096, description="The most GPUs in one deployment.")
    interactivity: Speeds = Field(
        (), max_length=16, description="Tokens a second per user to aim for; by default four over what proves possible."
    )
    max_median_ttft_ms: Positive = Field(description="The limit on the median time to the first token.")
    budget_gpu_hours: Positive = Field(description="The most to spend, even if every job runs to its time limit.")

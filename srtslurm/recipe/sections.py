"""The smaller sections of a recipe."""

from typing import Literal

from pydantic import Field, PositiveFloat

from srtslurm.recipe.fields import Count, Model, Pattern, Words


class HealthCheck(Model):
    max_attempts: Count = Field(180, description="Start-up may take `max_attempts` x `interval_seconds`.")
    interval_seconds: PositiveFloat = Field(10, description="Only sets that deadline: readiness is seen at once.")
    fatal_log_markers: bool = Field(True, description="End the point on a known fatal log line.")
    extra_fatal_log_patterns: tuple[Pattern, ...] = Field((), description="More such lines, as regular expressions.")

    @property
    def timeout_s(self) -> float:
        return self.max_attempts * self.interval_seconds


class HostSetup(Model):
    commands: Words = Field((), description="Shell commands to run first, outside containers.")
    teardown: Words = Field((), description="Shell commands to run last, also after a failure.")
    nodes: Literal["all", "workers"] = Field("all", description="Where they run.")
    ignore_failure: bool = Field(False, description="Carry on if a command fails.")
    timeout_seconds: PositiveFloat = Field(300, description="Deadline for the commands.")

"""The smaller sections of a recipe."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from srtslurm.fields import Count, Model, Options, Pattern, Port, TimeLimit, Words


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


class Startup(Model):
    kernel_cache: bool = Field(True, description="Reuse kernels that earlier jobs compiled.")
    reuse_autotuning: bool = Field(False, description="Reuse their autotuning results too, which can move the figures.")
    read_ahead: bool = Field(True, description="Read the weights in order while the containers start.")


class ModelSection(Model):
    path: str = Field(min_length=1, description="A folder, an alias from the cluster file, or `hf:ORG/NAME`.")
    container: str = Field("", description="An image or its alias; by default the hardware table's for the engine.")
    precision: str = Field("", description="A label.")
    stage_dir: str | None = Field(None, description="Copy the model to this folder on each node first.")


class Resources(Model):
    gpu_type: str = Field("", description="A row of the hardware table, or any label.")
    gpus_per_node: Count | None = Field(
        None, le=1024, description="By default the cluster file's, the hardware table's, or 4."
    )
    spread_workers: bool = Field(False, description="Give each worker its own node, however few GPUs it uses.")
    het_jobs: bool | None = Field(None, description="Give prefill and decode a job component each.")


class SlurmSection(Model):
    account: str = Field("", description="By default the cluster file's.")
    partition: str = Field("", description="By default the cluster file's.")
    time_limit: TimeLimit | None = Field(None, description="Such as `4:00:00`; by default the cluster file's.")


class ModelIdentity(Model):
    repo: str = Field("", description="The model's name on the hub.")
    revision: str = Field("", description="Its commit.")


class ContainerIdentity(Model):
    image: str = Field("", description="The image that a local file was imported from.")


class Identity(Model):
    model: ModelIdentity = ModelIdentity.default()
    container: ContainerIdentity = ContainerIdentity.default()
    frameworks: Options = Field(
        default_factory=dict, description="Package to version. A job that finds another says so."
    )


class ProfiledRole(Model):
    start_step: NonNegativeInt = Field(0, description="The first engine step to record.")
    stop_step: Count = Field(50, description="The step to stop at.")
    capture_scope: Literal["all", "selected"] = Field("all", description="Every worker, or just the one below.")
    worker_index: NonNegativeInt = Field(0, description="The selected worker.")
    worker_rank: NonNegativeInt = Field(0, description="The selected process of it.")

    @model_validator(mode="after")
    def _in_order(self) -> "ProfiledRole":
        if self.stop_step <= self.start_step:
            raise ValueError("no step would be recorded; put stop_step after start_step")
        return self


class Profiling(Model):
    type: Literal["none", "torch", "nsys", "nsys-time"] = Field("none", description="The profiler.")
    prefill: ProfiledRole | None = None
    decode: ProfiledRole | None = None
    aggregated: ProfiledRole | None = None
    delay_secs: NonNegativeInt | None = Field(None, description="For `nsys-time`: when to start.")
    duration_secs: Count | None = Field(None, description="For `nsys-time`: how long to record.")
    nsys_trace: str = Field("cuda,nvtx", description="What nsys traces.")
    capture_range_end: str = Field("stop", description="What nsys does after the last step.")
    trace_fork_before_exec: bool | None = Field(None, description="By default on under Dynamo.")
    extra_nsys_args: Words = Field((), description="More options for nsys.")

    @property
    def by_role(self) -> dict[str, ProfiledRole]:
        roles = {"prefill": self.prefill, "decode": self.decode, "agg": self.aggregated}
        return {name: chosen for name, chosen in roles.items() if chosen}

    @model_validator(mode="after")
    def _complete(self) -> "Profiling":
        if self.type == "nsys-time" and None in (self.delay_secs, self.duration_secs):
            raise ValueError("nsys-time records a span of time; give delay_secs and duration_secs")
        if self.type in ("torch", "nsys") and not self.by_role:
            raise ValueError("no role is profiled; add prefill, decode or aggregated, with start_step and stop_step")
        return self


class Exporter(Model):
    container_image: str = Field(description="Its image.")
    port: Port = Field(9401, description="Its port.")
    command: str | None = Field(None, description="Shell that starts it, in which `{port}` stands for the port.")


class Telemetry(Model):
    enabled: bool = Field(False, description="Sample the working GPUs' power during each measurement.")
    dcgm_exporter: Exporter | None = Field(None, description="Read it from DCGM, not from nvidia-smi or amd-smi.")
    collect_interval_ms: Count = Field(1000, description="Time between samples.")
    required: bool = Field(False, description="Fail the point if power cannot be read.")
    startup_timeout_seconds: PositiveFloat = Field(30, description="Deadline for the first sample.")

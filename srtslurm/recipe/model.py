"""A recipe: srt-slurm's schema 2, with our additions."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from srtslurm.benchmarks import BENCHMARKS, DEFAULT_BENCHMARK
from srtslurm.benchmarks.base import Benchmark
from srtslurm.engines import DEFAULT_ENGINE, ENGINES
from srtslurm.engines.base import Engine
from srtslurm.engines.dynamo import Dynamo
from srtslurm.engines.simulated import Simulation
from srtslurm.fields import Count, Environment, Flags, Model, Options, Words
from srtslurm.frontends import DEFAULT_FRONTEND, FRONTENDS
from srtslurm.frontends.base import Frontend
from srtslurm.recipe import sections
from srtslurm.recipe.services import Service
from srtslurm.recipe.tune import Tune
from srtslurm.registry import OneOf

if TYPE_CHECKING:  # The registries decide these unions at run time; all that callers need is the base class.
    AnyEngine = Engine
    AnyFrontend = Frontend
    AnyBenchmark = Benchmark
else:

    class AnyEngine(OneOf):
        registry = ENGINES
        default = DEFAULT_ENGINE

    class AnyFrontend(OneOf):
        registry = FRONTENDS
        default = DEFAULT_FRONTEND

    class AnyBenchmark(OneOf):
        registry = BENCHMARKS
        default = DEFAULT_BENCHMARK


ROLES = ("prefill", "decode", "agg")


class RestartPolicy(Model):
    policy: Literal["never", "on-failure", "always"] = Field("never", description="When to start a worker again.")
    max_restarts: NonNegativeInt = Field(3, description="For each worker.")
    backoff_seconds: NonNegativeFloat = Field(10, description="The first wait, which then doubles.")
    max_backoff_seconds: NonNegativeFloat = Field(300, description="The longest wait.")

    @model_validator(mode="before")
    @classmethod
    def _policy_alone(cls, data: Any) -> Any:
        return {"policy": data} if isinstance(data, str) else data


def _nodes(value: Any) -> Any:
    if value in (None, "colocate"):
        return value
    if isinstance(value, bool) or not str(value).isdecimal() or not int(value):
        raise ValueError(f"{value} is not a number of nodes; give 1 or more, `colocate` for decode, or leave it out")
    return int(value)


class Role(Model):
    workers: Count | None = Field(None, le=4096, description="Model replicas; by default from `topology`.")
    gpus: Count | None = Field(None, le=4096, description="For each worker; by default from `nodes`, or from `args`.")
    nodes: Annotated[int | Literal["colocate"] | None, BeforeValidator(_nodes)] = Field(
        None, description="By default as many as the workers need. `colocate` puts decode on prefill's free GPUs."
    )
    args: Flags = Field(default_factory=dict, description="The engine's flags, or for TensorRT-LLM its YAML.")
    extra_args: Words = Field((), description="Appended to the command as they are.")
    env: Environment = Field(default_factory=dict, description="The workers' variables.")
    kv_events: bool | dict[str, Any] = Field(False, description="Publish KV cache events; ports are allocated.")
    critical: bool = Field(True, description="False lets the point outlive a worker, and marks what that touched.")
    restart: RestartPolicy = RestartPolicy.default()
    engine: AnyEngine | None = Field(None, description="In place of the top-level `engine`, on every role.")
    container: str | None = Field(None, description="By default the model's.")
    srun_options: Options = Field(default_factory=dict, description="Merged over the top-level ones.")
    mooncake_store_config: dict[str, Any] = Field(
        default_factory=dict, description="This role's Mooncake client settings, over the master's `store_config`."
    )


def parse_topology(text: str) -> dict[str, int]:
    match = re.fullmatch(r"([1-9]\d{0,3})p([1-9]\d{0,3})d|([1-9]\d{0,3})a", text.replace(" ", "").lower())
    if not match:
        raise ValueError(f"{text} is not a topology; write such as 1p3d, or 2a for two aggregated workers")
    return {role: int(count) for role, count in zip(ROLES, match.groups(), strict=True) if count}


def _topology(value: Any) -> Any:
    parse_topology(str(value))
    return value


class Recipe(Model):
    schema_: Literal[2] = Field(2, alias="schema", description="Without it, the file is read as schema 1.")
    name: str = Field(pattern=r"^[^\x00-\x1f]+$", description="Names the point and its job.")
    model: sections.ModelSection
    topology: Annotated[str | None, BeforeValidator(_topology)] = Field(
        None, description="Worker counts: `1p3d`, or `2a` for aggregated ones. A list gives a point for each."
    )
    resources: sections.Resources = sections.Resources.default()
    engine: AnyEngine | None = Field(None, description="A type, or a mapping of `type` and options; by default SGLang.")
    roles: dict[Literal["prefill", "decode", "agg"], Role] = Field(
        default_factory=dict, description="Prefill and decode, or agg."
    )
    frontend: AnyFrontend = Field({}, validate_default=True)
    dynamo: Dynamo = Dynamo.default()
    benchmark: AnyBenchmark = Field({}, validate_default=True)
    evaluations: tuple[AnyBenchmark, ...] = Field((), description="More benchmarks, run in turn on the same servers.")
    repeat: Count = Field(1, le=100, description="Measure the point this many times, each on a fresh deployment.")
    isolate: Literal["prefill", "decode"] | None = Field(
        None, description="Run only this role, to time it alone, as `tune` does. Its rows are no deployment's results."
    )
    tune: Tune | None = Field(None, description="What `srtslurm tune` chooses among, and aims for.")
    services: tuple[Service, ...] = ()
    slurm: sections.SlurmSection = sections.SlurmSection.default()
    environment: Environment = Field(
        default_factory=dict, description="For workers, routers and clients; wins over a role's `env`."
    )
    container_mounts: Options = Field(default_factory=dict, description="Host path to container path. `$VARS` expand.")
    extra_mount: Words = Field((), description="The same, as `HOST:CONTAINER[:FLAGS]`.")
    srun_options: Options = Field(
        default_factory=dict, description="For the workers' and the client's srun; empty gives a bare flag."
    )
    sbatch_directives: Options = Field(default_factory=dict, description="For sbatch, likewise.")
    setup_script: str | None = Field(None, description="A script under /configs, run once in each node's container.")
    host_setup: sections.HostSetup | None = None
    health_check: sections.HealthCheck | None = None
    startup: sections.Startup = sections.Startup.default()
    identity: sections.Identity = sections.Identity.default()
    profiling: sections.Profiling = sections.Profiling.default()
    telemetry: sections.Telemetry = sections.Telemetry.default()
    simulation: Simulation = Simulation.default()

    @property
    def benchmarks(self) -> tuple[Benchmark, ...]:
        return (self.benchmark, *self.evaluations)

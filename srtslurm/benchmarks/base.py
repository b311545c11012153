"""What every benchmark provides, and what it is told about the deployment."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import field
from typing import Any, ClassVar, Literal

from pydantic import Field

from srtslurm.engines.base import ServerProcess, Shape
from srtslurm.errors import Problem
from srtslurm.evals.prompt_cache import PromptCache
from srtslurm.fields import Concurrencies, Count, Environment, Model
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadFacts, LoadKind, content_id
from srtslurm.rundir.records import revised, value_class
from srtslurm.rundir.steps import Call, Container, Scrape, Step

READY = "ready"  # the step that ends once the deployment has generated a token
_NOT_THE_LOAD = {"concurrencies", "placement", "colocate_with_frontend"}


@value_class
class Target:
    """A planned deployment, as its clients see it."""

    url: str
    served_name: str
    model: str  # its path in the container, or its name on the hub
    node: int  # where clients run
    container: Container | None  # the engine's or the benchmark's own, with the model and the recipe's mounts
    prepared: tuple[str, ...]  # what a client that does not wait for the deployment must still wait for
    env: dict[str, str]  # the SRT_* variables, the recipe's `environment` and the benchmark's `env`
    gpus: dict[str, int]  # those that work, by role
    shape: Shape  # of a worker that decodes
    capacity: int | None  # requests that all such workers run at once
    workers: list[ServerProcess]  # those that take requests
    direct_workers: bool = False  # each has its engine's own HTTP server
    scrapes: list[Scrape] = field(default_factory=list)  # the metrics of the workers that decode
    mounts: tuple[str, ...] = ()
    simulated: bool = False  # the workers are our simulator
    srun_options: dict[str, str] = field(default_factory=dict)
    before: list[dict[str, Any]] = field(default_factory=list)  # requests that start profilers; see loadgen.spec.Load
    point: str = ""  # its name
    mocked: bool = False  # the workers make up their tokens, whether they are our simulator or another
    standing: bool = False  # the server was up before this job, and others may have used it
    architecture: str = ""  # of the nodes' CPUs
    own_env: dict[str, str] = field(default_factory=dict)  # the part of `env` that the recipe gives
    session_header: str = ""  # the router sends requests with one value of it to one worker
    prompt_cache: PromptCache = field(default_factory=PromptCache)
    cache_reset: tuple[Call, ...] | None = None  # empties every tier of every worker's cache, if anything can
    meters: list[Step] = field(default_factory=list)  # the steps that expose the GPUs' power
    forced_acceptance: float | None = None  # the speculative acceptance length that the workers fake
    isolated: str = ""  # the role that runs alone, if one does: prefill or decode
    fake_prefill: bool = False  # each request must tell the decode workers to make up its KV cache
    evaluation: bool = False  # the load comes from the recipe's `evaluations`
    # Each of these is unique in the point.
    load: str = ""  # the id of the load to send
    name: str = ""  # for the client's step, and for the file that it reads
    folder: str = ""  # for its results, under the point's logs

    @property
    def output(self) -> str:
        return f"{tokens.LOGS}/{self.folder}"

    def client(self, argv: list[str]) -> Step:
        """The step that sends the load from the host, and reports its measurements."""
        return revised(self._task(self.name, "benchmark", argv), reports=True)

    def setup(self, name: str, argv: list[str]) -> Step:
        """A step that prepares for the load on the host, while the model loads."""
        return revised(self._task(name, "setup", argv), after=self.prepared)

    def _task(self, name: str, role: str, argv: list[str]) -> Step:
        return Step(
            name=name,
            role=role,
            argv=tuple(argv),
            nodes=(self.node,),
            service=False,
            env=host_safe(self.env),
            srun_options=self.srun_options,
            load=self.load,
        )

    def on_host(self, path: str) -> str:
        """Where the host has a path that a recipe gives as a container sees it."""
        sources = {}
        for mount in self.mounts:
            source, _, rest = mount.partition(":/")
            sources[f"/{rest.partition(':')[0]}".rstrip("/")] = source
        for mounted_at in sorted(sources, key=len, reverse=True):
            if f"{path}/".startswith(f"{mounted_at}/"):
                return sources[mounted_at] + path.removeprefix(mounted_at)
        return path


def host_safe(env: dict[str, str]) -> dict[str, str]:
    """Drop the variables that would point our own interpreter at an image's programs and libraries."""
    return {name: value for name, value in env.items() if name != "PATH" and not name.startswith(("PYTHON", "LD_"))}


class ClientPlacement(Model):
    node: Literal["head", "last_decode", "dedicated"] = Field("head", description="Where the client runs.")


class Benchmark(Model):
    """A recipe's `benchmark` section, and the steps that carry it out."""

    type: str
    concurrencies: Concurrencies = Field((), description='Requests in flight: `8`, `"4x8"`, `"4, 8"` or a list.')
    isl: Count | None = Field(None, description="Input length in tokens.")
    osl: Count | None = Field(None, description="Output length in tokens.")
    env: Environment = Field(default_factory=dict, description="The client's variables.")
    placement: ClientPlacement = ClientPlacement.default()
    colocate_with_frontend: bool = Field(True, description="Those that ask for a dedicated node share one.")

    holds: ClassVar[bool] = False  # the deployment stays up until it is cancelled
    local_clients: ClassVar[bool] = False  # its clients may use localhost, so the endpoint listens on every address
    sends_lengths: ClassVar[bool] = False  # isl and osl are what it sends, rather than labels
    isolates: ClassVar[bool] = False  # it can measure a role that runs alone
    sessions: ClassVar[bool] = False  # its requests are turns of long conversations, which routers should follow
    zero_is_default: ClassVar[tuple[str, ...]] = ("isl", "osl")

    @abstractmethod
    def steps(self, target: Target) -> list[Step]:
        """The steps of one variant. loads.py makes its client wait for the deployment and for earlier loads."""

    def problems(self, target: Target) -> Iterator[Problem]:
        yield from ()

    @property
    def kind(self) -> LoadKind:
        return LoadKind.LISTED

    @property
    def step_name(self) -> str:
        return self.type

    @property
    def folder(self) -> str:
        """Where under the point's logs its results go. A number is added if an earlier load has that folder."""
        return self.step_name

    @property
    def client_image(self) -> str | None:
        """The image that its client runs in, if that is not the model's."""
        return None

    @property
    def dataset(self) -> str | None:
        """The name or file of its prompts, unless they are random."""
        return None

    def variants(self) -> list["Benchmark"]:
        """The benchmark as one section for each load that it sends."""
        return [self]

    def describe(self) -> LoadFacts:
        """The load of a section that has no further variants."""
        given = flatten(self.model_dump(mode="json", exclude=_NOT_THE_LOAD))
        settings = {name: _storable(value) for name, value in given.items()}
        # Only a listed load has a measurement at each concurrency. Elsewhere they bound a search, or reach the client.
        shaping = () if self.kind is LoadKind.LISTED else self.concurrencies
        return LoadFacts(
            id=content_id(settings, shaping),
            benchmark=self.type,
            kind=self.kind,
            settings=settings,
            concurrencies=self.measured,
            isl=self.isl,
            osl=self.osl,
            dataset=self.dataset,
        )

    @property
    def measured(self) -> tuple[int, ...]:
        """The concurrencies that will each have a result."""
        if self.kind is not LoadKind.LISTED:
            return ()
        return tuple(dict.fromkeys(self.concurrencies))

    @property
    def fresh_prompts(self) -> bool:
        """Whether no earlier point can have left its prompts in a worker's cache."""
        return False

    @property
    def fresh_workers(self) -> bool:
        """Whether each of its measurements needs workers that have served nothing else."""
        return False

    @property
    def empties_caches(self) -> bool:
        """Whether it has the workers empty every tier of their caches before each measurement."""
        return False

    @property
    def estimate_s(self) -> float:
        """Roughly how long it takes, for deciding what fits in one job."""
        return 1800

    @property
    def paths(self) -> tuple[str, ...]:
        """Files that it reads, as a container sees them."""
        return ()


def flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A section's settings by dotted path."""
    flat = {}
    for name, value in section.items():
        if not isinstance(value, dict):
            flat[prefix + name] = value
        elif value:
            flat.update(flatten(value, f"{prefix}{name}."))
    return flat


def _storable(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such number
    return value

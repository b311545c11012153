"""What every frontend provides."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt

from srtslurm.engines.base import CounterNames, Engine, ServerProcess, Serving
from srtslurm.engines.ports import Ports
from srtslurm.errors import Problem
from srtslurm.fields import Environment, Flags, Model
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe

Workers = dict[str, ServerProcess]  # those that take requests, by step name


@dataclass(frozen=True)
class Endpoint:
    """Where a router listens."""

    node: int
    host: str  # the address that it binds
    port: str

    @property
    def address(self) -> str:
        """Where others reach it."""
        return f"{tokens.ip(self.node)}:{self.port}"


@dataclass(frozen=True)
class RouterProcess:
    """One launch of a router, or of the proxy before several."""

    argv: list[str]
    other_ports: tuple[str, ...] = ()  # beside its endpoint's
    files: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # variables that the recipe's win over


class FrontendPlacement(Model):
    node: Literal["head", "first_decode", "dedicated"] = Field("head", description="Where the public endpoint is.")


class Frontend(Model):
    """A recipe's `frontend` section, and how to put workers behind it."""

    type: str
    args: Flags = Field(default_factory=dict, description="The router's flags.")
    env: Environment = Field(default_factory=dict, description="The router's variables.")
    placement: FrontendPlacement = FrontendPlacement.default()
    container_image: str | None = Field(None, description="The router's image; by default the model's.")
    numa_bind: bool = Field(False, description="Bind the router to NUMA node 0.")
    enable_multiple_frontends: bool = Field(True, description="With several nodes, run several routers behind nginx.")
    num_additional_frontends: NonNegativeInt = Field(9, description="At most this many more than one, a node each.")
    nginx_container: str = Field("nginx:1.27.4", description="nginx's image.")
    nginx_raise_ulimit: bool | None = Field(None, description="Let nginx open a million files.")
    nginx_session_affinity: bool = Field(False, description="Keep each session on one router.")
    nginx_session_affinity_header: str = Field(
        "X-Dynamo-Session-ID", pattern=r"^[\w-]+$", description="The header that names a session."
    )
    nginx_keepalive_timeout: str = Field("600s", pattern=r"^\d+(ms|[smhd])?$", description="For idle connections.")

    # The types of engine that it serves, beside those that name it in their own `frontends`.
    engine_types: ClassVar[tuple[str, ...]] = ()
    uses_dynamo: ClassVar[bool] = False
    session_header: ClassVar[str] = ""  # by which it can keep a conversation on one worker

    def serves(self, engine: Engine) -> bool:
        return self.type in engine.frontends or engine.type in self.engine_types

    @abstractmethod
    def router(self, roles: Collection[str]) -> "RouterFrontend | None":
        """The router before workers of these roles, or None if the one worker serves clients itself."""

    def problems(self, serving: Serving) -> Iterator[Problem]:
        yield from ()


class RouterFrontend(Frontend):
    """A frontend that is a program of its own."""

    replicates: ClassVar[bool] = True  # several can stand behind nginx
    starts_last: ClassVar[bool] = True  # it expects its workers to be up
    runs_setup_script: ClassVar[bool] = False  # its container is prepared as the workers' are
    sums: ClassVar[dict[str, str]] = {}  # from its /metrics; see rundir.steps.Scrape
    counters: ClassVar[CounterNames] = CounterNames()

    def router(self, roles: Collection[str]) -> "RouterFrontend | None":
        return self

    @abstractmethod
    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        """One router before these workers."""

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        """What shows that the router at `url` knows all these workers."""
        return [Probe("http", f"{url}/health")]


def by_role(workers: Workers) -> dict[str, Workers]:
    roles: dict[str, Workers] = {}
    for name, process in workers.items():
        roles.setdefault(process.role, {})[name] = process
    return roles


def listed_workers(url: str, workers: Workers) -> list[Probe]:
    """The probes for a router that lists its workers at /workers."""
    return [
        Probe(
            "count",
            f"{url}/workers",
            label=f"{role} workers",
            items="workers",
            where={"worker_type": ["regular" if role == "agg" else role], "is_healthy": [True]},
            count=len(members),
            members={name: process.address for name, process in members.items()},
        )
        for role, members in by_role(workers).items()
    ]

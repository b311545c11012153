"""What every frontend provides."""

import builtins
from collections.abc import Collection, Iterator
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt

from srtslurm.engines.base import Engine, ServerProcess, Serving
from srtslurm.errors import Problem
from srtslurm.fields import Environment, Flags, Model
from srtslurm.rundir.steps import Probe

Workers = dict[str, ServerProcess]  # those that take requests, by step name


class FrontendPlacement(Model):
    node: Literal["head", "first_decode", "dedicated"] = Field("head", description="Where the public endpoint is.")


class Frontend(Model):
    """A recipe's `frontend` section, and how to put workers behind it."""

    type: str
    args: Flags = Field({}, description="The router's flags.")
    env: Environment = Field({}, description="The router's variables.")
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

    engines: ClassVar[tuple[builtins.type[Engine], ...]] = (Engine,)
    uses_dynamo: ClassVar[bool] = False
    replicates: ClassVar[bool] = True  # several can stand behind nginx
    starts_last: ClassVar[bool] = True  # it expects its workers to be up
    sums: ClassVar[dict[str, str]] = {}  # from its /metrics; see runtime.spec.Scrape

    def is_direct(self, roles: Collection[str]) -> bool:
        """Whether the one worker serves clients itself."""
        return False

    def launch(self, workers: Workers, node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        raise NotImplementedError

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        """What shows that the router at `url` knows all these workers."""
        return [Probe("http", f"{url}/health")]

    def problems(self, serving: Serving) -> Iterator[Problem]:
        yield from ()


def by_role(workers: Workers) -> dict[str, Workers]:
    roles: dict[str, Workers] = {}
    for name, process in workers.items():
        roles.setdefault(process.role, {})[name] = process
    return roles


def listed_workers(url: str, workers: Workers) -> list[Probe]:
    """For the routers that list their workers at /workers."""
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

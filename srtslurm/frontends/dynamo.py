"""Dynamo's frontend, which finds its workers through etcd."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from srtslurm.engines.base import ServerProcess, Serving, flags, kebab
from srtslurm.errors import Problem
from srtslurm.frontends.base import Frontend, Workers, by_role
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe

_COMPONENTS = {"prefill": ["prefill"], "decode": ["backend", "decode", "tensorrt_llm"]}
_RENAMED_IN_1_0 = {"store-kv": "discovery-backend", "router-ttl": "router-ttl-secs"}


class DynamoFrontend(Frontend):
    type: Literal["dynamo"] = "dynamo"

    uses_dynamo = True
    starts_last = False
    sums: ClassVar = {
        "running_requests": r"dynamo_frontend_inflight_requests\b",
        "queued_requests": r"dynamo_frontend_queued_requests\b",
    }

    def problems(self, serving: Serving) -> Iterator[Problem]:
        version = serving.dynamo.version if serving.dynamo else None
        for old, new in _RENAMED_IN_1_0.items():
            if version and version >= (1, 1) and old in kebab(self.args):
                yield Problem(f"frontend.args.{old}", f"Dynamo 1.1 and later have no {old}", f"write {new}", "warning")
        if version and version >= (1, 6) and serving.dynamo and serving.dynamo.request_plane == "http":
            yield Problem("dynamo.request_plane", "Dynamo 1.6 has no http plane", "use tcp")

    def launch(self, workers: Workers, node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        argv = ["python3", "-m", "dynamo.frontend", "--http-host", host, "--http-port", port]
        return ServerProcess(
            [*argv, *flags(kebab(self.args), ("http-host", "http-port"))], (node,), ports=[port], http=port
        )

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        # /health is 200 with no workers at all, and lists every endpoint of each: count those that generate.
        return [
            Probe(
                "count",
                f"{url}/health",
                label=f"{role} workers",
                items="instances",
                where={"endpoint": ["generate"], "component": _COMPONENTS.get(role, _COMPONENTS["decode"])},
                count=len(members),
                members={name: f"{tokens.ip(process.nodes[0])}:" for name, process in members.items()},
            )
            for role, members in by_role(workers).items()
        ]

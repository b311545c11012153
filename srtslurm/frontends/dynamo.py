"""Dynamo's frontend, which finds its workers through etcd."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from srtslurm.engines.base import CounterNames, Serving
from srtslurm.engines.flags import flags, kebab
from srtslurm.engines.ports import Ports
from srtslurm.errors import Problem
from srtslurm.frontends.base import Endpoint, RouterFrontend, RouterProcess, Workers, by_role
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe

_GENERATING_COMPONENTS = ["backend", "decode", "tensorrt_llm"]
# As variables, since the recipe's flags win over those, and releases before 1.3 would refuse the second as a flag.
_FOR_SESSIONS = {"DYN_ROUTER_MODE": "kv", "DYN_ROUTER_SESSION_AFFINITY_TTL_SECS": "3600"}
_RENAMED_IN_1_0 = {"store-kv": "discovery-backend", "router-ttl": "router-ttl-secs"}


class DynamoFrontend(RouterFrontend):
    type: Literal["dynamo"] = "dynamo"

    uses_dynamo = True
    session_header = "X-Dynamo-Session-ID"
    starts_last = False
    runs_setup_script = True
    sums: ClassVar = {
        "running_requests": r"dynamo_frontend_inflight_requests\b",
        "queued_requests": r"dynamo_frontend_queued_requests\b",
    }
    counters = CounterNames(
        requests=r"dynamo_frontend_requests_total\b",
        cache_hits=r"dynamo_frontend_cached_tokens_sum\b",
        cache_queries=r"dynamo_frontend_input_sequence_tokens_sum\b",
    )

    def problems(self, serving: Serving) -> Iterator[Problem]:
        dynamo = serving.dynamo
        if not dynamo:
            return
        for old, new in _RENAMED_IN_1_0.items():
            if dynamo.at_least((1, 1)) and old in kebab(self.args):
                yield Problem(f"frontend.args.{old}", f"Dynamo 1.1 and later have no {old}", f"write {new}", "warning")
        if dynamo.at_least((1, 6)) and dynamo.request_plane == "http":
            yield Problem("dynamo.request_plane", "Dynamo 1.6 has no http plane", "use tcp")

    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        argv = ["python3", "-m", "dynamo.frontend", "--http-host", endpoint.host, "--http-port", endpoint.port]
        argv += flags(kebab(self.args), skip=("http-host", "http-port"))
        return RouterProcess(argv, defaults=_FOR_SESSIONS if serving.sessions else {})

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        # /health is 200 with no workers at all, and lists every endpoint of each: count those that generate.
        roles = by_role(workers)
        probes = []
        for role, members in roles.items():
            components = ["prefill"] if role == "prefill" and "decode" in roles else _GENERATING_COMPONENTS
            probe = Probe(
                "count",
                f"{url}/health",
                label=f"{role} workers",
                items="instances",
                where={"endpoint": ["generate"], "component": components},
                count=len(members),
                members={name: f"{tokens.ip(process.nodes[0])}:" for name, process in members.items()},
            )
            probes.append(probe)
        return probes

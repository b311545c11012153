"""The processes of a deployment's workers. Services are planned from these, and then all become steps."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from srtslurm.engines.base import Engine, ServerProcess, Serving
from srtslurm.engines.dynamo import Dynamo
from srtslurm.engines.ports import PUBLIC_PORT, Ports
from srtslurm.engines.simulated import Simulated
from srtslurm.frontends.base import RouterFrontend
from srtslurm.frontends.simulated import SimulatedRouter
from srtslurm.planning.context import Context
from srtslurm.planning.profiling import profiler_for
from srtslurm.planning.roles import SizedRole
from srtslurm.rundir import tokens

_DYNAMO_WORKER_ENV = {
    "DYN_LOG": "info,dynamo_runtime::pipeline::network::ingress::push_handler=warn",  # it logs each request at info
    # It would idle for five seconds at each stop, in case a router still sent it requests. By then none does.
    "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0",
}


@dataclass(frozen=True)
class Servers:
    context: Context
    serving: Serving
    router: RouterFrontend | None
    engines: dict[str, Engine]  # by role
    processes: dict[str, ServerProcess]  # the workers', by step name
    profile_calls: list[dict[str, Any]]

    @cached_property
    def leaders(self) -> dict[str, ServerProcess]:
        """The processes that take requests."""
        return {name: process for name, process in self.processes.items() if process.leads}

    @property
    def public_node(self) -> int:
        if self.router:
            return self.context.layout.frontend
        return next(iter(self.leaders.values())).nodes[0]

    @property
    def url(self) -> str:
        return f"http://{tokens.ip(self.public_node)}:{tokens.port(PUBLIC_PORT)}"


def launch_workers(context: Context, ports: Ports) -> Servers:
    simulation = context.recipe.simulation
    serving = context.serving
    router = context.router
    engines = {role.name: role.engine for role in context.roles}
    if context.site.simulate:
        serving = replace(serving, dynamo=None, registry=None)
        router = SimulatedRouter(simulation=simulation) if router else None
        engines = dict.fromkeys(engines, Simulated(simulation=simulation))
    named: dict[str, ServerProcess] = {}
    profile_calls = []
    for role in context.roles:
        pool = context.pool(role)
        profiler = profiler_for(context, role)
        if profiler:
            pool = profiler.configure(pool)
        processes = engines[role.name].launch(pool, serving, ports)
        if not context.site.simulate:
            for process in processes:
                process.argv += role.spec.extra_args
        if serving.dynamo:
            _join_dynamo(context, serving.dynamo, role, processes, ports)
        if profiler:
            profile_calls += profiler.attach(processes, serving.dynamo)
        named |= _by_step_name(role, processes)
    return Servers(context, serving, router, engines, named, profile_calls)


def metrics_url(engine: Engine, process: ServerProcess) -> str:
    host = tokens.ip(process.nodes[0])
    if process.system:
        return f"http://{host}:{process.system}/metrics"
    return f"http://{host}:{process.http}{engine.metrics_path}"


def _by_step_name(role: SizedRole, processes: list[ServerProcess]) -> dict[str, ServerProcess]:
    """Names them `decode-0`, or `decode-0.1` where a worker has several."""
    if len(processes) == role.workers:
        return {f"{role.name}-{process.worker.index}": process for process in processes}
    named = {}
    ranks: Counter[int] = Counter()
    for process in processes:
        index = process.worker.index
        named[f"{role.name}-{index}.{ranks[index]}"] = process
        ranks[index] += 1
    return named


def _join_dynamo(
    context: Context, dynamo: Dynamo, role: SizedRole, processes: list[ServerProcess], ports: Ports
) -> None:
    uses_kvbm = any(name.startswith("DYN_KVBM_") for name in (*role.spec.env, *context.recipe.environment))
    port_variables = []  # these have fixed defaults, which workers on one node would fight over
    if dynamo.request_plane == "http":
        port_variables.append("DYN_HTTP_RPC_PORT")
    if uses_kvbm:
        port_variables += ["DYN_KVBM_LEADER_ZMQ_PUB_PORT", "DYN_KVBM_LEADER_ZMQ_ACK_PORT"]
    leader_env: dict[str, str] = {}
    for process in processes:
        node = process.nodes[0]
        process.system = ports.one(*process.nodes)
        process.env["DYN_SYSTEM_PORT"] = process.system
        process.ports.append(process.system)
        if process.leads:  # those that follow it come next, and share these
            leader_env = {name: ports.one(*process.worker.nodes) for name in port_variables}
            process.ports += leader_env.values()
            if uses_kvbm:
                leader_env["DYN_KVBM_LEADER_ZMQ_HOST"] = tokens.ip(node)
        process.defaults |= {**_DYNAMO_WORKER_ENV, **dynamo.env(node), **leader_env}
        process.wrapper = (*dynamo.network_wrapper, *process.wrapper)

"""Steps for the workers, for the routers before them, and for the check that all of it serves."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from srtslurm.benchmarks.base import host_safe
from srtslurm.engines.base import PUBLIC_PORT, Engine, Pool, ServerProcess, Serving
from srtslurm.engines.dynamo import Dynamo
from srtslurm.engines.simulated import Simulated
from srtslurm.frontends import nginx
from srtslurm.frontends.base import Frontend
from srtslurm.frontends.simulated import SimulatedRouter
from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.profiling import profiler_for
from srtslurm.planning.roles import SizedRole
from srtslurm.planning.services import Services
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import API_KEY, Call, Container, Probe, Restart, Scrape, Step

SERVING = "serving"  # the step that ends once every worker is registered and a token has come through

# Lines after which no engine recovers. Each engine adds its own.
FATAL = {
    r"(CUDA|HIP) out of memory|OutOfMemoryError": "lower the memory fraction, the batch cap or the largest CUDA graph",
    r"NCCL error|DistBackendError|ncclSystemError": "check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the nodes' fabric",
    # SGLang's storage tier provokes the bare code and gets over "... of type"; one failed transfer is one request's.
    r"Error: NIXL_ERR_BACKEND|Failed to register memory(?! of type)": "check RDMA devices and UCX settings",
    r"error: (unrecognized arguments|ambiguous option)|No such option": "this image lacks that flag; remove it",
    r"[Aa]ddress already in use|EADDRINUSE": "another process holds the port; end it, or ask for exclusive nodes",
}
_QUIET_DYNAMO = "info,dynamo_runtime::pipeline::network::ingress::push_handler=warn"  # it logs each request at info


@dataclass
class Servers:
    """The processes of a deployment. Services are planned from these, and then they become steps."""

    context: Context
    frontend: Frontend
    serving: Serving
    engines: dict[str, Engine] = field(default_factory=dict)
    processes: dict[str, ServerProcess] = field(default_factory=dict)  # the workers', by step name
    profile_calls: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def leaders(self) -> dict[str, ServerProcess]:
        return {name: process for name, process in self.processes.items() if process.leads}

    @property
    def public_node(self) -> int:
        return next(iter(self.leaders.values())).nodes[0] if self.serving.public_host else self.context.layout.frontend

    @property
    def url(self) -> str:
        return f"http://{tokens.ip(self.public_node)}:{tokens.port(PUBLIC_PORT)}"


def launch_workers(context: Context) -> Servers:
    servers = Servers(context, context.recipe.frontend, context.serving)
    if context.site.simulate:
        router = SimulatedRouter(simulation=context.recipe.simulation)
        servers = Servers(context, router, replace(context.serving, dynamo=None, registry=None))
    for role in context.roles:
        _launch_role(servers, role, context.pool(role))
    return servers


def _launch_role(servers: Servers, role: SizedRole, pool: Pool) -> None:
    context, serving = servers.context, servers.serving
    engine = Simulated(simulation=context.recipe.simulation) if context.site.simulate else role.engine
    profiler = profiler_for(context, role)
    processes = engine.launch(profiler.configure(pool) if profiler else pool, serving)
    ranks: dict[int, int] = {}
    for process in processes:
        assert process.worker
        rank = ranks[process.worker.index] = ranks.get(process.worker.index, -1) + 1
        suffix = f".{rank}" if len(processes) > role.workers else ""
        servers.processes[f"{role.name}-{process.worker.index}{suffix}"] = process
        process.argv += () if context.site.simulate else role.spec.extra_args
    if serving.dynamo:
        _join_dynamo(context, serving.dynamo, role, processes)
    servers.engines[role.name] = engine
    if profiler:
        servers.profile_calls += profiler.attach(processes, serving.dynamo)


def _join_dynamo(context: Context, dynamo: Dynamo, role: SizedRole, processes: list[ServerProcess]) -> None:
    # These have fixed defaults, which workers on one node would fight over.
    fixed = ["DYN_HTTP_RPC_PORT"] if dynamo.request_plane == "http" else []
    if kvbm := any(name.startswith("DYN_KVBM_") for name in (*role.spec.env, *context.recipe.environment)):
        fixed += ["DYN_KVBM_LEADER_ZMQ_PUB_PORT", "DYN_KVBM_LEADER_ZMQ_ACK_PORT"]
    leader: dict[str, str] = {}
    for process in processes:
        process.system = process.env["DYN_SYSTEM_PORT"] = context.ports.one()
        process.ports.append(process.system)
        if process.leads:  # those that follow it come next, and share these
            leader = {name: context.ports.one() for name in fixed}
            process.ports += leader.values()
            leader |= {"DYN_KVBM_LEADER_ZMQ_HOST": tokens.ip(process.nodes[0])} if kvbm else {}
        process.defaults |= {"DYN_LOG": _QUIET_DYNAMO, **dynamo.env(process.nodes[0]), **leader}
        process.wrapper = (*dynamo.network_wrapper, *process.wrapper)


def _fatal(context: Context, engine: type[Engine] | Engine) -> dict[str, str]:
    extra = dict.fromkeys(context.health.extra_fatal_log_patterns, "the recipe lists this line as fatal")
    return (FATAL | engine.fatal if context.health.fatal_log_markers else {}) | extra


def worker_steps(servers: Servers, services: Services, after: tuple[str, ...]) -> list[Step]:
    context, steps = servers.context, []
    shared = {"HEAD_NODE_IP": tokens.ip(context.layout.head), **services.discovery}
    loading: dict[int, list[str]] = {}
    for role in context.roles:
        engine, spec, hardware = servers.engines[role.name], role.spec, context.roles.hardware
        given = context.env(hardware.env | role.defaults.env | spec.env | context.recipe.environment)
        given = host_safe(given) if context.site.simulate else given
        templated = {name: value for name, value in given.items() if "{node" in value}
        restart = spec.restart
        common: dict[str, Any] = {
            "preamble": context.preamble,
            "container": context.container(context.image(role), prepared=True, staged=True),
            "timeout_s": context.health.timeout_s,
            "critical": spec.critical,
            "restart": Restart(
                restart.policy, restart.max_restarts, restart.backoff_seconds, restart.max_backoff_seconds
            ),
            "fatal": _fatal(context, engine),
            "survivable": tuple(FATAL),  # autotuners, for one, run out of memory on purpose and warn of it
            "log_facts": engine.log_facts,
            "versions": (*filter(None, [engine.distribution]), *(["ai-dynamo"] if context.dynamo else [])),
        }
        srun = slurm_options(context.recipe.srun_options | spec.srun_options)
        unset = tuple(name for name in hardware.unset if name not in given)
        for name, process in servers.processes.items():
            if process.role != role.name or not process.worker:
                continue
            services.wire(process)
            node = process.nodes[0]
            env = shared | process.defaults | given | process.env | context.mask(process.gpus if process.masked else ())
            for variable, value in templated.items():
                node_id = str(node - context.layout.engine_nodes.start)
                env[variable] = value.replace("{node}", tokens.host(node)).replace("{node_id}", node_id)
            for variable in process.unset:
                env.pop(variable, None)
            queue, limit = loading.setdefault(node, []), engine.starts_per_node
            steps.append(
                Step(
                    name,
                    role.name,
                    tuple(process.argv),
                    process.nodes,
                    worker=process.worker.index,
                    gpus=process.gpus,
                    tasks_per_node=len(process.gpus) if engine.uses_mpi else 1,
                    mpi="pmix" if engine.uses_mpi else "",
                    env=env,
                    unset=unset + process.unset,
                    files=process.files,
                    wrapper=process.wrapper,
                    srun_options=process.srun_options | srun,
                    ports=tuple(process.ports),
                    after=(*after, queue[-limit]) if 0 < limit <= len(queue) else after,
                    **_observation(engine, process),
                    **common,
                )
            )
            queue.append(name)
    return steps


def metrics_url(engine: Engine, process: ServerProcess) -> str:
    route = f"{process.system}/metrics" if process.system else process.http + engine.metrics_path
    return f"http://{tokens.ip(process.nodes[0])}:{route}"


def _observation(engine: Engine, process: ServerProcess) -> dict[str, Any]:
    """How a worker shows that it is ready and how busy it is, and how its caches are emptied."""
    url = f"http://{tokens.ip(process.nodes[0])}:{process.system or process.http}"
    scrape = Scrape(metrics_url(engine, process), engine.sums, engine.means) if engine.sums else None
    if not process.leads:
        return {"scrape": scrape} if process.own_metrics else {}
    if process.scheme != "http" and not process.system:
        return {"probes": (Probe("tcp", process.address),)}
    # Under Dynamo, registering is what shows a worker ready. Its own /health is asked only to take turns at loading.
    probes = (Probe("http", f"{url}/health"),) if process.serves_http or engine.starts_per_node else ()
    return {
        "probes": probes,
        "scrape": scrape,
        "reset": (Call(url + engine.flush_path, {}),) if process.serves_http and engine.flush_path else (),
    }


def frontend_steps(servers: Servers, services: Services, after: tuple[str, ...]) -> list[Step]:
    """The routers, nginx if there are several, and last the check that ends once a token has come through each."""
    context, frontend, serving = servers.context, servers.frontend, servers.serving
    leaders, public, port = servers.leaders, servers.public_node, tokens.port(PUBLIC_PORT)
    others = [node for node in context.layout.engine_nodes if node != public][: frontend.num_additional_frontends + 1]
    alone = serving.registry or frontend.placement.node == "first_decode" or len(context.layout.engine_nodes) == 1
    places = [] if serving.public_host else [(public, context.public_address(public), port)]
    if places and frontend.replicates and frontend.enable_multiple_frontends and not alone:
        places = [(node, tokens.ip(node), context.ports.one()) for node in others]
    routers = [frontend.launch(leaders, *place, serving) for place in places]
    waits = (*after, *leaders) if frontend.starts_last and not serving.registry else after
    steps = [_router_step(servers, services, index, router, waits) for index, router in enumerate(routers)]
    if routers and routers[0].http != port:
        steps.append(_nginx_step(context, routers, public, after))
    urls = [f"http://{router.address}" for router in routers]
    body = {"model": serving.served_name, "prompt": "Hello there", "max_tokens": 2, "ignore_eos": True}
    probes = [probe for url in urls for probe in frontend.probes(url, leaders, serving)]
    probes += [Probe("generate", f"{url}/v1/completions", body=body) for url in dict.fromkeys([*urls, servers.url])]
    needs = (*servers.processes, *(step.name for step in steps))
    check = Step(
        SERVING, "check", (), (public,), False, after=needs, probes=tuple(probes), timeout_s=context.health.timeout_s
    )
    given = context.recipe.environment | context.recipe.benchmark.env
    return [*steps, replace(check, env=context.env({API_KEY: given[API_KEY]} if API_KEY in given else {}))]


def _router_step(
    servers: Servers, services: Services, index: int, router: ServerProcess, after: tuple[str, ...]
) -> Step:
    context, frontend, dynamo = servers.context, servers.frontend, servers.serving.dynamo
    given = context.env(context.recipe.environment | context.recipe.frontend.env)
    wiring = services.discovery | dynamo.env(router.nodes[0]) if dynamo else {}
    image = context.image_or_models(frontend.container_image)
    return Step(
        f"frontend-{index}",
        "frontend",
        (*(["numactl", "--cpunodebind=0", "--membind=0"] if frontend.numa_bind else []), *router.argv),
        router.nodes,
        # Images built on Open MPI start it on import, and it then wants a PMIx server.
        mpi="pmix" if any(engine.uses_mpi for engine in servers.engines.values()) else "",
        env=wiring | (host_safe(given) if context.site.simulate else given),
        files=router.files,
        wrapper=dynamo.network_wrapper if dynamo else (),
        preamble=context.preamble,
        container=context.container(image, prepared=bool(dynamo)),
        ports=tuple(router.ports),
        after=after,
        probes=(Probe("tcp", router.address),),
        timeout_s=context.health.timeout_s,
        fatal=_fatal(context, Engine),
        survivable=tuple(FATAL),
        scrape=Scrape(f"http://{router.address}/metrics", frontend.sums) if frontend.sums else None,
    )


def _nginx_step(context: Context, routers: list[ServerProcess], node: int, after: tuple[str, ...]) -> Step:
    frontend, cluster = context.recipe.frontend, context.site.cluster
    if frontend.nginx_raise_ulimit is None:
        frontend = frontend.model_copy(update={"nginx_raise_ulimit": cluster.nginx_raise_ulimit})
    on_host = "nginx" in cluster.binaries or not context.contained
    binary, port = cluster.binaries.get("nginx", "nginx"), tokens.port(PUBLIC_PORT)
    proxy = nginx.launch(frontend, routers, node, context.public_address(node), port, binary)
    return Step(
        "nginx",
        "proxy",
        tuple(proxy.argv),
        (node,),
        files=proxy.files,
        container=None if on_host else Container(context.site.image(frontend.nginx_container)),
        ports=(port,),
        after=after,
        probes=(Probe("tcp", proxy.address),),
        timeout_s=context.health.timeout_s,
    )

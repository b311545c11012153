"""Steps for the routers before the workers, and for the check that all of it serves."""

from srtslurm.benchmarks.base import host_safe
from srtslurm.engines.ports import PUBLIC_PORT, Ports
from srtslurm.frontends import nginx
from srtslurm.frontends.base import Endpoint, RouterFrontend, RouterProcess
from srtslurm.planning.context import Context
from srtslurm.planning.log_patterns import fatal_lines, suspect_lines
from srtslurm.planning.servers import Servers
from srtslurm.planning.services import Services
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import API_KEY, Container, Probe, Scrape, Step

SERVING = "serving"  # the step that ends once every worker is registered and a token has come through


def frontend_steps(servers: Servers, services: Services, after: tuple[str, ...], ports: Ports) -> list[Step]:
    """The routers, nginx if there are several, and last the check that ends once a token has come through each."""
    router = servers.router
    if not router:
        return [_serving_check(servers, [], [], [])]
    context = servers.context
    node = servers.public_node
    public = Endpoint(node, context.public_address(node), tokens.port(PUBLIC_PORT))
    replicas = [Endpoint(node, tokens.ip(node), ports.one(node)) for node in _replica_nodes(servers, router)]
    waits = after
    if router.starts_last and not servers.serving.registry:
        waits = (*after, *servers.leaders)
    steps = []
    probes = []
    urls = []
    for index, endpoint in enumerate(replicas or [public]):
        process = router.launch(servers.leaders, endpoint, servers.serving, ports)
        steps.append(_router_step(servers, services, router, f"frontend-{index}", endpoint, process, waits))
        urls.append(f"http://{endpoint.address}")
        probes += router.probes(urls[-1], servers.leaders, servers.serving)
    if replicas:
        steps.append(_nginx_step(context, replicas, public, after))
    return [*steps, _serving_check(servers, steps, probes, urls)]


def _replica_nodes(servers: Servers, router: RouterFrontend) -> list[int]:
    """The nodes of the routers behind nginx, or none if one router is the public endpoint itself."""
    engine_nodes = servers.context.layout.engine_nodes
    if not (router.replicates and router.enable_multiple_frontends):
        return []
    if servers.serving.registry or router.placement.node == "first_decode" or len(engine_nodes) == 1:
        return []
    others = [node for node in engine_nodes if node != servers.public_node]
    return others[: router.num_additional_frontends + 1]


def _serving_check(servers: Servers, routers: list[Step], registered: list[Probe], urls: list[str]) -> Step:
    context = servers.context
    body = {"model": servers.serving.served_name, "prompt": "Hello there", "max_tokens": 2, "ignore_eos": True}
    if context.fake_prefill:
        body |= context.roles.decoding.engine.decode_alone_fields
    generates = [Probe("generate", f"{url}/v1/completions", body=body) for url in dict.fromkeys([*urls, servers.url])]
    given = context.recipe.environment | context.recipe.benchmark.env
    return Step(
        SERVING,
        "check",
        (),
        (servers.public_node,),
        service=False,
        env=context.env({API_KEY: given[API_KEY]}) if API_KEY in given else {},
        after=(*servers.processes, *(step.name for step in routers)),
        probes=(*registered, *generates),
        timeout_s=context.health.timeout_s,
    )


def _router_step(
    servers: Servers,
    services: Services,
    router: RouterFrontend,
    name: str,
    endpoint: Endpoint,
    process: RouterProcess,
    after: tuple[str, ...],
) -> Step:
    context = servers.context
    dynamo = servers.serving.dynamo
    env = process.defaults | context.env(context.recipe.environment | context.recipe.frontend.env)
    if context.site.simulate:
        env = host_safe(env)
    if dynamo:
        env = services.discovery | dynamo.env(endpoint.node) | env
    scrape = Scrape(f"http://{endpoint.address}/metrics", router.sums, interval_s=context.scrape_interval_s)
    argv = process.argv
    if router.numa_bind:
        argv = ["numactl", "--cpunodebind=0", "--membind=0", *argv]
    return Step(
        name,
        "frontend",
        tuple(argv),
        (endpoint.node,),
        # Images built on Open MPI start it on import, and it then wants a PMIx server.
        mpi="pmix" if any(engine.uses_mpi for engine in servers.engines.values()) else "",
        env=env,
        files=process.files,
        wrapper=dynamo.network_wrapper if dynamo else (),
        preamble=context.preamble,
        container=context.container(context.image_or_models(router.container_image), prepared=router.runs_setup_script),
        ports=(endpoint.port, *process.other_ports),
        after=after,
        probes=(Probe("tcp", endpoint.address),),
        timeout_s=context.health.timeout_s,
        fatal=fatal_lines(context, {}),
        suspect=suspect_lines(context),
        scrape=scrape if router.sums else None,
    )


def _nginx_step(context: Context, routers: list[Endpoint], endpoint: Endpoint, after: tuple[str, ...]) -> Step:
    frontend = context.recipe.frontend
    cluster = context.site.cluster
    if frontend.nginx_raise_ulimit is None:
        frontend = frontend.model_copy(update={"nginx_raise_ulimit": cluster.nginx_raise_ulimit})
    if context.serving.sessions and frontend.session_header:
        affinity = {"nginx_session_affinity": True, "nginx_session_affinity_header": frontend.session_header}
        unstated = {name: value for name, value in affinity.items() if name not in frontend.model_fields_set}
        frontend = frontend.model_copy(update=unstated)
    on_host = "nginx" in cluster.binaries or not context.contained
    proxy = nginx.launch(frontend, routers, endpoint, cluster.binaries.get("nginx", "nginx"))
    return Step(
        "nginx",
        "proxy",
        tuple(proxy.argv),
        (endpoint.node,),
        files=proxy.files,
        wrapper=() if on_host else nginx.IN_ITS_IMAGE,
        container=None if on_host else Container(context.site.image(frontend.nginx_container)),
        ports=(endpoint.port,),
        after=after,
        probes=(Probe("tcp", endpoint.address),),
        timeout_s=context.health.timeout_s,
    )

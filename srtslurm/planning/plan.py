"""Puts a point's steps together."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from srtslurm.benchmarks.base import READY, Target
from srtslurm.engines.ports import Ports
from srtslurm.planning import setup
from srtslurm.planning.allocation import allocate
from srtslurm.planning.audits import deployment_audits, server_audits
from srtslurm.planning.clients import addresses, client_steps
from srtslurm.planning.context import Context
from srtslurm.planning.names import with_final_names
from srtslurm.planning.power import power_steps
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.reuse import cache_reset, with_reuse_keys
from srtslurm.planning.routers import SERVING, frontend_steps
from srtslurm.planning.servers import Servers, launch_workers
from srtslurm.planning.services import Services, plan_services, stated_ports
from srtslurm.planning.startup import with_fast_start
from srtslurm.planning.target import base_target
from srtslurm.planning.workers import worker_steps
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Plan, Probe, Step

_TYPICAL_LOAD_S = 600
_SIMULATED_MEASUREMENT_S = 3


def plan_point(context: Context, facts: Facts, resolved: dict[str, Any]) -> PlannedPoint:
    target = base_target(context)
    if context.site.server:
        plan = _against_server(context, facts, target)
        binaries: tuple[str, ...] = ()
    else:
        plan, binaries = _deployed(context, facts, target)
    images = [step.container.image for step in plan.steps if step.container and context.contained]
    return PlannedPoint(
        facts,
        plan,
        allocate(context, max(step.tasks_per_node for step in plan.steps)),
        resolved,
        served_name=context.served_name,
        architecture=_architecture(context),
        images=tuple(dict.fromkeys(images)),
        environment=_submitters_variables(plan.steps),
        binaries=binaries,
        load_s=context.recipe.simulation.load_time_s + 1 if context.site.simulate else _TYPICAL_LOAD_S,
        measure_s=_measure_s(context),
        secrets=context.secrets,
        paths=_paths(context, target),
    )


def _deployed(context: Context, facts: Facts, target: Target) -> tuple[Plan, tuple[str, ...]]:
    """The plan of a point that starts its own servers, and the programs that these need on the hosts."""
    ports = Ports(context.site.local, reserved=stated_ports(context))
    first, teardown = setup.host_steps(context)
    servers = launch_workers(context, ports)
    services = plan_services(context, list(servers.processes.values()), ports, _names(first), SERVING)
    started = _names(first + services.early)
    workers = worker_steps(servers, services, started)
    power = power_steps(context, ports)
    frontends = frontend_steps(servers, services, started, ports)
    steps = [*services.early, *workers, *frontends, *services.late, *power]
    steps = with_reuse_keys(steps, context, facts, services.registries)
    on_hosts = [step for step in steps if step.name in services.registries or step.role == "proxy"]
    steps += setup.image_guard(context, workers[0].container, workers[0].nodes[0])
    lasting = [step for step in services.late + power if step.service]
    steps.append(Step(READY, "check", (), (servers.public_node,), service=False, after=(SERVING, *_names(lasting))))
    steps += client_steps(context, facts, _deployed_target(target, servers, services, workers, power, _names(first)))
    steps = first + setup.prepare_containers(context, steps, _names(first))
    steps = with_fast_start(context, steps, _names(first))
    plan = Plan(
        facts.name,
        tuple(with_final_names(steps, reserved=teardown)),
        servers.url,
        hold=context.recipe.benchmark.holds and not any(service.terminal for service in services.launched),
        teardown=tuple(teardown),
        identity=_identity(context),
        audits=deployment_audits(servers, frontends),
    )
    return plan, tuple(step.argv[0] for step in on_hosts if not step.container)


def _deployed_target(
    target: Target,
    servers: Servers,
    services: Services,
    workers: list[Step],
    power: list[Step],
    prepared: tuple[str, ...],
) -> Target:
    context = servers.context
    decoding = context.roles.decoding.name
    return revised(
        target,
        url=servers.url,
        env=target.env | addresses(servers) | services.client_env,
        prepared=prepared,
        workers=list(servers.leaders.values()),
        scrapes=[step.scrape for step in workers if step.scrape and step.role == decoding],
        before=servers.profile_calls,
        cache_reset=cache_reset(servers),
        isolated=context.recipe.isolate or "",
        fake_prefill=context.fake_prefill,
        meters=power,
        session_header=context.recipe.frontend.session_header,
        forced_acceptance=context.roles.decoding.shape.forced_acceptance,
    )


def _against_server(context: Context, facts: Facts, target: Target) -> Plan:
    """The plan of a point that only sends load, to a server that is already up. Nothing here starts or stops it."""
    url = urlsplit(context.site.server)
    port = url.port or (443 if url.scheme == "https" else 80)
    reachable = Probe("tcp", f"{url.hostname}:{port}")
    ready = Step(READY, "check", (), (0,), service=False, probes=(reachable,), timeout_s=30)
    env = {"SRT_FRONTEND_HOST": url.hostname or "", "SRT_FRONTEND_PORT": str(port)}
    clients = client_steps(context, facts, revised(target, env=target.env | env))
    steps = tuple(with_final_names([ready, *clients]))
    return Plan(facts.name, steps, context.site.server, audits=server_audits(context.site.server))


def _names(steps: list[Step]) -> tuple[str, ...]:
    return tuple(step.name for step in steps)


def _architecture(context: Context) -> str:
    if context.site.cluster.architecture or context.site.simulate:
        return context.site.cluster.architecture
    return context.roles.hardware.cpu


def _submitters_variables(steps: Iterable[Step]) -> tuple[str, ...]:
    """The variables that the steps take from the environment in which they are submitted."""
    values = "\n".join({value for step in steps for value in step.env.values()})
    return tuple(sorted({name for kind, name in tokens.PATTERN.findall(values) if kind == "env"}))


def _measure_s(context: Context) -> float:
    benchmarks = context.recipe.benchmarks
    if context.site.simulate:
        return _SIMULATED_MEASUREMENT_S * sum(max(1, len(benchmark.measured)) for benchmark in benchmarks)
    return sum(benchmark.estimate_s for benchmark in benchmarks)


def _identity(context: Context) -> dict[str, str]:
    """The versions and the image that the recipe expects to find."""
    if context.site.simulate:
        return {}
    identity = context.recipe.identity
    expected = {"ai-dynamo" if name == "dynamo" else name: version for name, version in identity.frameworks.items()}
    if identity.container.image:
        expected["image"] = identity.container.image
    return expected


def _paths(context: Context, target: Target) -> dict[str, str]:
    """The files and folders that must be there before the job starts, to what each is for."""
    if context.site.simulate:
        return {}
    paths = {}
    for mount in context.mounts:
        source = mount.partition(":/")[0]
        if source.startswith("/") and "<<" not in source:
            paths[source] = "a mount"
    if not context.site.server:
        for role in context.roles:
            for value in role.args.values():
                if isinstance(value, str) and value.startswith("/configs/"):
                    paths[target.on_host(value)] = f"a file that {role.name}'s flags name"
    for benchmark in context.recipe.benchmarks:
        for path in benchmark.paths:
            paths[target.on_host(path)] = "the benchmark's input"
    if context.model_folder:
        paths[context.model_folder] = "the model"
    return paths

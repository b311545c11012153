"""Puts a point's steps together."""

from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from srtslurm.benchmarks.base import READY, Target
from srtslurm.planning import setup
from srtslurm.planning.allocation import allocate
from srtslurm.planning.clients import addresses, aim, client_steps
from srtslurm.planning.context import Context
from srtslurm.planning.power import power_steps
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.reuse import with_reuse_keys
from srtslurm.planning.servers import SERVING, frontend_steps, launch_workers, worker_steps
from srtslurm.planning.services import plan_services
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.steps import Plan, Probe, Step

_TYPICAL_LOAD_S = 600


def plan_point(context: Context, facts: Facts, resolved: dict[str, Any]) -> PlannedPoint:
    recipe, benchmarks = context.recipe, context.recipe.benchmarks
    plan, target = _against_server(context) if context.site.server else _deployed(context, facts)
    steps = plan.steps
    return PlannedPoint(
        facts,
        plan,
        allocate(context, max(step.tasks_per_node for step in steps)),
        resolved,
        served_name=context.served_name,
        architecture=context.site.cluster.architecture or ("" if context.site.simulate else context.roles.hardware.cpu),
        images=tuple({step.container.image: 0 for step in steps if step.container and context.contained}),
        environment=tuple(sorted(context.variables)),
        binaries=tuple(step.argv[0] for step in steps if step.name in ("etcd", "nats", "nginx") and not step.container),
        load_s=recipe.simulation.load_time_s + 1 if context.site.simulate else _TYPICAL_LOAD_S,
        measure_s=sum(3 * max(1, len(b.measured)) if context.site.simulate else b.estimate_s for b in benchmarks),
        secrets=context.secrets,
        paths=_paths(context, target),
    )


def _deployed(context: Context, facts: Facts) -> tuple[Plan, Target]:
    recipe = context.recipe
    first, teardown = setup.host_steps(context)
    servers = launch_workers(context)
    services = plan_services(context, list(servers.processes.values()), _names(first), SERVING)
    started = _names(first + services.early)
    workers, power = worker_steps(servers, services, started), power_steps(context)
    steps = [
        *services.early,
        *workers,
        *frontend_steps(servers, services, started),
        *services.late,
        *power,
    ]
    steps = with_reuse_keys(steps, context, facts, services.registries)
    steps += setup.image_guard(context, workers[0].container, workers[0].nodes[0])
    lasting = [step for step in services.late + power if step.service]
    steps.append(Step(READY, "check", (), (servers.public_node,), service=False, after=(SERVING, *_names(lasting))))
    target = replace(
        target := aim(context),
        url=servers.url,
        env=target.env | addresses(servers) | services.client_env,
        prepared=_names(first),
        workers=list(servers.leaders.values()),
        scrapes=[step.scrape for step in workers if step.scrape and step.role == context.roles.decoding.name],
        before=servers.profile_calls,
    )
    usual_s = 0.25 if context.site.simulate else Plan.scrape_interval_s
    plan = Plan(
        recipe.name,
        (*first, *setup.prepare_containers(context, steps + client_steps(context, target), _names(first))),
        servers.url,
        hold=recipe.benchmark.holds and all(step.service for step in services.early + services.late),
        teardown=tuple(teardown),
        identity={} if context.site.simulate else _identity(context),
        scrape_interval_s=recipe.telemetry.collect_interval_ms / 1000 if power else usual_s,
    )
    return plan, target


def _against_server(context: Context) -> tuple[Plan, Target]:
    """Only the clients, for a server that is already up. Nothing here starts or stops it."""
    url = urlsplit(context.site.server)
    port = url.port or (443 if url.scheme == "https" else 80)
    env = {"SRT_FRONTEND_HOST": url.hostname or "", "SRT_FRONTEND_PORT": str(port)}
    target = replace(target := aim(context), env=target.env | env)
    ready = Step(
        READY, "check", (), (0,), service=False, probes=(Probe("tcp", f"{url.hostname}:{port}"),), timeout_s=30
    )
    return Plan(context.recipe.name, (ready, *client_steps(context, target)), context.site.server), target


def _names(steps: list[Step]) -> tuple[str, ...]:
    return tuple(step.name for step in steps)


def _identity(context: Context) -> dict[str, str]:
    identity = context.recipe.identity
    return {"ai-dynamo" if name == "dynamo" else name: version for name, version in identity.frameworks.items()} | (
        {"image": identity.container.image} if identity.container.image else {}
    )


def _paths(context: Context, target: Target) -> dict[str, str]:
    if context.site.simulate:
        return {}
    sources = (mount.partition(":/")[0] for mount in context.mounts)
    paths = {source: "a mount" for source in sources if source.startswith("/") and "<<" not in source}
    for role in () if context.site.server else context.roles:
        named = (value for value in role.args.values() if isinstance(value, str) and value.startswith("/configs/"))
        paths |= {target.on_host(path): f"a file that {role.name}'s flags name" for path in named}
    inputs = [path for benchmark in context.recipe.benchmarks for path in benchmark.paths]
    paths |= {target.on_host(path): "the benchmark's input" for path in inputs}
    return paths | ({context.model_folder: "the model"} if context.model_folder else {})

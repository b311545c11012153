"""Which services a point has, its own and those that Dynamo and the workers imply, and the order of their steps."""

import functools
import re
from dataclasses import dataclass

from srtslurm.engines.base import ServerProcess
from srtslurm.engines.ports import Ports
from srtslurm.planning.context import Context
from srtslurm.planning.credentials import credentials, password_step
from srtslurm.planning.mooncake import MooncakeMaster, find_master
from srtslurm.planning.service_steps import instances_of, service_step
from srtslurm.planning.service_types import ETCD_PORT, HOST_PROGRAMS, NATS_PORT, default_phase, nodes_for
from srtslurm.recipe.services import Service
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Step


@dataclass(frozen=True)
class Services:
    launched: list[Service]
    early: list[Step]  # workers wait for these
    late: list[Step]  # clients wait for these
    registries: list[str]  # the steps with which workers register
    discovery: dict[str, str]  # where etcd and NATS are, and how to log in
    client_env: dict[str, str]
    mooncake: MooncakeMaster | None


def plan_services(
    context: Context, processes: list[ServerProcess], ports: Ports, after: tuple[str, ...], serving: str
) -> Services:
    """`after` is what comes before all services, and `serving` the step that late ones follow."""
    wanted = wanted_services(context)
    launched = [service for service in wanted if not service.external]
    discovery = _discovery(context, wanted)
    mooncake = find_master(context, wanted)
    registries: list[str] = []

    def phase_steps(phase: str, after: tuple[str, ...]) -> list[Step]:
        """The infrastructure starts all at once, and other services in the order given."""
        steps: list[Step] = []
        for service in launched:
            if (service.start or default_phase(service)) != phase:
                continue
            instances = instances_of(context, service, processes)
            names = tuple(instance.name for instance in instances)
            steps += [
                service_step(context, service, instance, discovery, mooncake, after, ports) for instance in instances
            ]
            if service.type in HOST_PROGRAMS:
                registries.extend(names)
            if service.type == "etcd" and credentials(context, service):
                steps.append(password_step(steps[-1], discovery["ETCD_ENDPOINTS"]))
                names = (steps[-1].name,)
            if phase != "infra" and names:
                after = names
        return steps

    infrastructure = phase_steps("infra", after)
    early = infrastructure + phase_steps("before_workers", tuple(step.name for step in infrastructure) or after)
    late = phase_steps("after_frontend", (serving,))
    return Services(launched, early, late, registries, discovery, _client_env(context, launched), mooncake)


def stated_ports(context: Context) -> set[int]:
    """The ports that the recipe gives its own services."""
    ports = set()
    for service in context.recipe.services:
        if service.readiness and service.readiness.probed_port:
            ports.add(service.readiness.probed_port)
        if "port" in service.options:
            ports.add(service.options["port"])
    if context.recipe.telemetry.dcgm_exporter:
        ports.add(context.recipe.telemetry.dcgm_exporter.port)
    return ports


def wanted_services(context: Context) -> list[Service]:
    declared = context.recipe.services
    taken = {service.name for service in declared} | {service.type for service in declared}
    services = [_implied(name) for name in _implied_types(context) if name not in taken]
    services += declared
    if context.site.simulate:  # what is left needs neither an image nor the real stack
        services = [service for service in services if service.type == "generic" and not service.container]
    return [service for service in services if service.enabled]


def _implied_types(context: Context) -> list[str]:
    types = []
    if context.dynamo:
        types.append("etcd")
    if context.dynamo and context.dynamo.needs_nats:
        types.append("nats")
    for role in context.roles:
        if role.spec.mooncake_store_config:
            types.append("mooncake-master")
        types += role.engine.services(role.effective)
    return list(dict.fromkeys(types))


@functools.cache
def _implied(name: str) -> Service:
    return Service(name=name, type=name)


def _discovery(context: Context, services: list[Service]) -> dict[str, str]:
    env = {}
    for service in services:
        host = tokens.ip(nodes_for(context, service)[0])
        if service.type == "etcd":
            env["ETCD_ENDPOINTS"] = _url("http", service.external or f"{host}:{ETCD_PORT}")
        elif service.type == "nats":
            env["NATS_SERVER"] = _url("nats", service.external or f"{host}:{NATS_PORT}")
        env |= credentials(context, service)
    return env


def _url(scheme: str, address: str) -> str:
    return address if "://" in address else f"{scheme}://{address}"


def _client_env(context: Context, services: list[Service]) -> dict[str, str]:
    env = {}
    for service in services:
        nodes = nodes_for(context, service)
        prefix = "SRT_SERVICE_" + re.sub(r"\W", "_", service.name).upper()
        env[f"{prefix}_NODES"] = ",".join(map(tokens.host, nodes))
        env[f"{prefix}_IPS"] = ",".join(map(tokens.ip, nodes))
        env[f"{prefix}_NODE_COUNT"] = str(len(nodes))
    return env

"""Turns each launch of a service into a step."""

import re
from dataclasses import dataclass

from srtslurm.engines.base import ServerProcess
from srtslurm.engines.ports import Ports
from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.mooncake import LOCAL_HOSTNAME, MooncakeMaster
from srtslurm.planning.names import draft_name
from srtslurm.planning.service_types import (
    HOST_PROGRAMS,
    MOONCAKE_METADATA_PORT,
    MOONCAKE_PORT,
    default_phase,
    nodes_for,
    place,
    service_command,
    service_container,
)
from srtslurm.recipe.document import PLACEHOLDER
from srtslurm.recipe.services import Readiness, Service
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe, Step

_DEFAULT_TIMEOUT_S = 300


@dataclass(frozen=True)
class Instance:
    """One launch of a service."""

    name: str
    index: int
    node: int
    beside: ServerProcess | None = None  # the worker's process, for a service that has an instance for each


def instances_of(context: Context, service: Service, processes: list[ServerProcess]) -> list[Instance]:
    """One for each of the service's nodes, or for each worker's process that it runs beside."""
    places: list[tuple[int, ServerProcess | None]]
    if service.placement.per == "worker":
        where = place(service)
        places = [(process.nodes[0], process) for process in processes if where in ("workers", "compute", process.role)]
    else:
        places = [(node, None) for node in context.distinct(nodes_for(context, service))]
    declared = context.recipe.services
    name = draft_name(declared.index(service), service.name) if service in declared else service.name
    if len(places) == 1:
        return [Instance(name, 0, *places[0])]
    return [Instance(f"{name}-{index}", index, node, process) for index, (node, process) in enumerate(places)]


def service_step(
    context: Context,
    service: Service,
    instance: Instance,
    discovery: dict[str, str],
    mooncake: MooncakeMaster | None,
    after: tuple[str, ...],
    ports: Ports,
) -> Step:
    if service.command or service.args or service.env or service.preamble:
        service = _filled(service, _placeholders(context, service, instance))
    command = service_command(context, service, instance.node, ports)
    gpus = instance.beside.gpus if instance.beside else ()
    env = command.env | context.env(service.env) | context.mask(gpus)
    if service.inherit_discovery_env and service.type not in HOST_PROGRAMS:
        env = discovery | env
    if mooncake and service.type == "mooncake-store":
        env = {LOCAL_HOSTNAME: tokens.ip(instance.node)} | env | mooncake.env
    listening = command.ports
    probed = service.readiness.probed_port if service.readiness else None
    if probed and tokens.port(probed) not in listening:
        listening = list(dict.fromkeys([str(probed), *listening]))
    return Step(
        instance.name,
        "service",
        (*command.argv, *service.args),
        (instance.node,),
        service=not service.terminal,
        gpus=gpus,
        env=env,
        files=command.files,
        preamble=service.preamble,
        container=service_container(context, service),
        srun_options=_srun_options(service),
        ports=tuple(listening),
        after=after,
        probes=_probes(service.readiness, instance.node, listening, command.health_path),
        timeout_s=_timeout_s(service),
        critical=_critical(service),
    )


def _srun_options(service: Service) -> dict[str, str]:
    options = {}
    if service.cpus_per_task:
        options["cpus-per-task"] = str(service.cpus_per_task)
    if service.cpu_bind:
        options["cpu-bind"] = service.cpu_bind
    return slurm_options(options | service.srun_options)


def _timeout_s(service: Service) -> float | None:
    if service.terminal:
        return None
    return service.readiness.timeout_seconds if service.readiness else _DEFAULT_TIMEOUT_S


def _critical(service: Service) -> bool:
    if service.terminal:
        return True
    if service.critical is None:
        return default_phase(service) != "after_frontend"
    return service.critical


def _probes(readiness: Readiness | None, node: int, listening: list[str], health_path: str) -> tuple[Probe, ...]:
    if readiness and readiness.log:
        return (Probe("log", readiness.log.pattern),)
    if not listening:
        return ()
    port = listening[0]
    if readiness and readiness.probed_port and tokens.port(readiness.probed_port) in listening:
        port = tokens.port(readiness.probed_port)
    address = f"{tokens.ip(node)}:{port}"
    if readiness and readiness.http:
        return (Probe("http", f"http://{address}{readiness.http.path}", status=readiness.http.status),)
    if health_path and not readiness:
        return (Probe("http", f"http://{address}{health_path}"),)
    return (Probe("tcp", address),)


def _filled(service: Service, values: dict[str, str]) -> Service:
    def fill(text: str) -> str:
        text = re.sub(r"^/logs(?=/|$)", tokens.LOGS, text)  # so that it is found outside a container too
        return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)

    filled = {
        "command": tuple(map(fill, service.command)),
        "args": tuple(map(fill, service.args)),
        "env": {name: fill(value) for name, value in service.env.items()},
        "preamble": fill(service.preamble),
    }
    return service.model_copy(update=filled)


def _placeholders(context: Context, service: Service, instance: Instance) -> dict[str, str]:
    layout = context.layout
    nodes = nodes_for(context, service)
    values = {
        "index": str(instance.index),
        "role": place(service),
        "node": tokens.host(instance.node),
        "node_ip": tokens.ip(instance.node),
        "node_id": str(instance.node - layout.engine_nodes.start),
        "master_port": MOONCAKE_PORT,
        "metadata_port": MOONCAKE_METADATA_PORT,
        "gpus_per_node": str(context.roles.gpus_per_node),
        "pool_nodes": ",".join(map(tokens.host, nodes)),
        "pool_ips": ",".join(map(tokens.ip, nodes)),
        "pool_node_count": str(len(nodes)),
    }
    for name, node in (("head", layout.head), ("infra", layout.infra), ("pool", nodes[0])):
        values[f"{name}_node"] = tokens.host(node)
        values[f"{name}_ip"] = tokens.ip(node)
    if process := instance.beside:
        values |= {
            "worker_role": process.role,
            "worker_index": str(process.worker.index),
            "worker_node_rank": str(process.worker.nodes.index(instance.node)),
            "worker_gpus": ",".join(map(str, process.gpus)),
            "worker_gpu_count": str(len(process.gpus)),
            "worker_http_port": process.http,
        }
    return values

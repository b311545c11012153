"""Steps for a recipe's services, and for those that Dynamo and the workers' settings imply."""

import functools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from srtslurm.engines.base import ServerProcess
from srtslurm.engines.ports import Ports
from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.credentials import credentials, password_step
from srtslurm.planning.names import draft_name
from srtslurm.planning.service_types import (
    ETCD_PORT,
    HOST_PROGRAMS,
    MOONCAKE_METADATA_PORT,
    MOONCAKE_PORT,
    NATS_PORT,
    service_command,
)
from srtslurm.recipe.document import PLACEHOLDER
from srtslurm.recipe.services import INFRASTRUCTURE, Readiness, Service
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Probe, Step

CACHE_SERVICES = ("mooncake-master", "mooncake-store", "lmcache-server")  # they hold KV for the workers

_STORE_FILE = "mooncake_store_config.json"
_DEFAULT_TIMEOUT_S = 300
_DEFAULT_PLACES = {"generic": "head", "process-exporter": "all", **dict.fromkeys(INFRASTRUCTURE, "infra")}


@dataclass(frozen=True)
class Services:
    launched: list[Service]
    early: list[Step] = field(default_factory=list)  # workers wait for these
    late: list[Step] = field(default_factory=list)  # clients wait for these
    registries: list[str] = field(default_factory=list)  # the steps with which workers register
    discovery: dict[str, str] = field(default_factory=dict)  # where etcd and NATS are, and how to log in
    client_env: dict[str, str] = field(default_factory=dict)
    mooncake: Service | None = None
    mooncake_host: str = ""
    mooncake_port: str = ""

    def wire(self, process: ServerProcess, role_settings: dict[str, Any]) -> None:
        """Points a worker at the Mooncake master, if there is one. Its role's settings win over the master's."""
        if not self.mooncake:
            return
        options = self.mooncake.options
        master = f"{self.mooncake_host}:{self.mooncake_port}"
        metadata = f"http://{self.mooncake_host}:{MOONCAKE_METADATA_PORT}/metadata"
        store = {**options.get("store_config", {}), **role_settings, "master_server_address": master}
        file = _STORE_FILE
        if devices := options.get("device_names_by_gpu"):
            store["device_name"] = ",".join(dict.fromkeys(str(devices[gpu % len(devices)]) for gpu in process.gpus))
            file = f"gpu{process.gpus[0]}x{len(process.gpus)}_{file}"
        if role_settings:
            store.setdefault("metadata_server", metadata)
            file = f"{process.role}_{file}"
        process.files = {**process.files, file: json.dumps(store, indent=1)}
        if len(process.nodes) == 1:  # the ranks of one launch over several nodes each find their own
            process.defaults["MOONCAKE_LOCAL_HOSTNAME"] = tokens.ip(process.nodes[0])
        process.env |= {
            "MOONCAKE_MASTER": master,
            "MOONCAKE_TE_META_DATA_SERVER": metadata,
            "MOONCAKE_CONFIG_PATH": f"{tokens.FILES}/{file}",
        }


@dataclass(frozen=True)
class _Instance:
    """One launch of a service."""

    name: str
    index: int
    node: int
    beside: ServerProcess | None = None  # the worker's process, for a service that has an instance for each


def plan_services(
    context: Context, processes: list[ServerProcess], ports: Ports, after: tuple[str, ...], serving: str
) -> Services:
    """`after` is what comes before all services, and `serving` the step that late ones follow."""
    wanted = wanted_services(context)
    launched = [service for service in wanted if not service.external]
    discovery = _discovery(context, wanted)
    registries: list[str] = []

    def phase_steps(phase: str, after: tuple[str, ...]) -> list[Step]:
        """The infrastructure starts all at once, and other services in the order given."""
        steps: list[Step] = []
        for service in launched:
            if (service.start or _default_phase(service)) != phase:
                continue
            instances = _instances(context, service, processes)
            names = tuple(instance.name for instance in instances)
            steps += [_step(context, service, instance, discovery, after, ports) for instance in instances]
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
    mooncake = next((service for service in wanted if service.type == "mooncake-master"), None)
    return Services(
        launched,
        early,
        late,
        registries,
        discovery,
        _client_env(context, launched),
        mooncake,
        *_mooncake_address(context, mooncake),
    )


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


def place(service: Service) -> str:
    if service.placement.node:
        return service.placement.node
    if service.placement.per == "worker":
        return "workers"
    return _DEFAULT_PLACES.get(service.type, "workers")


def nodes_for(context: Context, service: Service) -> list[int]:
    layout = context.layout
    match place(service):
        case "head":
            return [layout.head]
        case "infra" | "dedicated":
            return [layout.infra]
        case "all":
            return list(range(layout.nodes))
        case "workers" | "compute":
            return layout.nodes_of()
        case role:
            return layout.nodes_of(role)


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


def _default_phase(service: Service) -> str:
    if service.type in HOST_PROGRAMS:
        return "infra"
    return "before_workers" if service.type in CACHE_SERVICES else "after_frontend"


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


def _mooncake_address(context: Context, master: Service | None) -> tuple[str, str]:
    if not master:
        return "", ""
    if not master.external:
        return tokens.ip(nodes_for(context, master)[0]), MOONCAKE_PORT
    host, _, port = master.external.partition(":")
    return host, port or MOONCAKE_PORT


def _client_env(context: Context, services: list[Service]) -> dict[str, str]:
    env = {}
    for service in services:
        nodes = nodes_for(context, service)
        prefix = "SRT_SERVICE_" + re.sub(r"\W", "_", service.name).upper()
        env[f"{prefix}_NODES"] = ",".join(map(tokens.host, nodes))
        env[f"{prefix}_IPS"] = ",".join(map(tokens.ip, nodes))
        env[f"{prefix}_NODE_COUNT"] = str(len(nodes))
    return env


def _instances(context: Context, service: Service, processes: list[ServerProcess]) -> list[_Instance]:
    places: list[tuple[int, ServerProcess | None]]
    if service.placement.per == "worker":
        where = place(service)
        places = [(process.nodes[0], process) for process in processes if where in ("workers", "compute", process.role)]
    else:
        places = [(node, None) for node in context.distinct(nodes_for(context, service))]
    declared = context.recipe.services
    name = draft_name(declared.index(service), service.name) if service in declared else service.name
    if len(places) == 1:
        return [_Instance(name, 0, *places[0])]
    return [_Instance(f"{name}-{index}", index, node, process) for index, (node, process) in enumerate(places)]


def _step(
    context: Context,
    service: Service,
    instance: _Instance,
    discovery: dict[str, str],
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
        container=_container(context, service),
        srun_options=_srun_options(service),
        ports=tuple(listening),
        after=after,
        probes=_probes(service.readiness, instance.node, listening, command.health_path),
        timeout_s=_timeout_s(service),
        critical=_critical(service),
    )


def _container(context: Context, service: Service) -> Container | None:
    if program := HOST_PROGRAMS.get(service.type):
        # A staged or installed etcd or NATS is preferred to an image that may only have been named to hold it.
        staged = program in context.site.cluster.binaries and not service.command
        if staged or not service.container:
            return None
    # A set-up script may be what installs LMCache, and its server must be the version that the workers have.
    prepared = service.type == "lmcache-server" and not service.container
    return context.container(context.image_or_models(service.container), prepared=prepared)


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
        return _default_phase(service) != "after_frontend"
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


def _placeholders(context: Context, service: Service, instance: _Instance) -> dict[str, str]:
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

"""Steps for a recipe's services, and for the etcd and NATS that Dynamo implies."""

import json
import re
from dataclasses import dataclass, field

from srtslurm.engines.base import Process, Worker
from srtslurm.errors import Problem
from srtslurm.planning.context import Context, slurm_options
from srtslurm.recipe.services import INFRASTRUCTURE, Readiness, Service, TcpProbe
from srtslurm.runtime import tokens
from srtslurm.runtime.spec import Probe, Step

_ETCD, _NATS = tokens.port(2379), tokens.port(4222)
_MOONCAKE = tuple(map(tokens.port, (8700, 8701, 8702)))  # master, metadata, metrics
_HOST_PROGRAMS = {"etcd": "etcd", "nats": "nats-server"}
_EXPORTER_PORTS = {"dcgm-exporter": 9401, "node-exporter": 9101, "process-exporter": 9256}
_STORE_FILE = "mooncake_store_config.json"


@dataclass
class Services:
    early: list[Step] = field(default_factory=list)  # workers wait for these
    late: list[Step] = field(default_factory=list)  # clients wait for these
    discovery: dict[str, str] = field(default_factory=dict)  # where etcd and NATS are
    client_env: dict[str, str] = field(default_factory=dict)
    mooncake: Service | None = None
    mooncake_host: str = ""

    def wire(self, process: Process) -> None:
        """Points a worker at the Mooncake master, if there is one."""
        if not self.mooncake:
            return
        external = self.mooncake.external
        host, _, port = external.partition(":") if external else (self.mooncake_host, "", "")
        port = port or _MOONCAKE[0]
        store = {**self.mooncake.options.get("store_config", {}), "master_server_address": f"{host}:{port}"}
        name = _STORE_FILE
        if devices := self.mooncake.options.get("device_names_by_gpu"):
            store["device_name"] = ",".join(dict.fromkeys(str(devices[gpu % len(devices)]) for gpu in process.gpus))
            name = f"gpu{process.gpus[0]}x{len(process.gpus)}_{_STORE_FILE}"
        process.files = {**process.files, name: json.dumps(store, indent=1)}
        process.defaults["MOONCAKE_LOCAL_HOSTNAME"] = tokens.ip(process.nodes[0])
        process.env |= {
            "MOONCAKE_MASTER": f"{host}:{port}",
            "MOONCAKE_TE_META_DATA_SERVER": f"http://{host}:{_MOONCAKE[1]}/metadata",
            "MOONCAKE_CONFIG_PATH": f"{tokens.FILES}/{name}",
        }


def plan_services(context: Context, processes: list[Process], after: tuple[str, ...], frontends: str) -> Services:
    """`after` is what comes before all services, and `frontends` the step that late ones follow."""
    planned, services = Services(), _wanted(context)
    for service in services:
        host = tokens.ip(_nodes(context, service)[0])
        if service.type == "etcd":
            planned.discovery["ETCD_ENDPOINTS"] = _url("http", service.external or f"{host}:{_ETCD}")
        elif service.type == "nats":
            planned.discovery["NATS_SERVER"] = _url("nats", service.external or f"{host}:{_NATS}")
        elif service.type == "mooncake-master":
            planned.mooncake, planned.mooncake_host = service, host
    phases: dict[str, list[Service]] = {"infra": [], "before_workers": [], "after_frontend": []}
    for service in services:
        phases[service.start or _phase(service)] += [] if service.external else [service]
    for phase, members in phases.items():
        after = (frontends,) if phase == "after_frontend" else after
        started: list[Step] = []
        for service in members:  # the infrastructure starts all at once, and the rest in the order given
            started += (steps := _steps(context, service, processes, planned, after))
            after = after if phase == "infra" else tuple(step.name for step in steps) or after
        after = tuple(step.name for step in started) or after
        (planned.late if phase == "after_frontend" else planned.early).extend(started)
    _refuse_clashes(context, planned.early + planned.late)
    return planned


def _url(scheme: str, address: str) -> str:
    return address if "://" in address else f"{scheme}://{address}"


def _wanted(context: Context) -> list[Service]:
    declared, dynamo = context.recipe.services, context.dynamo
    for index, service in enumerate(declared):
        for other in declared[:index]:
            if service.name == other.name or (service.type == other.type and service.type in INFRASTRUCTURE):
                context.problems.append(Problem(f"services.{index}.name", f"{service.name} is given twice", "keep one"))
        if service.terminal and not context.recipe.benchmark.holds:
            cause = f"both {service.name} and the benchmark would end the point"
            context.problems.append(Problem(f"services.{index}.terminal", cause, "set benchmark.type: manual"))
    implied = ["etcd", "nats"][: 0 if not dynamo else 2 if dynamo.needs_nats else 1]
    taken = {name for service in declared for name in (service.name, service.type)}
    services = [*(Service.model_construct(name=name, type=name) for name in implied if name not in taken), *declared]
    if context.site.simulate:  # what is left needs neither an image nor the real stack
        services = [service for service in services if service.type == "generic" and not service.container]
    return [service for service in services if service.enabled]


def _phase(service: Service) -> str:
    if service.type in _HOST_PROGRAMS:
        return "infra"
    return "before_workers" if service.type.startswith("mooncake") else "after_frontend"


def _place(service: Service) -> str:
    defaults = {"generic": "head", "process-exporter": "all", **dict.fromkeys(INFRASTRUCTURE, "infra")}
    return service.placement.node or (
        "workers" if service.placement.per == "worker" else defaults.get(service.type, "workers")
    )


def _nodes(context: Context, service: Service) -> list[int]:
    layout, place = context.layout, _place(service)
    fixed = {"head": [layout.head], "infra": [layout.infra], "dedicated": [layout.infra], "all": [*range(layout.nodes)]}
    nodes = fixed.get(place) or (layout.nodes_of() if place in ("workers", "compute") else layout.nodes_of(place))
    if not nodes or (service.placement.per == "worker" and place in fixed):
        key = f"services.{context.recipe.services.index(service)}.placement"
        context.problems.append(Problem(key, f"{service.name} has no {place} workers to run beside", "name a role"))
    return nodes or [layout.head]


def _builtin(context: Context, service: Service, node: int) -> tuple[list[str], list[str], dict[str, str]]:
    """A type's own command, ports and files."""
    host, options = tokens.ip(node), service.options
    program = _HOST_PROGRAMS.get(service.type, "")
    program = context.site.cluster.binaries.get(program, program)
    if service.type == "etcd":
        peer, url = context.ports.one(), f"http://{host}:{_ETCD}"
        peers = f"http://127.0.0.1:{peer}"
        argv = [program, f"--data-dir={tokens.SCRATCH}/etcd", "--name=head", f"--initial-cluster=head={peers}"]
        argv += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        return [*argv, f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"], [_ETCD, peer], {}
    if service.type == "nats":
        files = {"nats.conf": f"max_payload: {options.get('max_payload_mb', 1) << 20}\n"}
        argv = [
            program,
            "-a",
            host,
            "-p",
            _NATS,
            "-js",
            "-sd",
            f"{tokens.SCRATCH}/nats",
            "-c",
            f"{tokens.FILES}/nats.conf",
        ]
        return argv, [_NATS], files
    if service.type == "mooncake-master":
        argv = ["mooncake_master", f"--port={_MOONCAKE[0]}", f"--http_metadata_server_port={_MOONCAKE[1]}"]
        argv += [
            f"--metrics_port={_MOONCAKE[2]}",
            "--enable_http_metadata_server=true",
            "--enable_metric_reporting=true",
        ]
        argv += ["--eviction_high_watermark_ratio=0.9", "--default_kv_lease_ttl=10000", "--rpc_thread_num=16"]
        return argv, list(_MOONCAKE), {}
    if service.type not in _EXPORTER_PORTS:
        return [], [], {}
    port = str(options.get("port", _EXPORTER_PORTS[service.type]))
    argv = {
        "dcgm-exporter": [
            "dcgm-exporter",
            f"--collect-interval={options.get('collect_interval_ms', 1000)}",
            "--address",
        ],
        "node-exporter": ["node_exporter", "--web.listen-address"],
        "process-exporter": [options.get("binary", "process-exporter"), "--web.listen-address"],
    }[service.type]
    return [*argv, f"{host}:{port}"], [port], {}


def _steps(
    context: Context, service: Service, processes: list[Process], planned: Services, after: tuple[str, ...]
) -> list[Step]:
    nodes, place = _nodes(context, service), _place(service)
    prefix = "SRT_SERVICE_" + re.sub(r"\W", "_", service.name).upper()
    planned.client_env |= {
        f"{prefix}_NODES": ",".join(map(tokens.host, nodes)),
        f"{prefix}_IPS": ",".join(map(tokens.ip, nodes)),
        f"{prefix}_NODE_COUNT": str(len(nodes)),
    }
    instances: list[tuple[int, Process | None]] = [(node, None) for node in context.distinct(nodes)]
    if service.placement.per == "worker":
        instances = [(p.nodes[0], p) for p in processes if place in ("workers", "compute", p.role)]
    # A staged or installed etcd or NATS is preferred to an image that may only have been named to hold it.
    program = _HOST_PROGRAMS.get(service.type)
    on_host = program and (not service.container or (program in context.site.cluster.binaries and not service.command))
    image = context.site.image(service.container) if service.container else context.image()
    srun = {"cpus-per-task": service.cpus_per_task, "cpu-bind": service.cpu_bind}
    steps = []
    for index, (node, process) in enumerate(instances):
        values = _placeholders(context, nodes, node, process) | {"index": str(index), "role": place}

        def fill(text: str, values: dict[str, str] = values) -> str:
            return re.sub(r"(?<!\$)\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)

        argv, ports, files = ([], [], {}) if service.command else _builtin(context, service, node)
        probes = _probes(service.readiness, node, ports)
        declared = [str(probe.port) for probe in _port_probes(service.readiness)] if not ports else []
        steps.append(
            Step(
                service.name + (f"-{index}" if len(instances) > 1 else ""),
                "service",
                (*argv, *map(fill, service.command + service.args)),
                (node,),
                service=not service.terminal,
                gpus=process.gpus if process else (),
                env={
                    **(planned.discovery if service.inherit_discovery_env and not program else {}),
                    **context.env({name: fill(value) for name, value in service.env.items()}),
                    **context.mask(process.gpus if process else ()),
                },
                files=files,
                preamble=fill(service.preamble),
                container=None if on_host else context.container(image),
                srun_options=slurm_options({k: str(v) for k, v in srun.items() if v} | service.srun_options),
                ports=(*ports, *declared),
                after=after,
                probes=probes,
                timeout_s=None if service.terminal else service.readiness.timeout_seconds if service.readiness else 300,
                critical=service.terminal
                or (_phase(service) != "after_frontend" if service.critical is None else service.critical),
            )
        )
    return steps


def _port_probes(readiness: Readiness | None) -> list[TcpProbe]:
    if not readiness or readiness.log:
        return []
    return [readiness.tcp or readiness.http or TcpProbe.model_construct(port=readiness.port or 0)]


def _probes(readiness: Readiness | None, node: int, ports: list[str]) -> tuple[Probe, ...]:
    if readiness and readiness.log:
        return (Probe("log", readiness.log.pattern),)
    if not readiness:
        return tuple(Probe("tcp", f"{tokens.ip(node)}:{port}") for port in ports[:1])
    number = _port_probes(readiness)[0].port
    address = f"{tokens.ip(node)}:{tokens.port(number) if tokens.port(number) in ports else number}"
    http = readiness.http
    return (Probe("http", f"http://{address}{http.path}", status=http.status) if http else Probe("tcp", address),)


def _placeholders(context: Context, nodes: list[int], node: int, process: Process | None) -> dict[str, str]:
    layout = context.layout
    values = {
        "node": tokens.host(node),
        "node_ip": tokens.ip(node),
        "node_id": str(node - layout.engine_nodes.start),
        "master_port": _MOONCAKE[0],
        "metadata_port": _MOONCAKE[1],
        "gpus_per_node": str(context.roles.gpus_per_node),
        "pool_nodes": ",".join(map(tokens.host, nodes)),
        "pool_ips": ",".join(map(tokens.ip, nodes)),
        "pool_node_count": str(len(nodes)),
    }
    for name, index in (("head", layout.head), ("infra", layout.infra), ("pool", nodes[0])):
        values |= {f"{name}_node": tokens.host(index), f"{name}_ip": tokens.ip(index)}
    worker: Worker | None = process.worker if process else None
    if process and worker:
        values |= {
            "worker_role": worker.role,
            "worker_index": str(worker.index),
            "worker_node_rank": str(worker.nodes.index(node)),
            "worker_gpus": ",".join(map(str, process.gpus)),
            "worker_gpu_count": str(len(process.gpus)),
            "worker_http_port": process.http,
        }
    return values


def _refuse_clashes(context: Context, steps: list[Step]) -> None:
    owners: dict[tuple[int, str], str] = {}
    for step in steps:
        for port in step.ports:
            if (owner := owners.setdefault((step.nodes[0], port), step.name)) != step.name:
                cause = f"{owner} and {step.name} both use port {port} on one node"
                context.problems.append(Problem("services", cause, "give each its own"))

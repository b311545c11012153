"""Steps for a recipe's services, and for the etcd and NATS that Dynamo implies."""

import functools
import json
import re
from dataclasses import dataclass, field, replace

from srtslurm.engines.base import ServerProcess, Worker
from srtslurm.planning.context import Context, slurm_options
from srtslurm.recipe.document import PLACEHOLDER
from srtslurm.recipe.services import INFRASTRUCTURE, Readiness, Service
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Probe, Step

_ETCD = tokens.port(2379)
_NATS = tokens.port(4222)
_MOONCAKE = tuple(map(tokens.port, (8700, 8701, 8702)))  # master, metadata, metrics
_HOST_PROGRAMS = {"etcd": "etcd", "nats": "nats-server"}
_EXPORTER_PORTS = {"dcgm-exporter": 9401, "node-exporter": 9101, "process-exporter": 9256}
_STORE_FILE = "mooncake_store_config.json"


@dataclass
class Services:
    early: list[Step] = field(default_factory=list)  # workers wait for these
    late: list[Step] = field(default_factory=list)  # clients wait for these
    registries: list[str] = field(default_factory=list)  # the steps with which workers register
    discovery: dict[str, str] = field(default_factory=dict)  # where etcd and NATS are
    client_env: dict[str, str] = field(default_factory=dict)
    mooncake: Service | None = None
    mooncake_host: str = ""

    def wire(self, process: ServerProcess) -> None:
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


def plan_services(context: Context, processes: list[ServerProcess], after: tuple[str, ...], frontends: str) -> Services:
    """`after` is what comes before all services, and `frontends` the step that late ones follow."""
    planned, services = Services(), _wanted(context)
    for service in services:
        host = tokens.ip(nodes_for(context, service)[0])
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
            started += (steps := _instances(context, service, processes, planned, after))
            if service.type in _HOST_PROGRAMS:
                planned.registries += [step.name for step in steps]
            after = after if phase == "infra" else tuple(step.name for step in steps) or after
        after = tuple(step.name for step in started) or after
        (planned.late if phase == "after_frontend" else planned.early).extend(started)
    return planned


def _url(scheme: str, address: str) -> str:
    return address if "://" in address else f"{scheme}://{address}"


def _wanted(context: Context) -> list[Service]:
    declared, dynamo = context.recipe.services, context.dynamo
    implied = ["etcd", "nats"][: 0 if not dynamo else 2 if dynamo.needs_nats else 1]
    taken = {name for service in declared for name in (service.name, service.type)}
    services = [*(_implied(name) for name in implied if name not in taken), *declared]
    if context.site.simulate:  # what is left needs neither an image nor the real stack
        services = [service for service in services if service.type == "generic" and not service.container]
    return [service for service in services if service.enabled]


@functools.cache
def _implied(name: str) -> Service:
    return Service(name=name, type=name)


def _phase(service: Service) -> str:
    if service.type in _HOST_PROGRAMS:
        return "infra"
    return "before_workers" if service.type.startswith("mooncake") else "after_frontend"


def place(service: Service) -> str:
    defaults = {"generic": "head", "process-exporter": "all", **dict.fromkeys(INFRASTRUCTURE, "infra")}
    return service.placement.node or (
        "workers" if service.placement.per == "worker" else defaults.get(service.type, "workers")
    )


def nodes_for(context: Context, service: Service) -> list[int]:
    layout, where = context.layout, place(service)
    fixed = {"head": [layout.head], "infra": [layout.infra], "dedicated": [layout.infra], "all": [*range(layout.nodes)]}
    return fixed.get(where) or (layout.nodes_of() if where in ("workers", "compute") else layout.nodes_of(where))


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
        payload_mb = options.get("max_payload_mb", 1)  # it refuses one above max_pending, which is 64 MB by default
        files = {"nats.conf": f"max_payload: {payload_mb << 20}\nmax_pending: {max(payload_mb, 64) << 20}\n"}
        argv = [program, "-a", host, "-p", _NATS, "-js", "-sd", f"{tokens.SCRATCH}/nats"]
        return [*argv, "-c", f"{tokens.FILES}/nats.conf"], [_NATS], files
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


def _instances(
    context: Context, service: Service, processes: list[ServerProcess], planned: Services, after: tuple[str, ...]
) -> list[Step]:
    nodes, where = nodes_for(context, service), place(service)
    prefix = "SRT_SERVICE_" + re.sub(r"\W", "_", service.name).upper()
    planned.client_env |= {
        f"{prefix}_NODES": ",".join(map(tokens.host, nodes)),
        f"{prefix}_IPS": ",".join(map(tokens.ip, nodes)),
        f"{prefix}_NODE_COUNT": str(len(nodes)),
    }
    instances: list[tuple[int, ServerProcess | None]] = [(node, None) for node in context.distinct(nodes)]
    if service.placement.per == "worker":
        instances = [
            (process.nodes[0], process) for process in processes if where in ("workers", "compute", process.role)
        ]
    env = planned.discovery if service.inherit_discovery_env and service.type not in _HOST_PROGRAMS else {}
    steps = []
    for index, (node, process) in enumerate(instances):
        values = _placeholders(context, nodes, node, process) | {"index": str(index), "role": where}
        name = service.name + (f"-{index}" if len(instances) > 1 else "")
        step = _step(context, _filled(service, values), name, node, process.gpus if process else ())
        steps.append(replace(step, env=env | step.env, after=after))
    return steps


def _filled(service: Service, values: dict[str, str]) -> Service:
    def fill(text: str) -> str:
        text = re.sub(r"^/logs(?=/|$)", tokens.LOGS, text)  # so that it is found outside a container too
        return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)

    words = {"command": tuple(map(fill, service.command)), "args": tuple(map(fill, service.args))}
    env = {name: fill(value) for name, value in service.env.items()}
    return service.model_copy(update={**words, "env": env, "preamble": fill(service.preamble)})


def _step(context: Context, service: Service, name: str, node: int, gpus: tuple[int, ...]) -> Step:
    argv, ports, files = (list(service.command), [], {}) if service.command else _builtin(context, service, node)
    readiness = service.readiness
    if readiness and readiness.probed_port and tokens.port(readiness.probed_port) not in ports:
        ports = list(dict.fromkeys([str(readiness.probed_port), *ports]))
    # A staged or installed etcd or NATS is preferred to an image that may only have been named to hold it.
    program = _HOST_PROGRAMS.get(service.type)
    on_host = program and (not service.container or (program in context.site.cluster.binaries and not service.command))
    srun = {"cpus-per-task": service.cpus_per_task, "cpu-bind": service.cpu_bind}
    critical = _phase(service) != "after_frontend" if service.critical is None else service.critical
    return Step(
        name,
        "service",
        (*argv, *service.args),
        (node,),
        service=not service.terminal,
        gpus=gpus,
        env=context.env(service.env) | context.mask(gpus),
        files=files,
        preamble=service.preamble,
        container=None if on_host else context.container(context.image_or_models(service.container)),
        srun_options=slurm_options({key: str(value) for key, value in srun.items() if value} | service.srun_options),
        ports=tuple(ports),
        probes=_probes(readiness, node, ports),
        timeout_s=None if service.terminal else readiness.timeout_seconds if readiness else 300,
        critical=critical or service.terminal,
    )


def _probes(readiness: Readiness | None, node: int, ports: list[str]) -> tuple[Probe, ...]:
    if readiness and readiness.log:
        return (Probe("log", readiness.log.pattern),)
    if not ports:
        return ()
    stated = tokens.port(readiness.probed_port or 0) if readiness else ""
    address = f"{tokens.ip(node)}:{stated if stated in ports else ports[0]}"
    http = readiness and readiness.http
    return (Probe("http", f"http://{address}{http.path}", status=http.status) if http else Probe("tcp", address),)


def _placeholders(context: Context, nodes: list[int], node: int, process: ServerProcess | None) -> dict[str, str]:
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

"""What each type of service is unless the recipe says otherwise: its program, its image, its place and its phase."""

from dataclasses import dataclass, field

from srtslurm.engines.ports import LMCACHE_PORT, Ports
from srtslurm.planning.context import Context
from srtslurm.planning.credentials import NATS_PASSWORD_VARIABLE, NATS_USER, credentials
from srtslurm.recipe.services import INFRASTRUCTURE, Service
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container

ETCD_PORT = tokens.port(2379)
NATS_PORT = tokens.port(4222)
MOONCAKE_PORT = tokens.port(8700)
MOONCAKE_METADATA_PORT = tokens.port(8701)
_MOONCAKE_METRICS_PORT = tokens.port(8702)

_LONGER_THAN_A_JOB_S = 365 * 86400

HOST_PROGRAMS = {"etcd": "etcd", "nats": "nats-server"}  # by type; these run outside a container if they can
CACHE_SERVICES = ("mooncake-master", "mooncake-store", "lmcache-server")  # they hold KV for the workers

_DEFAULT_PLACES = {"generic": "head", "process-exporter": "all", **dict.fromkeys(INFRASTRUCTURE, "infra")}
# No engine's image has these programs. The releases are those that srt-slurm uses.
_DEFAULT_IMAGES = {
    "dcgm-exporter": "nvcr.io#nvidia/k8s/dcgm-exporter:3.3.9-3.6.1-ubuntu22.04",
    "node-exporter": "quay.io#prometheus/node-exporter:v1.8.2",
}


@dataclass(frozen=True)
class ServiceCommand:
    argv: list[str]
    ports: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    health_path: str = ""  # on the first port; without one, it is ready once that port is open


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


def default_phase(service: Service) -> str:
    if service.type in HOST_PROGRAMS:
        return "infra"
    return "before_workers" if service.type in CACHE_SERVICES else "after_frontend"


def service_container(context: Context, service: Service) -> Container | None:
    """The container that a service runs in, or None if it runs on the host."""
    program = HOST_PROGRAMS.get(service.type)
    # A staged or installed etcd or NATS is preferred to an image that may only have been named to hold it.
    if program in context.site.cluster.binaries and not service.command:
        return None
    if service.container:
        return context.container(context.site.image(service.container))
    if program or service.type == "process-exporter":  # its own image has no shell to start it with
        return None
    # A set-up script may be what installs LMCache, and its server must be the version that the workers have.
    prepared = service.type == "lmcache-server"
    return context.container(context.image_or_models(_default_image(context, service)), prepared=prepared)


def _default_image(context: Context, service: Service) -> str | None:
    if service.type == "mooncake-store":  # it must be the version that its master is
        return next((other.container for other in context.recipe.services if other.type == "mooncake-master"), None)
    return _DEFAULT_IMAGES.get(service.type)


def service_command(context: Context, service: Service, node: int, ports: Ports) -> ServiceCommand:
    """The recipe's command for a service, or else its type's."""
    if service.command:
        return ServiceCommand(list(service.command))
    host = tokens.ip(node)
    options = service.options
    binaries = context.site.cluster.binaries
    match service.type:
        case "etcd":
            locked = bool(credentials(context, service))
            return _etcd(binaries.get("etcd", "etcd"), host, ports.one(node), locked)
        case "nats":
            password = credentials(context, service).get(NATS_PASSWORD_VARIABLE, "")
            return _nats(binaries.get("nats-server", "nats-server"), host, options.get("max_payload_mb", 1), password)
        case "mooncake-master":
            return _mooncake_master()
        case "lmcache-server":
            return _lmcache(host)
        case "dcgm-exporter":
            interval = f"--collect-interval={options.get('collect_interval_ms', 1000)}"
            return _exporter(["dcgm-exporter", interval, "--address"], host, options.get("port", 9401))
        case "node-exporter":
            return _exporter(["node_exporter", "--web.listen-address"], host, options.get("port", 9101))
        case "process-exporter":
            program = options.get("binary", "process-exporter")
            return _exporter([program, "--web.listen-address"], host, options.get("port", 9256))
    raise ValueError(f"a service of type {service.type} has no command")


def _etcd(program: str, host: str, peer_port: str, locked: bool) -> ServiceCommand:
    clients = f"http://{host}:{ETCD_PORT}"
    peers = f"http://127.0.0.1:{peer_port}"
    argv = [program, f"--data-dir={tokens.SCRATCH}/etcd", "--name=head", f"--initial-cluster=head={peers}"]
    argv += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    argv += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    if locked:
        # Dynamo logs in once, and its token would lapse in the five idle minutes of loading a model.
        # A random password gains nothing from a slow hash, and every process would wait for one.
        argv += [f"--auth-token-ttl={_LONGER_THAN_A_JOB_S}", "--bcrypt-cost=4"]
    return ServiceCommand(argv, [ETCD_PORT, peer_port])


def _nats(program: str, host: str, payload_mb: int, password: str) -> ServiceCommand:
    pending_mb = max(payload_mb, 64)  # it refuses a payload above max_pending, which is 64 MB by default
    config = f"max_payload: {payload_mb << 20}\nmax_pending: {pending_mb << 20}\n"
    env = {}
    if password:
        env[NATS_PASSWORD_VARIABLE] = password
        config += f"authorization: {{ user: {NATS_USER}, password: ${NATS_PASSWORD_VARIABLE} }}\n"
    argv = [program, "-a", host, "-p", NATS_PORT, "-js", "-sd", f"{tokens.SCRATCH}/nats"]
    return ServiceCommand([*argv, "-c", f"{tokens.FILES}/nats.conf"], [NATS_PORT], {"nats.conf": config}, env)


def _mooncake_master() -> ServiceCommand:
    argv = [
        "mooncake_master",
        f"--port={MOONCAKE_PORT}",
        f"--http_metadata_server_port={MOONCAKE_METADATA_PORT}",
        f"--metrics_port={_MOONCAKE_METRICS_PORT}",
        "--enable_http_metadata_server=true",
        "--enable_metric_reporting=true",
        "--eviction_high_watermark_ratio=0.9",
        "--default_kv_lease_ttl=10000",
        "--rpc_thread_num=16",
    ]
    return ServiceCommand(argv, [MOONCAKE_PORT, MOONCAKE_METADATA_PORT, _MOONCAKE_METRICS_PORT])


def _lmcache(host: str) -> ServiceCommand:
    """Only the node's own workers use the cache, so only the health check needs the node's address."""
    port = tokens.port(LMCACHE_PORT)
    http = tokens.port(LMCACHE_PORT + 1)
    argv = ["lmcache", "server", "--host", "127.0.0.1", "--port", port, "--http-host", host, "--http-port", http]
    return ServiceCommand(argv, [http, port], health_path="/healthcheck")


def _exporter(argv: list[str], host: str, port: int) -> ServiceCommand:
    """`argv` ends with the flag that takes the address."""
    return ServiceCommand([*argv, f"{host}:{port}"], [str(port)])

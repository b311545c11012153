"""Steps for the benchmark and the evaluations that follow it."""

from srtslurm.benchmarks import loads
from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.engines.ports import PUBLIC_PORT
from srtslurm.planning.context import Context
from srtslurm.planning.power_log import power_log_steps
from srtslurm.planning.servers import Servers, metrics_url
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import Facts, LoadFacts
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Step


def addresses(servers: Servers) -> dict[str, str]:
    """The variables through which a user's own client finds the deployment."""
    context = servers.context
    metrics = []
    env = {
        "SRT_FRONTEND_HOST": tokens.ip(servers.public_node),
        "SRT_FRONTEND_PORT": tokens.port(PUBLIC_PORT),
        "SRT_WORKER_NODES": ",".join(map(tokens.host, context.layout.nodes_of())),
        "SRT_GPUS_PER_NODE": str(context.roles.gpus_per_node),
    }
    leaders: dict[str, dict[int, tuple[str, str]]] = {}
    for process in servers.leaders.values():
        address = tokens.ip(process.nodes[0]), process.system or process.http
        leaders.setdefault(process.role, {}).setdefault(process.worker.index, address)
        metrics.append(metrics_url(servers.engines[process.role], process))
    for role, workers in leaders.items():
        env[f"SRT_{role.upper()}_IPS"] = ",".join(host for host, _ in workers.values())
        env[f"SRT_{role.upper()}_ENDPOINTS"] = ",".join(map(":".join, workers.values()))
    return env | {"AIPERF_SERVER_METRICS_URLS": ",".join(metrics)}


def client_steps(context: Context, facts: Facts, target: Target) -> list[Step]:
    def target_of(benchmark: Benchmark, load: LoadFacts) -> Target:
        image = benchmark.client_image
        own_env = context.env(context.recipe.environment | benchmark.env)
        return revised(
            target,
            container=context.container(context.image_or_models(image), prepared=not image),
            env=target.env | own_env,
            own_env=own_env,
            evaluation=load.evaluation,
            before=[] if load.evaluation else target.before,
        )

    steps = loads.load_steps(context.recipe.benchmarks, facts.loads, target_of)
    return steps + power_log_steps(context, target, steps)

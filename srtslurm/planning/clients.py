"""Steps for the benchmark and the evaluations that follow it."""

from dataclasses import replace

from srtslurm.benchmarks.base import READY, Target
from srtslurm.engines.base import PUBLIC_PORT
from srtslurm.errors import Problem
from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.servers import Servers
from srtslurm.runtime import tokens
from srtslurm.runtime.spec import Step


def aim(context: Context, url: str, node: int, env: dict[str, str]) -> Target:
    decoding = context.roles.decoding
    return Target(
        url=url,
        served_name=context.served_name,
        model=context.model,
        node=node,
        container=None,
        prepared=(),
        env={"SRT_LOG_DIR": tokens.LOGS, "SRTCTL_FRONTEND_TYPE": context.recipe.frontend.type, **env},
        gpus={role.name: role.workers * role.working_gpus for role in context.roles},
        shape=decoding.shape,
        capacity=decoding.capacity,
        workers=[],
        mounts=context.mounts,
        simulated=context.site.simulate,
        srun_options=slurm_options(context.recipe.srun_options),
    )


def addresses(servers: Servers) -> dict[str, str]:
    """The variables through which a user's own client finds the deployment."""
    context, metrics = servers.context, []
    env = {
        "SRT_FRONTEND_HOST": tokens.ip(servers.public_node),
        "SRT_FRONTEND_PORT": tokens.port(PUBLIC_PORT),
        "SRT_WORKER_NODES": ",".join(map(tokens.host, context.layout.nodes_of())),
        "SRT_GPUS_PER_NODE": str(context.roles.gpus_per_node),
    }
    leaders: dict[str, dict[int, tuple[str, str]]] = {}
    for process in servers.leaders.values():
        assert process.worker
        address = tokens.ip(process.nodes[0]), process.system or process.http
        leaders.setdefault(process.role, {}).setdefault(process.worker.index, address)
        metrics.append(f"http://{':'.join(address)}/metrics")
    for role, workers in leaders.items():
        env[f"SRT_{role.upper()}_IPS"] = ",".join(host for host, _ in workers.values())
        env[f"SRT_{role.upper()}_ENDPOINTS"] = ",".join(map(":".join, workers.values()))
    return env | {"AIPERF_SERVER_METRICS_URLS": ",".join(metrics)}


def client_steps(context: Context, target: Target) -> list[Step]:
    recipe = context.recipe
    steps: list[Step] = []
    kinds = [benchmark.type for benchmark in (recipe.benchmark, *recipe.evaluations)]
    for index, benchmark in enumerate((recipe.benchmark, *recipe.evaluations)):
        key = f"evaluations.{index - 1}" if index else "benchmark"
        if benchmark.type in kinds[:index] or (index and benchmark.holds):
            cause = f"{benchmark.type} cannot follow {' and '.join(kinds[:index])}"
            context.problems.append(Problem(f"{key}.type", cause, "use each type once, and manual only first"))
            continue
        image = getattr(benchmark, "container_image", None)
        own = replace(
            target,
            container=context.container(context.site.image(image) if image else context.image(), prepared=not image),
            env=target.env | context.env(recipe.environment | benchmark.env),
            ready=steps[-1].name if steps else READY,
            before=[] if index else target.before,
        )
        context.problems.extend(replace(p, key=p.key.replace("benchmark", key, 1)) for p in benchmark.problems(own))
        steps += benchmark.steps(own)
    return steps

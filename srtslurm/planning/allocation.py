"""What to ask Slurm for."""

from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.records import AllocationRequest
from srtslurm.site.cluster import Cluster

_CLIENT_CPUS = 16
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_FOR_WORKERS = ("gres", "gpus", "segment", "cpus-")


def allocate(context: Context, tasks_per_node: int) -> AllocationRequest:
    cluster = context.site.cluster
    given = context.directives
    defaults = {"account": cluster.default_account, "partition": cluster.default_partition}
    defaults["ntasks-per-node"] = str(tasks_per_node)
    if context.site.server:  # the job runs only the client
        nodes: tuple[int, ...] = (1,)
        defaults["cpus-per-task"] = str(_CLIENT_CPUS)
        given = {name: value for name, value in given.items() if not name.startswith(_FOR_WORKERS)}
    else:
        nodes = context.layout.components
        if cluster.use_gpus_per_node_directive and not given.keys() & {"gres", "gpus"}:
            defaults["gpus-per-node"] = str(context.roles.gpus_per_node)
        if _is_exclusive(cluster, given):
            defaults["exclusive"] = "true"
    named = {"account": context.recipe.slurm.account, "partition": context.recipe.slurm.partition}
    directives = slurm_options(_stated(defaults) | given | _stated(named))
    asks_memory = any(name in _MEMORY for name in given)
    if directives.get("exclusive") == "" and not asks_memory:
        directives["mem"] = "0"  # all of it: --exclusive gives a job every CPU, but only the default memory for each
    return AllocationRequest(
        nodes=nodes,
        time_limit_s=context.time_limit_s,
        directives=directives,
        segment=False if "segment" in given else cluster.use_segment_sbatch_directive,
    )


def _is_exclusive(cluster: Cluster, given: dict[str, str]) -> bool:
    if cluster.use_exclusive_sbatch_directive is not None:
        return cluster.use_exclusive_sbatch_directive
    # Left to its defaults, Slurm gives each task one core, and the engines would be measured starving.
    return not any(name.startswith(("cpus-per", "oversubscribe")) for name in given)


def _stated(options: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if value}

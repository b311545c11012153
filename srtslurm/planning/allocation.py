"""What to ask Slurm for."""

from srtslurm.planning.context import Context, slurm_options
from srtslurm.planning.records import AllocationRequest

_CLIENT_CPUS = 16


def allocate(context: Context, tasks_per_node: int) -> AllocationRequest:
    recipe, cluster = context.recipe, context.site.cluster
    given = context.directives
    # Left to its defaults, Slurm gives each task one core, and the engines would be measured starving.
    exclusive = cluster.use_exclusive_sbatch_directive
    if exclusive is None:
        exclusive = not any(name.startswith(("cpus-per", "oversubscribe")) for name in given)
    asks_gpus = cluster.use_gpus_per_node_directive and not given.keys() & {"gres", "gpus"}
    ours = {
        "account": cluster.default_account,
        "partition": cluster.default_partition,
        "ntasks-per-node": str(tasks_per_node),
        "gpus-per-node": str(context.roles.gpus_per_node) if asks_gpus else "",
        "exclusive": "true" if exclusive else "",
    }
    if context.site.server:
        ours |= {"gpus-per-node": "", "exclusive": "", "cpus-per-task": str(_CLIENT_CPUS)}
        given = {
            name: value for name, value in given.items() if not name.startswith(("gres", "gpus", "segment", "cpus-"))
        }
    named = {"account": recipe.slurm.account, "partition": recipe.slurm.partition}
    directives = {name: value for name, value in ours.items() if value} | given | {k: v for k, v in named.items() if v}
    return AllocationRequest(
        nodes=(1,) if context.site.server else context.layout.components,
        time_limit_s=context.time_limit_s,
        directives=slurm_options(directives),
        segment=False if "segment" in given else cluster.use_segment_sbatch_directive,
    )

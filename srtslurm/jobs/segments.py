"""sbatch's `--segment`, which has Slurm give a job its nodes in groups that each lie within one block."""

from collections.abc import Sequence

from srtslurm.jobs import limits
from srtslurm.planning.records import PlannedPoint
from srtslurm.runtime import blocks


def sizes(points: Sequence[PlannedPoint]) -> list[int | None]:
    """The segment to ask for in each component of the job that runs these points, if any."""
    allocation = points[0].allocation
    if allocation.segment is False:
        return [None for _ in allocation.nodes]
    block_size = block_size_for(points[0])
    if not block_size:
        return [count if allocation.segment else None for count in allocation.nodes]
    return [choose(count, groups, block_size) for count, groups in _components(points)]


def choose(nodes: int, groups: Sequence[frozenset[int]], block_size: int) -> int | None:
    """The largest segment with which every group of nodes is sure of one block. It has to divide the job evenly."""
    if nodes <= block_size:
        return nodes
    for size in range(block_size, 1, -1):
        if nodes % size == 0 and len(blocks.fit(groups, [size] * (nodes // size))) == len(groups):
            return size
    return None


def risk(points: Sequence[PlannedPoint]) -> str:
    """Why a worker of this job may have to span two blocks, and the remedy; or nothing."""
    allocation = points[0].allocation
    block_size = block_size_for(points[0])
    if not block_size or "segment" in allocation.directives:
        return ""
    for (count, groups), segment in zip(_components(points), sizes(points), strict=True):
        if segment or not groups or count <= block_size:
            continue
        widest = max(map(len, groups))
        if widest > block_size:
            return f"a worker of {widest} nodes will span blocks of {block_size}, so its GPUs will not all share NVLink"
        if allocation.segment is False:
            return f"a worker may span two blocks of {block_size} nodes; leave use_segment_sbatch_directive unset"
        return (
            f"no segment of {count} nodes keeps each worker within a block of {block_size}, so one may span two; "
            f"give the job a multiple of {widest} nodes"
        )
    return ""


def block_size_for(point: PlannedPoint) -> int:
    directives = point.allocation.directives
    return 0 if "clusters" in directives else limits.block_size(directives.get("partition", ""))


def _components(points: Sequence[PlannedPoint]) -> list[tuple[int, list[frozenset[int]]]]:
    """Each component's count of nodes, and the groups of them that workers tie together."""
    groups = blocks.node_groups(point.plan for point in points)
    components = []
    first = 0
    for count in points[0].allocation.nodes:
        components.append((count, [group for group in groups if first <= min(group) < first + count]))
        first += count
    return components

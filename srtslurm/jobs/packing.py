"""Which points share a job. Only points of one size do, so packing never leaves a node idle."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

from srtslurm.jobs import limits, segments
from srtslurm.planning.records import PlannedPoint
from srtslurm.runtime import blocks
from srtslurm.runtime.packing import handed_on

MARGIN = 2  # the estimates of loading and measuring are rough


def group(points: Sequence[PlannedPoint], pack: bool) -> list[list[PlannedPoint]]:
    """The points of each job, in the order in which they run."""
    if not pack:
        return [[point] for point in points]
    by_allocation: dict[str, dict[str, list[PlannedPoint]]] = {}
    for point in points:
        by_workers = by_allocation.setdefault(_allocation_key(point), {})
        by_workers.setdefault(_workers_key(point), []).append(point)
    return [job for by_workers in by_allocation.values() for job in _fill(list(by_workers.values()))]


def saved_gpu_hours(jobs: Sequence[Sequence[PlannedPoint]]) -> float:
    """The estimated cost of the model loads that packing avoids."""
    return sum(
        point.load_s * point.facts.nodes * point.facts.gpus_per_node / 3600
        for job in jobs
        for before, point in itertools.pairwise(job)
        if _stays_loaded(before, point)
    )


def time_limit_s(job: Sequence[PlannedPoint]) -> int:
    """A job's time limit: what its points would have had apart, as far as the partition and QOS allow."""
    total = sum(point.allocation.time_limit_s for point in job)
    if len(job) == 1:
        return total
    return int(min(total, _longest_s(job[0])))


def _allocation_key(point: PlannedPoint) -> str:
    """Points can share an allocation if this is equal. One that serves until it is cancelled shares with none."""
    allocation = point.allocation
    alone = point.facts.name if point.plan.hold else ""
    directives = sorted(allocation.directives.items())
    return repr((allocation.nodes, directives, allocation.segment, point.secrets, alone, _layout_key(point)))


def _layout_key(point: PlannedPoint) -> list[list[int]]:
    """In a job of several blocks, the nodes are arranged once, for one layout of the workers."""
    if not 0 < segments.block_size_for(point) < max(point.allocation.nodes):
        return []
    return sorted(sorted(group) for group in blocks.node_groups([point.plan]))


def _workers_key(point: PlannedPoint) -> str:
    return hashlib.sha256(repr(point.plan.workers).encode()).hexdigest()


def _stays_loaded(before: PlannedPoint, point: PlannedPoint) -> bool:
    """Whether a point saves its model load. Workers load side by side, so the supervisor has to keep all of them."""
    if before.plan.workers != point.plan.workers:
        return False
    kept = handed_on(before.plan, point.plan, {step.name for step in before.plan.steps})
    return all(step.name in kept for step in point.plan.steps if step.service and step.worker is not None)


def _longest_s(point: PlannedPoint) -> float:
    return limits.job_limits(point.allocation.directives).time_s.most


def _expected_s(point: PlannedPoint, loaded: bool) -> float:
    """The time to allow a point, if its model is already loaded or if not."""
    limit_s = point.allocation.time_limit_s
    if not point.measure_s:  # nothing says how long its benchmark takes
        return limit_s
    load_s = 0 if loaded else point.load_s
    return min(limit_s, MARGIN * (load_s + point.measure_s))


def _fill(deployments: list[list[PlannedPoint]]) -> Iterator[list[PlannedPoint]]:
    """Cut into jobs within the time limit: between deployments if possible, as a cut within one costs a load."""
    job: list[PlannedPoint] = []
    used_s = 0.0
    for points in deployments:
        costs_s = [_expected_s(points[0], loaded=False)]
        costs_s += [_expected_s(point, _stays_loaded(before, point)) for before, point in itertools.pairwise(points)]
        for point, cost_s in zip(points, costs_s, strict=True):
            needed_s = sum(costs_s) if point is points[0] else cost_s
            if job and used_s + needed_s > _longest_s(point):
                yield job
                job = []
            if job:
                used_s += cost_s
            else:
                used_s = _expected_s(point, loaded=False)
            job.append(point)
    yield job

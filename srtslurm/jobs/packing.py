"""Which points share a job. Only points of one size do, so packing never leaves a node idle."""

import itertools
from collections.abc import Iterator, Sequence

from srtslurm.jobs import slurm
from srtslurm.planning.records import PlannedPoint
from srtslurm.runtime.packing import handed_on

MARGIN = 2  # the estimates of loading and measuring are rough


def group(points: Sequence[PlannedPoint], pack: bool) -> list[list[PlannedPoint]]:
    """The points of each job, in the order in which they run."""
    if not pack:
        return [[point] for point in points]
    alike: dict[str, dict[str, list[PlannedPoint]]] = {}
    for point in points:
        alike.setdefault(_needs(point), {}).setdefault(_workers(point), []).append(point)
    return [job for deployments in alike.values() for job in _fill(list(deployments.values()))]


def saved_gpu_hours(jobs: Sequence[Sequence[PlannedPoint]]) -> float:
    """The estimated cost of the model loads that packing avoids."""
    return sum(
        point.load_s * point.facts.nodes * point.facts.gpus_per_node / 3600
        for job in jobs
        for before, point in itertools.pairwise(job)
        if _stays_loaded(before, point)
    )


def time_limit_s(job: Sequence[PlannedPoint]) -> int:
    """What its points would have had apart, as far as the partition allows."""
    total = sum(point.allocation.time_limit_s for point in job)
    return total if len(job) == 1 else int(min(total, _longest_s(job[0])))


def _needs(point: PlannedPoint) -> str:
    """Points can share an allocation if this is equal. One that serves until it is cancelled shares with none."""
    allocation = point.allocation
    alone = point.facts.name if point.plan.hold else ""
    return repr((allocation.nodes, sorted(allocation.directives.items()), allocation.segment, point.secrets, alone))


def _workers(point: PlannedPoint) -> str:
    return repr([step for step in point.plan.steps if step.worker is not None])


def _stays_loaded(before: PlannedPoint, point: PlannedPoint) -> bool:
    """Workers load side by side, so a load is saved only if the supervisor will keep all of them."""
    if _workers(before) != _workers(point):
        return False
    kept = handed_on(before.plan, point.plan, {step.name for step in before.plan.steps})
    return all(step.name in kept for step in point.plan.steps if step.service and step.worker is not None)


def _longest_s(point: PlannedPoint) -> float:
    return slurm.time_limit_s(point.allocation.directives.get("partition", ""))


def _expected_s(point: PlannedPoint, loaded: bool) -> float:
    limit_s = point.allocation.time_limit_s
    return min(limit_s, MARGIN * (point.measure_s + (0 if loaded else point.load_s))) if point.measure_s else limit_s


def _fill(deployments: list[list[PlannedPoint]]) -> Iterator[list[PlannedPoint]]:
    """Cut into jobs that fit the partition: between deployments if possible, as a cut within one costs a load."""
    job: list[PlannedPoint] = []
    used_s = 0.0
    for points in deployments:
        costs_s = [_expected_s(points[0], loaded=False)]
        costs_s += [_expected_s(point, _stays_loaded(before, point)) for before, point in itertools.pairwise(points)]
        for index, point in enumerate(points):
            if job and used_s + (costs_s[index] if index else sum(costs_s)) > _longest_s(point):
                yield job
                job, used_s = [], 0
            used_s += costs_s[index] if job else _expected_s(point, loaded=False)
            job.append(point)
    yield job

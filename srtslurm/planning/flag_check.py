"""`doctor --check-flags`: one-node points that only pass the engine's flags through the image's own parser."""

from collections.abc import Iterable
from dataclasses import replace

from srtslurm.engines.dynamo import without_dynamo_flags
from srtslurm.engines.flags import flags
from srtslurm.planning.context import Context
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.steps import Plan, Step


def flag_checks(points: Iterable[tuple[Context, PlannedPoint]]) -> list[PlannedPoint]:
    """Gives a point for each distinct command line. Packed, they are one short job."""
    distinct = {}
    for context, point in points:
        if steps := parser_steps(context):
            distinct[repr(steps)] = (point, steps)
    return [_checking(point, steps, len(distinct)) for point, steps in distinct.values()]


def parser_steps(context: Context) -> tuple[Step, ...]:
    steps = []
    for role in context.roles:
        if not role.engine.parser_check:
            continue
        words = flags(without_dynamo_flags(role.args))
        argv = ("python3", "-c", role.engine.parser_check, *words)
        container = context.container(context.image(role))
        steps.append(Step(f"flags-{role.name}", "check", argv, (0,), service=False, container=container, timeout_s=600))
    return tuple(steps)


def _checking(point: PlannedPoint, steps: tuple[Step, ...], checks: int) -> PlannedPoint:
    allocation = replace(
        point.allocation,
        nodes=(1,),
        time_limit_s=min(point.allocation.time_limit_s, max(120, 1800 // checks)),
        directives={name: value for name, value in point.allocation.directives.items() if name != "segment"},
    )
    return replace(
        point,
        plan=Plan(point.facts.name, steps, ""),
        facts=replace(point.facts, nodes=1, loads=()),
        allocation=allocation,
        load_s=0,
        measure_s=60,
    )

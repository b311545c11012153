"""`doctor --check-flags`: one-node points that only pass the engine's flags through the image's own parser."""

from collections.abc import Iterable
from dataclasses import replace

from srtslurm.engines.base import flags
from srtslurm.planning.context import Context
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.steps import Plan, Step

_DYNAMO_FLAGS = ("dyn-", "connector")  # the engine's parser does not know these


def flag_checks(points: Iterable[tuple[Context, PlannedPoint]]) -> list[PlannedPoint]:
    """One for each distinct command line. Packed, they are one short job."""
    distinct = {repr(steps): (point, steps) for context, point in points if (steps := parser_steps(context))}
    return [
        replace(
            point,
            plan=Plan(point.facts.name, steps, ""),
            facts=replace(point.facts, nodes=1, loads=()),
            allocation=replace(
                point.allocation,
                nodes=(1,),
                time_limit_s=min(point.allocation.time_limit_s, max(120, 1800 // len(distinct))),
                directives={name: value for name, value in point.allocation.directives.items() if name != "segment"},
            ),
            load_s=0,
            measure_s=60,
        )
        for point, steps in distinct.values()
    ]


def parser_steps(context: Context) -> tuple[Step, ...]:
    steps = []
    for role in (role for role in context.roles if role.engine.parser_check):
        words = flags(role.args, [name for name in role.args if name.startswith(_DYNAMO_FLAGS)])
        argv, container = ("python3", "-c", role.engine.parser_check, *words), context.container(context.image(role))
        steps.append(Step(f"flags-{role.name}", "check", argv, (0,), service=False, container=container, timeout_s=600))
    return tuple(steps)

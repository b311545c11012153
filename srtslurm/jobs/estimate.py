"""What a sweep is likely to cost, from earlier runs of the same model and image."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.fields import clock
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.layout import PointDir, RunDir
from srtslurm.rundir.points import read_facts, read_state
from srtslurm.rundir.state import Phase, State
from srtslurm.rundir.status import Status
from srtslurm.text import counted

MARGIN = 1.5  # of a time limit over the estimate with the slowest start seen
_LIMIT_STEP_S = 300
_NEWEST_RUNS = 20
_POINTS_OF_A_RUN = 25


@dataclass(frozen=True)
class Precedent:
    """An earlier point that ran from its start to its end."""

    facts: Facts
    overhead_s: float  # all but warm-up and measuring
    load_s: float  # those two
    by_concurrency_s: dict[int, float]


def describe(points: Sequence[PlannedPoint], outputs: Path) -> str | None:
    """A sentence on the GPU-hours and a fitting time limit, or None if no point has a precedent in that folder."""
    kinds = {_kind(point.facts) for point in points if not point.plan.hold and not point.facts.server}
    precedents: dict[object, list[Precedent]] = {}
    for precedent in _precedents(outputs, kinds):
        precedents.setdefault(_kind(precedent.facts), []).append(precedent)
    known = [point for point in points if _kind(point.facts) in precedents]
    if not known:
        return None
    gpu_hours = 0.0
    longest_s = 0.0
    for point in known:
        earlier = precedents[_kind(point.facts)]
        overheads_s = [each.overhead_s for each in earlier]
        load_s = _load_s(point, earlier)
        gpu_hours += (statistics.median(overheads_s) + load_s) * point.facts.nodes * point.facts.gpus_per_node / 3600
        longest_s = max(longest_s, max(overheads_s) + load_s)
    limit_s = math.ceil(longest_s * MARGIN / _LIMIT_STEP_S) * _LIMIT_STEP_S
    which = "" if len(known) == len(points) else f" for {len(known)} of the {len(points)} points"
    simulated = " (simulated)" if known[0].facts.simulated else ""
    return (
        f"Estimate{simulated}{which}: {gpu_hours:,.1f} GPU-hours, and a time limit of {clock(limit_s)} would fit "
        f"(it is {clock(min(point.allocation.time_limit_s for point in known))}), from "
        f"{counted(sum(map(len, precedents.values())), 'earlier point')} of the same model and image in {outputs}"
    )


def _kind(facts: Facts) -> tuple[object, ...]:
    return facts.model, facts.image, facts.gpu_type, facts.simulated


def _load_s(point: PlannedPoint, earlier: Sequence[Precedent]) -> float:
    """The time of the same loads at the nearest concurrencies, on the same deployment if any. Else a rough guess."""
    loads = [load.id for load in point.facts.loads]
    same = [each for each in earlier if [load.id for load in each.facts.loads] == loads]
    same = [each for each in same if each.facts.deployment_id == point.facts.deployment_id] or same
    if not same:
        return point.measure_s
    wanted = {concurrency for load in point.facts.loads for concurrency in load.concurrencies}
    seen = [pair for each in same for pair in each.by_concurrency_s.items()]
    if not (wanted and seen):
        return statistics.median(each.load_s for each in same)
    total_s = statistics.median(each.load_s - sum(each.by_concurrency_s.values()) for each in same)
    for concurrency in wanted:
        distances = [abs(math.log(other / concurrency)) for other, _ in seen]
        total_s += seen[distances.index(min(distances))][1]
    return total_s


def _precedents(outputs: Path, kinds: set[tuple[object, ...]]) -> Iterator[Precedent]:
    for run in _newest_runs(outputs) if kinds else ():
        names = sorted(path.name for path in run.points.glob("*"))
        for name in names[:: math.ceil(len(names) / _POINTS_OF_A_RUN) or 1]:
            with contextlib.suppress(OSError, UserError):  # an estimate does without what it cannot read
                if precedent := _precedent(run.point(name), kinds):
                    yield precedent


def _newest_runs(outputs: Path) -> list[RunDir]:
    submitted = {}
    for manifest in outputs.glob("*/run.json"):
        with contextlib.suppress(OSError):
            submitted[RunDir(manifest.parent)] = manifest.stat().st_mtime
    return sorted(submitted, key=submitted.__getitem__, reverse=True)[:_NEWEST_RUNS]


def _precedent(point: PointDir, kinds: set[tuple[object, ...]]) -> Precedent | None:
    facts = read_facts(point)
    state = read_state(point) if _kind(facts) in kinds and not facts.server else None
    if not state or not state.ended or not _is_whole(state):
        return None
    load_s = 0.0
    by_concurrency_s: dict[int, float] = {}
    ends = [*(mark.start for mark in state.timeline[1:]), state.ended]
    for mark, end in zip(state.timeline, ends, strict=False):
        if mark.phase in (Phase.WARMUP, Phase.MEASURE):
            load_s += end - mark.start
            if mark.concurrency:
                by_concurrency_s[mark.concurrency] = by_concurrency_s.get(mark.concurrency, 0) + end - mark.start
    return Precedent(facts, state.ended - state.started - load_s, load_s, by_concurrency_s)


def _is_whole(state: State) -> bool:
    """Whether the attempt loaded its own servers, and ended well."""
    return state.status is Status.OK and not any(step.kept for step in state.steps.values())

"""Gives each load of a point its identity and its names, and puts the loads' steps in order."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from srtslurm.benchmarks.base import READY, Benchmark, Target
from srtslurm.rundir.facts import LoadFacts, content_id
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Step


def load_facts(benchmarks: Sequence[Benchmark]) -> tuple[LoadFacts, ...]:
    """The loads of a recipe's benchmark and the evaluations after it, in the order in which they are sent."""
    return _described(_Sections(benchmarks, repr([vars(benchmark) for benchmark in benchmarks])))


@dataclass(frozen=True)
class _Sections:
    """Benchmarks, known by their text. As values, settings of 1, 1.0 and true would be equal."""

    benchmarks: Sequence[Benchmark] = field(compare=False)
    text: str


@functools.lru_cache(maxsize=256)  # a large sweep has few different loads
def _described(sections: _Sections) -> tuple[LoadFacts, ...]:
    loads = []
    seen: Counter[str] = Counter()
    for index, benchmark in enumerate(sections.benchmarks):
        for variant in benchmark.variants():
            load = revised(variant.describe(), evaluation=index > 0)
            seen[load.id] += 1
            if seen[load.id] > 1:
                load = revised(load, id=content_id(load.id, seen[load.id]))
            loads.append(load)
    return tuple(loads)


def load_steps(
    benchmarks: Sequence[Benchmark], loads: Sequence[LoadFacts], target_of: Callable[[Benchmark, LoadFacts], Target]
) -> list[Step]:
    """The steps of all those loads. No two loads share a step's name, a generated file or a result folder."""
    sections = [variant for benchmark in benchmarks for variant in benchmark.variants()]
    steps: list[Step] = []
    folders: set[str] = set()
    for section, load in zip(sections, loads, strict=True):
        name = _unused(section.step_name, {step.name for step in steps})
        folder = _unused(section.folder, folders)
        folders.add(folder)
        target = revised(target_of(section, load), load=load.id, name=name, folder=folder)
        steps = _joined(steps, section.steps(target))
    return _in_turn(steps)


def _unused(name: str, taken: Collection[str]) -> str:
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate


def _joined(earlier: list[Step], added: list[Step]) -> list[Step]:
    """Add a load's steps under unused names. A step that an earlier load already has runs once, for both."""
    steps = list(earlier)
    names: dict[str, str] = {}
    for given in added:
        step = revised(given, after=tuple(names.get(name, name) for name in given.after))
        twins = [other for other in earlier if not step.load and other == revised(step, name=other.name)]
        if twins:
            names[step.name] = twins[0].name
        else:
            names[step.name] = _unused(step.name, {other.name for other in steps})
            steps.append(revised(step, name=names[step.name]))
    return steps


def _in_turn(steps: list[Step]) -> list[Step]:
    """Make each client wait for the deployment, for every install, and for the clients before it.

    No install then disturbs a measurement. All earlier clients are named, since a resumed point leaves some out.
    """
    awaited = [READY, *(step.name for step in steps if step.role == "setup")]
    ordered = []
    for step in steps:
        if step.role != "benchmark":
            ordered.append(step)
            continue
        others = tuple(name for name in awaited if name not in step.after + step.go_after)
        if step.go_after:
            ordered.append(revised(step, go_after=step.go_after + others))
        else:
            ordered.append(revised(step, after=step.after + others))
        awaited.append(step.name)
    return ordered

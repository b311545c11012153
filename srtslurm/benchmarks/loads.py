"""Gives each load of a point its identity."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from srtslurm.benchmarks.base import Benchmark
from srtslurm.rundir.facts import LoadFacts, content_id


def load_facts(benchmarks: Sequence[Benchmark]) -> tuple[LoadFacts, ...]:
    """The loads of a recipe's benchmark and the evaluations after it, in the order in which they are sent."""
    loads = []
    seen: Counter[str] = Counter()
    for index, benchmark in enumerate(benchmarks):
        for variant in benchmark.variants():
            load = replace(variant.describe(), evaluation=index > 0)
            seen[load.id] += 1
            if seen[load.id] > 1:
                load = replace(load, id=content_id(load.id, seen[load.id]))
            loads.append(load)
    return tuple(loads)

"""The metrics that were scraped from a point's steps."""

import os
from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec

from srtslurm.results.files import BAD_FILE, Problems, Row, read_bytes
from srtslurm.rundir.layout import PointDir

EDGE_S = 2  # a step is also sampled as a measurement begins and just after it ends

Values = TypeVar("Values")


class Sample(msgspec.Struct, Generic[Values], gc=False):
    time: float
    step: str
    role: str
    values: Values
    concurrency: int | None = None


EVERY_METRIC = msgspec.json.Decoder(Sample[dict[str, float | None]])
_TIME = attrgetter("time")


class PointSamples:
    """A point's samples by step, over all its attempts: a resumed point keeps its earlier measurements."""

    def __init__(self, point: PointDir, problems: Problems, decoder: msgspec.json.Decoder[Any] = EVERY_METRIC) -> None:
        found: defaultdict[str, dict[float, Sample[Any]]] = defaultdict(dict)  # by time, as attempts hand samples on
        for attempt in every_attempt(point):
            path = str(attempt.metrics)
            try:
                data = read_bytes(path)
                whole_lines = memoryview(data)[: data.rfind(b"\n") + 1]  # the last may be half written
                for sample in decoder.decode_lines(whole_lines):
                    found[sample.step][sample.time] = sample
            except FileNotFoundError:
                continue
            except BAD_FILE as error:
                problems.add(path, error)
        self.steps = [sorted(step.values(), key=_TIME) for step in found.values()]

    def during(self, row: Row) -> list[list[Sample[Any]]]:
        """Each step's samples of a measurement. Without its times, they cannot be told from the client's start-up."""
        start = row.get("start_time")
        end = row.get("end_time")
        if not (isinstance(start, int | float) and isinstance(end, int | float)):
            return []

        def belongs(sample: Sample[Any]) -> bool:
            if start <= sample.time <= end:
                return True
            return start - EDGE_S <= sample.time <= end + EDGE_S and sample.concurrency in (row["concurrency"], None)

        steps = []
        for step in self.steps:
            span = step[_nearest(step, start) : _nearest(step, end) + 1]
            if span and not belongs(span[0]):
                del span[0]
            if span and not belongs(span[-1]):
                del span[-1]
            if span:
                steps.append(span)
        return steps


def every_attempt(point: PointDir) -> list[PointDir]:
    """A point's earlier attempts in order, then its own folder, which holds the newest."""
    if not os.access(point.attempts, os.F_OK):
        return [point]
    return [*point.earlier_attempts(), point]


def _nearest(step: list[Sample[Any]], time: float) -> int:
    after = bisect_left(step, time, 0, len(step) - 1, key=_TIME)
    if after and time - step[after - 1].time < step[after].time - time:
        return after - 1
    return after

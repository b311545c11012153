"""The metrics that were scraped from a point's steps."""

import os
from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from srtslurm.results.files import BAD_FILE, WITHIN_POINT, Problems, Row
from srtslurm.rundir.files import read_file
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
_METRICS = str(WITHIN_POINT.metrics)
_ATTEMPTS = str(WITHIN_POINT.attempts)
_TIME = attrgetter("time")


class PointSamples:
    """A point's samples by step, over all its attempts: a resumed point keeps its earlier measurements."""

    def __init__(self, point: PointDir, problems: Problems, decoder: msgspec.json.Decoder[Any] = EVERY_METRIC) -> None:
        found: defaultdict[str, dict[float, Sample[Any]]] = defaultdict(dict)  # by time, as attempts hand samples on
        for attempt in attempt_folders(str(point.path)):
            path = f"{attempt}/{_METRICS}"
            try:
                data = read_file(path)
                whole_lines = memoryview(data)[: data.rfind(b"\n") + 1]  # the last may be half written
                for sample in decoder.decode_lines(whole_lines):
                    found[sample.step][sample.time] = sample
            except FileNotFoundError:
                continue
            except BAD_FILE as error:
                problems.add(path, error)
        self.steps = [sorted(step.values(), key=_TIME) for step in found.values()]
        self._times = [sorted(step) for step in found.values()]

    def during(self, row: Row) -> list[list[Sample[Any]]]:
        """Each step's samples of a measurement. Without its times, they cannot be told from the client's start-up."""
        start = row.get("start_time")
        end = row.get("end_time")
        if not (isinstance(start, int | float) and isinstance(end, int | float)):
            return []
        own = (row["concurrency"], None)
        steps = []
        for step, times in zip(self.steps, self._times, strict=True):
            first = _nearest(times, start)
            last = _nearest(times, end)
            if times[first] < start and (times[first] < start - EDGE_S or step[first].concurrency not in own):
                first += 1
            if times[last] > end and (times[last] > end + EDGE_S or step[last].concurrency not in own):
                last -= 1
            if first <= last:
                steps.append(step[first : last + 1])
        return steps


def attempt_folders(point: str) -> list[str]:
    """A point's earlier attempts in order, then its own folder, which holds the newest."""
    if not os.access(f"{point}/{_ATTEMPTS}", os.F_OK):
        return [point]
    return [*(str(attempt.path) for attempt in PointDir(Path(point)).earlier_attempts()), point]


def _nearest(times: list[float], time: float) -> int:
    after = bisect_left(times, time, 0, len(times) - 1)
    if after and time - times[after - 1] < times[after] - time:
        return after - 1
    return after

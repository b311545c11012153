"""The metrics that were scraped from a point's steps, and the columns that they give each measurement."""

from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from operator import attrgetter
from statistics import fmean

import msgspec

from srtslurm.results.files import ROLES, Problems, Row
from srtslurm.rundir.layout import PointDir

EDGE_S = 2  # a step is also sampled as a measurement begins and just after it ends
COVERAGE = 0.8  # a step with a smaller share of the samples fell silent part of the way


class Sample(msgspec.Struct, gc=False):
    time: float
    step: str
    role: str
    values: dict[str, float | None]
    concurrency: int | None = None


StepSamples = list[Sample]  # one step's, in the order of time

_DECODER = msgspec.json.Decoder(Sample)
_TIME = attrgetter("time")


class PointSamples:
    """A point's samples by step, over all its attempts: a resumed point keeps its earlier measurements."""

    def __init__(self, point: PointDir, problems: Problems) -> None:
        found: defaultdict[str, dict[float, Sample]] = defaultdict(dict)  # by time, as attempts hand samples on
        for attempt in (*point.earlier_attempts(), point):
            with problems.reading(attempt.metrics), suppress(FileNotFoundError):
                data = attempt.metrics.read_bytes()
                whole_lines = data[: data.rfind(b"\n") + 1]  # the last may be half written
                for sample in _DECODER.decode_lines(whole_lines):
                    found[sample.step][sample.time] = sample
        self.steps = [sorted(step.values(), key=_TIME) for step in found.values()]

    def during(self, row: Row) -> list[StepSamples]:
        """Each step's samples of a measurement. Without its times, they cannot be told from the client's start-up."""
        start = row.get("start_time")
        end = row.get("end_time")
        if not (isinstance(start, int | float) and isinstance(end, int | float)):
            return []
        own = (row["concurrency"], None)
        steps = []
        for step in self.steps:
            span = step[_nearest(step, start) : _nearest(step, end) + 1]
            kept = [one for one in span if start - EDGE_S <= one.time <= end + EDGE_S and one.concurrency in own]
            if kept:
                steps.append(kept)
        return steps


def _nearest(step: StepSamples, time: float) -> int:
    after = bisect_left(step, time, hi=len(step) - 1, key=_TIME)
    if after and time - step[after - 1].time < step[after].time - time:
        return after - 1
    return after


def summarize(steps: list[StepSamples], labels: Row, meters: set[str]) -> Row:
    """The columns that one measurement's samples give. A total that lacks a part is left out, as it would flatter.

    `meters` are the steps that were to report power.
    """
    most = max(map(len, steps), default=0)
    steps = [step for step in steps if len(step) + 1 >= COVERAGE * most]
    by_role = {role: [step for step in steps if step[0].role == role] for role in ROLES}
    columns: Row = {}
    for role, workers in by_role.items():
        if workers:
            columns |= _role_columns(role, workers, labels[f"{role}_workers"])
    columns["prefix_hit_rate"] = _prefix_hit_rate(by_role["prefill"] + by_role["agg"])
    columns["accept_length"] = _accept_length(by_role["decode"] + by_role["agg"])
    watts = _means(_inner([step for step in steps if step[0].step in meters]), "power_w")
    if meters and len(watts) == len(meters) and len(watts) * labels["gpus_per_node"] >= labels["total_gpus"]:
        columns["power_w"] = sum(watts)
    return {name: value for name, value in columns.items() if value is not None}


def _role_columns(role: str, steps: list[StepSamples], workers: int) -> Row:
    columns: Row = {}
    inner = _inner(steps)
    for name in ("running_requests", "queued_requests"):
        means = _means(inner, name)
        if means and len(means) >= workers:
            columns[f"{role}_{name}"] = sum(means)
    if usage := _means(inner, "kv_usage"):
        columns[f"{role}_kv_usage"] = fmean(usage)
    busy = _rates(steps, "busy_seconds_total")
    if not busy and role == "prefill":
        busy = _shares_at_work(inner)
    if busy:
        columns[f"{role}_busy"] = min(1.0, fmean(busy))
    return columns


def _prefix_hit_rate(steps: list[StepSamples]) -> float | None:
    if queries := sum(_rates(steps, "prefix_queries_total")):
        return sum(_rates(steps, "prefix_hits_total")) / queries
    gauges = _means(steps, "prefix_hit_rate")
    return fmean(gauges) if gauges else None


def _accept_length(steps: list[StepSamples]) -> float | None:
    if drafts := sum(_rates(steps, "spec_drafts_total")):
        return 1 + sum(_rates(steps, "spec_accepted_total")) / drafts
    # The gauge reads 0 until a draft has been checked.
    lengths = [length for step in steps for length in _values(step, "accept_length") if length]
    return fmean(lengths) if lengths else None


def _inner(steps: list[StepSamples]) -> list[StepSamples]:
    """The samples less each step's first and last: at the edges of a measurement, a worker is always empty."""
    return [step[1:-1] for step in steps if len(step) > 2]


def _values(step: StepSamples, name: str) -> list[float]:
    if name not in step[0].values and name not in step[-1].values:
        return []
    return [value for sample in step if (value := sample.values.get(name)) is not None]


def _means(steps: list[StepSamples], name: str) -> list[float]:
    """A gauge's mean on each step that has it."""
    return [sum(values) / len(values) for step in steps if (values := _values(step, name))]


def _rates(steps: list[StepSamples], name: str) -> list[float]:
    """How fast a counter rose on each step. One that fell belongs to a restarted worker, and says nothing."""
    rates = []
    for step in steps:
        first = step[0].values.get(name)
        last = step[-1].values.get(name)
        seconds = step[-1].time - step[0].time
        if first is not None and last is not None and seconds > 0 and last >= first:
            rates.append((last - first) / seconds)
    return rates


def _shares_at_work(steps: list[StepSamples]) -> list[float]:
    """Without a busy counter, the share of samples that found a prefill worker holding a request."""
    shares = []
    for step in steps:
        if "running_requests" in step[0].values or "queued_requests" in step[0].values:
            at_work = [one for one in step if one.values.get("running_requests") or one.values.get("queued_requests")]
            shares.append(len(at_work) / len(step))
    return shares

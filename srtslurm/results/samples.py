"""What the engines saw: their scraped metrics over a measurement, and the facts in their start-up logs."""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import msgspec

from srtslurm.errors import UserError
from srtslurm.results.files import ROLES, Problems, Row
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.state import StepState

LOG_FACTS = ("kv_cache_tokens", "max_concurrency")
EDGE_S = 2  # a step is also sampled as a measurement begins and just after it ends
COVERAGE = 0.8  # a step with a smaller share of the samples fell silent part of the way


class Sample(msgspec.Struct, gc=False):
    time: float
    step: str
    role: str
    values: dict[str, float | None]
    concurrency: int | None = None


_DECODER = msgspec.json.Decoder(Sample)


class PointSamples:
    """A point's samples by step, over all its attempts: a resumed point keeps its earlier measurements."""

    def __init__(self, point: PointDir, problems: Problems) -> None:
        found: defaultdict[str, dict[float, Sample]] = defaultdict(dict)  # by time, as attempts hand samples on
        for attempt in (*point.earlier_attempts(), point):
            with problems.reading(attempt.metrics), suppress(FileNotFoundError):
                data = attempt.metrics.read_bytes()
                for one in _DECODER.decode_lines(data[: data.rfind(b"\n") + 1]):  # the last line may be half written
                    found[one.step][one.time] = one
        self.steps = [sorted(step.values(), key=_time) for step in found.values()]

    def during(self, row: Row) -> list[list[Sample]]:
        """Each step's samples of a measurement. Without its times, they cannot be told from the client's start-up."""
        start, end = row.get("start_time"), row.get("end_time")
        if not (isinstance(start, int | float) and isinstance(end, int | float)):
            return []
        early, late, own = start - EDGE_S, end + EDGE_S, (row["concurrency"], None)
        spans = (step[_nearest(step, start) : _nearest(step, end) + 1] for step in self.steps)
        kept = ([one for one in span if early <= one.time <= late and one.concurrency in own] for span in spans)
        return list(filter(None, kept))


def Series(point: str, problems: Problems) -> PointSamples:  # noqa: N802
    return PointSamples(PointDir(Path(point)), problems)


def _nearest(step: list[Sample], time: float) -> int:
    after = bisect_left(step, time, hi=len(step) - 1, key=_time)
    return after - 1 if after and time - step[after - 1].time < step[after].time - time else after


def _time(sample: Sample) -> float:
    return sample.time


def summarize(steps: list[list[Sample]], labels: Row, meters: set[str]) -> Row:
    """The columns that one measurement's samples give. A total that lacks a part is left out, as it would flatter.

    `meters` are the steps that were to report power.
    """
    columns: Row = {}
    most = max(map(len, steps), default=0)
    steps = [step for step in steps if len(step) + 1 >= COVERAGE * most]
    by_role = {role: [step for step in steps if step[0].role == role] for role in ROLES}
    for role, workers in by_role.items():
        inner = _inner(workers)
        for name, combine in (("running_requests", sum), ("queued_requests", sum), ("kv_usage", fmean)):
            if (means := _means(inner, name)) and (combine is fmean or len(means) >= labels[f"{role}_workers"]):
                columns[f"{role}_{name}"] = combine(means)
        if busy := _rates(workers, "busy_seconds_total") or (role == "prefill" and _shares_at_work(inner)):
            columns[f"{role}_busy"] = min(1.0, fmean(busy))
    prefills, decodes = by_role["prefill"] + by_role["agg"], by_role["decode"] + by_role["agg"]
    if queries := sum(_rates(prefills, "prefix_queries_total")):
        columns["prefix_hit_rate"] = sum(_rates(prefills, "prefix_hits_total")) / queries
    elif rates := _means(prefills, "prefix_hit_rate"):
        columns["prefix_hit_rate"] = fmean(rates)
    if drafts := sum(_rates(decodes, "spec_drafts_total")):
        columns["accept_length"] = 1 + sum(_rates(decodes, "spec_accepted_total")) / drafts
    elif lengths := [length for step in decodes for length in _values(step, "accept_length") if length]:
        columns["accept_length"] = fmean(lengths)  # the gauge reads 0 until a draft has been checked
    watts = _means(_inner([step for step in steps if step[0].step in meters]), "power_w")
    if meters and len(watts) == len(meters) and len(watts) * labels["gpus_per_node"] >= labels["total_gpus"]:
        columns["power_w"] = sum(watts)
    return columns


def _inner(steps: list[list[Sample]]) -> list[list[Sample]]:
    """At the edges of a measurement, a worker is always empty."""
    return [step[1:-1] for step in steps if len(step) > 2]


def _values(step: list[Sample], name: str) -> list[float]:
    return [value for sample in step if (value := sample.values.get(name)) is not None]


def _means(steps: list[list[Sample]], name: str) -> list[float]:
    series = (_values(step, name) for step in steps if name in step[0].values or name in step[-1].values)
    return [sum(values) / len(values) for values in series if values]


def _rates(steps: list[list[Sample]], name: str) -> list[float]:
    """How fast a counter rose on each step. One that fell belongs to a restarted worker, and says nothing."""
    rates = []
    for step in steps:
        first, last, seconds = step[0].values.get(name), step[-1].values.get(name), step[-1].time - step[0].time
        if first is not None and last is not None and seconds > 0 and last >= first:
            rates.append((last - first) / seconds)
    return rates


def _shares_at_work(steps: list[list[Sample]]) -> list[float]:
    """Without a busy counter, the share of samples that found a prefill worker holding a request."""
    return [
        fmean(bool(one.values.get("running_requests") or one.values.get("queued_requests")) for one in step)
        for step in steps
        if "running_requests" in step[0].values or "queued_requests" in step[0].values
    ]


def step_labels(steps: Iterable[StepState]) -> Row:
    """The slowest worker's load time, and of each role's log facts the smallest, which is the one that binds."""
    labels: Row = {}
    for step in steps:
        if step.role not in ROLES:
            continue
        if step.ready and step.started:
            labels["load_s"] = max(labels.get("load_s", 0), step.ready - step.started)
        for fact in LOG_FACTS:
            if (value := step.log_facts.get(fact)) is not None:
                column = f"{step.role}_{fact}"
                labels[column] = min(labels.get(column, value), value)
    return labels


def _number(text: str) -> float:
    digits = text.replace(",", "")
    return int(digits) if digits.isdigit() else float(digits)


def read_engine_log(path: str | os.PathLike[str]) -> dict[str, float]:
    """The facts in any engine's start-up log, such as {"kv_cache_tokens": 1854204, "max_concurrency": 7.07}."""
    from srtslurm.engines import ENGINES  # brings in pydantic, which loading results does not need

    patterns = [
        (name, re.compile(text, re.M)) for engine in ENGINES.values() for name, text in engine.log_facts.items()
    ]
    facts: dict[str, float] = {}
    try:
        with Path(path).open(encoding="utf-8", errors="replace") as log:
            while text := log.read(1 << 20) + log.readline():
                for name, pattern in patterns:
                    for found in pattern.finditer(text):
                        facts[name] = max(_number(found[1]), facts.get(name, 0))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    return facts

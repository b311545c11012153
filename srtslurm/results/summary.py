"""The columns that a measurement gets from the engines' and power meters' samples."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import msgspec

from srtslurm.results.files import ROLES, Row
from srtslurm.results.samples import Sample

COVERAGE = 0.8  # a step with a smaller share of its role's samples fell silent part of the way


class Readings(msgspec.Struct, gc=False):
    """The metrics that columns are made of. Leaving the others undecoded halves the time."""

    running_requests: float | None = None
    queued_requests: float | None = None
    kv_usage: float | None = None
    prefix_hit_rate: float | None = None
    accept_length: float | None = None
    power_w: float | None = None
    busy_seconds_total: float | None = None
    prefix_queries_total: float | None = None
    prefix_hits_total: float | None = None
    spec_drafts_total: float | None = None
    spec_accepted_total: float | None = None


READINGS = msgspec.json.Decoder(Sample[Readings])
StepSamples = list[Sample[Readings]]  # one step's, in the order of time
_READ: dict[str, Callable[[Sample[Readings]], float | None]] = {
    name: attrgetter(f"values.{name}") for name in Readings.__struct_fields__
}


def summarize(steps: list[StepSamples], labels: Row, meters: set[str]) -> Row:
    """The columns that one measurement's samples give. A total that lacks a part is left out, as it would flatter.

    `meters` are the steps that were to report power.
    """
    by_role: defaultdict[str, list[StepSamples]] = defaultdict(list)
    for step in steps:
        by_role["power" if step[0].step in meters else step[0].role].append(step)
    columns: Row = {}
    for role in ROLES:
        if role in by_role:
            _add_role(columns, role, _throughout(by_role[role]), labels[f"{role}_workers"])
    if meters:
        watts = _means(_inner(_throughout(by_role["power"])), "power_w")
        if len(watts) == len(meters) and len(watts) * labels["gpus_per_node"] >= labels["total_gpus"]:
            columns["power_w"] = sum(watts)
    return columns


def _throughout(steps: list[StepSamples]) -> list[StepSamples]:
    """The steps of a role that reported all the way. Each role is scraped at its own interval."""
    if len(steps) < 2:
        return steps
    least = COVERAGE * max(map(len, steps)) - 1
    return [step for step in steps if len(step) >= least]


def _add_role(columns: Row, role: str, steps: list[StepSamples], workers: int) -> None:
    inner = _inner(steps)
    for name in ("running_requests", "queued_requests"):
        means = _means(inner, name)
        if means and len(means) >= workers:
            columns[f"{role}_{name}"] = sum(means)
    if usage := _means(inner, "kv_usage"):
        columns[f"{role}_kv_usage"] = _mean(usage)
    busy = _rates(steps, "busy_seconds_total")
    if not busy and role == "prefill":
        busy = _shares_at_work(inner)
    if busy:
        columns[f"{role}_busy"] = min(1.0, _mean(busy))
    if role != "decode":
        _add_prefix_hit_rate(columns, steps)
    if role != "prefill":
        _add_accept_length(columns, steps)


def _add_prefix_hit_rate(columns: Row, steps: list[StepSamples]) -> None:
    if queries := sum(_rates(steps, "prefix_queries_total")):
        columns["prefix_hit_rate"] = sum(_rates(steps, "prefix_hits_total")) / queries
    elif gauges := _means(steps, "prefix_hit_rate"):
        columns["prefix_hit_rate"] = _mean(gauges)


def _add_accept_length(columns: Row, steps: list[StepSamples]) -> None:
    if drafts := sum(_rates(steps, "spec_drafts_total")):
        columns["accept_length"] = 1 + sum(_rates(steps, "spec_accepted_total")) / drafts
    # The gauge reads 0 until a draft has been checked.
    elif lengths := [length for step in steps for length in map(_READ["accept_length"], step) if length]:
        columns["accept_length"] = _mean(lengths)


def _inner(steps: list[StepSamples]) -> list[StepSamples]:
    """The samples less each step's first and last: at the edges of a measurement, a worker is always empty."""
    return [step[1:-1] for step in steps if len(step) > 2]


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _means(steps: list[StepSamples], name: str) -> list[float]:
    """A gauge's mean on each step that has it."""
    read = _READ[name]
    means = []
    for step in steps:
        if read(step[0]) is not None or read(step[-1]) is not None:
            values = [value for value in map(read, step) if value is not None]
            means.append(sum(values) / len(values))
    return means


def _rates(steps: list[StepSamples], name: str) -> list[float]:
    """How fast a counter rose on each step. One that fell belongs to a restarted worker, and says nothing."""
    read = _READ[name]
    rates = []
    for step in steps:
        first = read(step[0])
        last = read(step[-1])
        if first is not None and last is not None and last >= first and step[-1].time > step[0].time:
            rates.append((last - first) / (step[-1].time - step[0].time))
    return rates


def _shares_at_work(steps: list[StepSamples]) -> list[float]:
    """Without a busy counter, the share of samples that found a prefill worker holding a request."""
    shares = []
    for step in steps:
        if step[0].values.running_requests is not None or step[0].values.queued_requests is not None:
            at_work = [one for one in step if one.values.running_requests or one.values.queued_requests]
            shares.append(len(at_work) / len(step))
    return shares

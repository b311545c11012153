"""What the engines saw: their scraped metrics over a measurement, and the facts in their start-up logs."""

# ruff: noqa: PTH110, PTH112, PTH208
import math
import os
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import msgspec

from srtslurm.errors import UserError
from srtslurm.results.files import ROLES, Problems, Record, read_bytes

LOG_FACTS = ("kv_cache_tokens", "max_concurrency")
EDGE_S = 2  # a step is also sampled as a measurement begins and just after it ends


class Sample(msgspec.Struct, gc=False):
    time: float
    step: str
    role: str
    values: dict[str, float | None]
    concurrency: int | None = None


_DECODER = msgspec.json.Decoder(Sample)


def attempt_folders(point: str) -> list[str]:
    """A point's earlier attempts in order, then the point's own folder, which holds the newest."""
    earlier = os.listdir(f"{point}/attempts") if os.path.isdir(f"{point}/attempts") else []
    return [f"{point}/attempts/{number}" for number in sorted(filter(str.isdigit, earlier), key=int)] + [point]


def read_samples(point: str, problems: Problems) -> list[Sample]:
    """For each concurrency, those of the last attempt at it: a resumed point keeps its earlier measurements."""
    samples: list[Sample] = []
    for folder in attempt_folders(point):
        if os.path.exists(path := f"{folder}/logs/metrics.jsonl"):
            with problems.reading(path):
                data = read_bytes(path)
                newer = _DECODER.decode_lines(data[: data.rfind(b"\n") + 1])  # the last line may be half written
                repeated = {one.concurrency for one in newer} if samples else set()
                samples = [one for one in samples if one.concurrency not in repeated] + newer
    return samples


class Series:
    """A point's samples by step, for cutting into measurements."""

    def __init__(self, samples: list[Sample]) -> None:
        self.steps: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in sorted(samples, key=_time):
            self.steps[sample.step].append(sample)

    def during(self, row: Record) -> list[list[Sample]]:
        """Each step's samples of a measurement. Its times, where the client gave them, part two at one concurrency."""
        start, end = row.get("start_time"), row.get("end_time")
        if not (isinstance(start, int | float) and isinstance(end, int | float)):
            start, end = -math.inf, math.inf
        found = (
            step[bisect_left(step, start - EDGE_S, key=_time) : bisect_right(step, end + EDGE_S, key=_time)]
            for step in self.steps.values()
        )
        return [kept for step in found if (kept := [one for one in step if one.concurrency == row["concurrency"]])]


def _time(sample: Sample) -> float:
    return sample.time


def summarize(steps: list[list[Sample]], labels: Record) -> Record:
    """The columns that one measurement's samples give. A metric that no step reported gives none."""
    columns: Record = {}
    by_role = {role: [step for step in steps if step[0].role == role] for role in ROLES}
    for role, workers in by_role.items():
        inner = [step[1:-1] for step in workers if len(step) > 2]  # at the edges, a worker is always empty
        for name, combine in (("running_requests", sum), ("queued_requests", sum), ("kv_usage", fmean)):
            if means := _means(inner, name):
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
    watts = _means(steps, "power_w")
    if len(watts) * labels["gpus_per_node"] >= labels["total_gpus"] > 0:  # a silent node would flatter the total
        columns["power_w"] = sum(watts)
    return columns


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


def step_labels(steps: dict[str, Record]) -> Record:
    """The slowest worker's load time, and of each role's log facts the smallest, which is the one that binds."""
    labels: Record = {}
    for step in steps.values():
        if step.get("role") not in ROLES:
            continue
        if step.get("ready") and step.get("started"):
            labels["load_s"] = max(labels.get("load_s", 0), step["ready"] - step["started"])
        for fact in LOG_FACTS:
            if step.get(fact) is not None:
                column, value = f"{step['role']}_{fact}", _number(str(step[fact]))
                labels[column] = min(labels.get(column, value), value)
    return labels


def _number(text: str) -> float:
    digits = text.replace(",", "")
    return int(digits) if digits.isdigit() else float(digits)


def read_engine_log(path: str | os.PathLike[str]) -> dict[str, float]:
    """The facts in any engine's start-up log, such as {"kv_cache_tokens": 1854204, "max_concurrency": 7.07}."""
    from srtslurm.engines import ENGINES  # brings in pydantic, which loading results does not need

    patterns = [(name, re.compile(text)) for engine in ENGINES.values() for name, text in engine.log_facts.items()]
    facts: dict[str, float] = {}
    try:
        with Path(path).open(encoding="utf-8", errors="replace") as log:
            for line in log:
                for name, pattern in patterns:
                    if name not in facts and (found := pattern.search(line)):
                        facts[name] = _number(found[1])
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    return facts

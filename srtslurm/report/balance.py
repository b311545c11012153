"""The page's section on the roles' balance: the advice, and each point's load over time."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from srtslurm.report import words
from srtslurm.report.points import Points
from srtslurm.results.files import ROLES, Problems, Row
from srtslurm.results.load import records
from srtslurm.results.samples import PointSamples, Sample
from srtslurm.rundir.layout import PointDir

LOADS_DRAWN = 100  # points; past that, the page grows heavy and nobody opens them all
STEPS_DRAWN = 80  # for each measurement, however often it was sampled
_GAUGES = {"running_requests": "running", "queued_requests": "queued"}
_ADVICE = ["prefill_busy", "prefill_queued_requests", "decode_full", "decode_queued_requests", "bottleneck"]

StepSamples = list[Sample[dict[str, float | None]]]


@dataclass
class Line:
    name: str
    x: list[float | None] = field(default_factory=list)  # None breaks it between measurements
    y: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Mark:
    x: float
    text: str


@dataclass(frozen=True)
class RoleLoad:
    name: str
    lines: list[Line]
    marks: list[Mark]  # one above each measurement


@dataclass(frozen=True)
class PointLoad:
    point: int
    workload: str
    marks: str  # what tells it from the point's other loads
    simulated: bool
    roles: list[RoleLoad]


def advice_table(table: pd.DataFrame, points: Points) -> pd.DataFrame:
    """Each load's advice where the balance matters most."""
    advised = table.loc[words.advised_index(table)]
    return advised[["concurrency", *(name for name in _ADVICE if name in advised)]].assign(
        point=points.numbers(advised),
        load=words.describe_each(advised, ["concurrency", "evaluation", "benchmark", "prefix_ratio"], words.load_title),
        next=[advice.rpartition("; ")[2] for advice in advised["advice"]],
    )


def point_loads(table: pd.DataFrame, points: Points) -> list[PointLoad]:
    """Those of the points with the most throughput, which come first."""
    columns = ["path", "load_id", "output_throughput"]
    measured = table.loc[table["point_status"].notna() & table["start_time"].notna(), columns]
    ranked = measured.sort_values("output_throughput", ascending=False).drop_duplicates(["path", "load_id"])
    chosen = table.loc[measured.index[measured["path"].isin(ranked["path"][:LOADS_DRAWN])]]
    by_load: dict[tuple[str, str], list[Row]] = {}
    for row in records(chosen.assign(number=points.numbers(chosen))):
        by_load.setdefault((row["path"], row["load_id"]), []).append(row)
    loads = []
    for best in records(ranked[:LOADS_DRAWN]):
        rows = by_load[best["path"], best["load_id"]]
        first = rows[0]
        samples = PointSamples(PointDir(Path(first["path"])), Problems())  # loading has named any bad file
        during = [(row, samples.during(row)) for row in rows]
        roles = [load for role in ROLES if (load := _role_load(role, during)).lines]
        marks = words.load_marks(first) + ([f"repeat {first['repeat']}"] if first["repeat"] else [])
        if roles:
            workload = words.workload_title(first)
            loads.append(PointLoad(first["number"], workload, ", ".join(marks), first["simulated"], roles))
    return loads


def _role_load(role: str, measurements: list[tuple[Row, list[StepSamples]]]) -> RoleLoad:
    """A role's requests running and queued, through each measurement in turn."""
    lines: dict[str, Line] = {}
    marks = []
    offset_s = 0.0
    for row, steps in measurements:
        workers = [step for step in steps if step[0].role == role]
        if not workers:
            continue
        length_s = row["end_time"] - row["start_time"]
        seconds = np.linspace(0, length_s, min(STEPS_DRAWN, max(map(len, workers))))
        for gauge, name in _GAUGES.items():
            if load := _summed(workers, gauge, row["start_time"] + seconds):
                line = lines.setdefault(name, Line(name))
                line.x += [*(offset_s + seconds).round(2).tolist(), None]
                line.y += [*load, None]
        if row["concurrency"]:
            marks.append(Mark(offset_s + length_s / 2, f"c{row['concurrency']}"))
        offset_s += length_s * 1.04
    return RoleLoad(role, list(lines.values()), marks)


def _summed(workers: list[StepSamples], gauge: str, times: np.ndarray) -> list[float]:
    """Workers are not sampled at the same instants, so each is read between its samples."""
    curves = []
    for step in workers:
        readings = {sample.time: value for sample in step if (value := sample.values.get(gauge)) is not None}
        if readings:
            curves.append(np.interp(times, list(readings), list(readings.values())))
    return np.sum(curves, axis=0).round(2).tolist() if curves else []

"""Where the allocations' time went."""

import time
from pathlib import Path

import pandas as pd

from srtslurm.results.fast_reader import FastReader
from srtslurm.results.files import BAD_FILE, Problems, Row
from srtslurm.results.load import Source, as_frame, flat, records, warn
from srtslurm.results.samples import every_attempt
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import read_state
from srtslurm.rundir.state import Phase, PhaseStart, State
from srtslurm.rundir.status import Status

PHASES = {"loading": "loading", "warmup": "warm-up", "measuring": "measuring", "idle": "idle"}  # column to title
_COLUMN_OF = {Phase.SETUP: "loading", Phase.LOAD: "loading", Phase.WARMUP: "warmup", Phase.MEASURE: "measuring"}
_LABELS = ["group", "zip_index", "run", "name", "topology", "point_status", "simulated"]
_FIGURES = ["attempts", "allocated_gpus", "gpu_hours", *(f"{phase}_gpu_hours" for phase in PHASES)]


def load_costs(source: Source) -> pd.DataFrame:
    """GPU-hours of each point, over all its attempts and counting every GPU of its nodes, split by phase.

    This is a frame of its own because a point's cost, repeated on each of its measurements, would add up wrongly.
    """
    points = flat(as_frame(source)).dropna(subset="point_status").drop_duplicates("path")
    points = points[~points["external"]]  # their jobs held no GPUs; the server was another job's, or nobody's
    problems = Problems()
    lines = [_cost(point, problems) for point in records(points[[*_LABELS, "path", "nodes", "gpus_per_node"]])]
    warn(problems)
    return pd.DataFrame(lines, columns=[*_LABELS, *_FIGURES]).set_index(["group", "zip_index"])


def _cost(point: Row, problems: Problems) -> Row:
    newest = PointDir(Path(point["path"]))
    seconds = dict.fromkeys(PHASES, 0.0)
    attempts = 0
    for folder in every_attempt(newest):
        try:
            state = read_state(folder, FastReader())
            if state is None or not state.started:
                continue
            attempts += 1
            live = folder is newest and point["point_status"] == Status.RUNNING
            _add_phases(seconds, state, _end(state, folder, live))
        except BAD_FILE as error:
            problems.add(folder.state, error)
    gpus = (point["nodes"] or 0) * (point["gpus_per_node"] or 0)
    hours = {f"{phase}_gpu_hours": seconds[phase] * gpus / 3600 for phase in PHASES}
    return point | {"attempts": attempts, "allocated_gpus": gpus, "gpu_hours": sum(hours.values())} | hours


def _end(state: State, folder: PointDir, live: bool) -> float:
    """When an attempt ended. One that was killed outright ran at least until the last thing that it wrote."""
    if state.ended:
        return state.ended
    if live:
        return time.time()
    return max(path.stat().st_mtime for path in (folder.state, *folder.logs.glob("*")))


def _add_phases(seconds: dict[str, float], state: State, ended: float) -> None:
    marks = [PhaseStart(Phase.SETUP, state.started), *state.timeline]
    ends = [*(mark.start for mark in state.timeline), ended]
    for mark, end in zip(marks, ends, strict=True):
        seconds[_COLUMN_OF.get(mark.phase, "idle")] += max(0, end - mark.start)

"""Where the allocations' time went."""

import time
from pathlib import Path

import pandas as pd

from srtslurm.results.files import BAD_FILE, Problems, Row
from srtslurm.results.labels import fact_labels
from srtslurm.results.load import Source, as_frame, flat, records, warn
from srtslurm.results.point_reader import PointReader
from srtslurm.results.runs import point_names
from srtslurm.results.samples import attempt_folders
from srtslurm.results.timeline import PHASES, phase_seconds
from srtslurm.rundir.layout import PointDir, RunDir
from srtslurm.rundir.points import read_facts, read_state
from srtslurm.rundir.runs import is_run, read_run
from srtslurm.rundir.state import Phase, State
from srtslurm.rundir.status import Status

_LABELS = ["group", "zip_index", "run", "name", "topology", "point_status", "simulated", "point", "repeat", "replaced"]
_READ = [*_LABELS, "path", "nodes", "gpus_per_node", "external"]
_SECONDS = [*PHASES, "loading"]


def load_costs(source: Source, replaced: bool | None = None) -> pd.DataFrame:
    """GPU-hours of each point, over all its attempts and counting every GPU of its nodes, split by phase.

    This is a frame of its own because a point's cost, repeated on each of its measurements, would add up wrongly.
    `replaced` adds the points that a later sweep replaced; by default it does for paths, and not for a frame.
    """
    if replaced is None:
        replaced = not isinstance(source, pd.DataFrame)
    table = flat(as_frame(source))
    if "export_file" in table:
        table = table[table["export_file"].isna()]
    table = table[_READ].dropna(subset="point_status")
    points = records(table.sort_values("replaced", kind="stable").drop_duplicates("path"))
    problems = Problems()
    if replaced:
        points += _replaced_points(points, problems)
    points = [point for point in points if not point["external"]]  # the server was another job's, or nobody's
    spent = pd.DataFrame([_time_spent(point, problems) for point in points], columns=["attempts", *_SECONDS])
    warn(problems)
    costs = pd.DataFrame(points, columns=_READ)
    gpus = (costs["nodes"].astype(float) * costs["gpus_per_node"].astype(float)).fillna(0).astype(int)
    hours = spent[_SECONDS].astype(float).mul(gpus / 3600, axis=0)
    total = hours[list(PHASES)].sum(axis=1)
    hours["idle"] = (total - hours["loading"] - hours["warmup"] - hours["measuring"]).clip(lower=0)
    costs = costs[[*_LABELS, "path"]].assign(attempts=spent["attempts"], allocated_gpus=gpus, gpu_hours=total)
    return costs.join(hours.add_suffix("_gpu_hours")).set_index(["group", "zip_index"])


def _replaced_points(listed: list[Row], problems: Problems) -> list[Row]:
    """The points that have no row in their run any more, though their time was paid for."""
    known = {point["path"] for point in listed}
    runs = {point["path"].rpartition("/points/")[0]: point["run"] for point in listed}
    found = []
    for path, run_name in runs.items():
        folder = RunDir(Path(path))
        if not (path and folder.batches.exists() and is_run(folder)):
            continue
        run = read_run(folder)
        for point in map(folder.point, filter(run.is_replaced, point_names(run))):
            if str(point.path) not in known:
                with problems.reading(point.facts):
                    labels = dict.fromkeys(_READ) | fact_labels(read_facts(point, PointReader()))
                    found.append(labels | {"run": run_name, "path": str(point.path), "replaced": True})
    return found


def _time_spent(point: Row, problems: Problems) -> list[float]:
    """The number of the point's attempts, and then their seconds in each phase."""
    seconds = dict.fromkeys(_SECONDS, 0.0)
    attempts = 0
    for folder in attempt_folders(point["path"]):
        attempt = PointDir(Path(folder))
        try:
            state = read_state(attempt, PointReader())
            if state is None or not state.started:
                continue
            attempts += 1
            ended = _end(state, attempt, live=folder == point["path"] and point["point_status"] == Status.RUNNING)
            for phase, length in phase_seconds(state, ended).items():
                seconds[phase] += length
            seconds["loading"] += _loading_s(state, ended)
        except BAD_FILE as error:
            problems.add(attempt.state, error)
    return [attempts, *seconds.values()]


def _end(state: State, folder: PointDir, live: bool) -> float:
    """When an attempt ended. One that was killed outright ran at least until the last thing that it wrote."""
    if state.ended:
        return state.ended
    if live:
        return time.time()
    return max(path.stat().st_mtime for path in (folder.state, *folder.logs.glob("*")))


def _loading_s(state: State, ended: float) -> float:
    """The time that the deployment took to start, whatever it went on."""
    total = 0.0
    since: float | None = state.started
    for mark in state.timeline:
        if since is not None:
            total += max(0, mark.start - since)
        since = mark.start if mark.phase in (Phase.SETUP, Phase.LOAD) else None
    if since is not None:
        total += max(0, ended - since)
    return total

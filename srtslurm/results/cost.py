"""Where the allocations' time went."""

import time
from collections import Counter
from pathlib import Path

import pandas as pd

from srtslurm.results.files import Problems, Record
from srtslurm.results.load import Source, as_frame, flat, records, warn
from srtslurm.results.runs import read_state
from srtslurm.results.samples import attempt_folders

PHASES = {"loading": "loading", "warmup": "warm-up", "measuring": "measuring", "idle": "idle"}  # column to title
_PHASE_OF = {"setup": "loading", "load": "loading", "warmup": "warmup", "measure": "measuring"}


def load_costs(source: Source) -> pd.DataFrame:
    """GPU-hours of each point, over all its attempts and counting every GPU of its nodes, split by phase.

    This is a frame of its own because a point's cost, repeated on each of its measurements, would add up wrongly.
    """
    points = flat(as_frame(source)).dropna(subset="point_status").drop_duplicates("path")
    points = points[~points["external"]]  # their jobs held no GPUs; the server was another job's, or nobody's
    problems, lines = Problems(), []
    keys = ["group", "zip_index", "run", "name", "topology", "point_status", "simulated"]
    for point in records(points[[*keys, "concurrency", "path", "nodes", "gpus_per_node"]]):
        seconds, attempts = Counter[str](), 0
        for folder in attempt_folders(point["path"]):
            state = read_state(folder, problems)
            if state.get("started"):
                attempts += 1
                with problems.reading(path := f"{folder}/state.json"):
                    live = folder == point["path"] and point["point_status"] == "running"
                    seconds.update(
                        _phases(state, state["ended"] or (time.time() if live else _last_sign(folder, path)))
                    )
        gpus = (point["nodes"] or 0) * (point["gpus_per_node"] or 0)
        hours = {f"{phase}_gpu_hours": seconds[phase] * gpus / 3600 for phase in PHASES}
        totals = {"attempts": attempts, "allocated_gpus": gpus, "gpu_hours": sum(hours.values())}
        lines.append({key: point[key] for key in keys} | totals | hours)
    warn(problems)
    columns = [*keys, "attempts", "allocated_gpus", "gpu_hours", *(f"{phase}_gpu_hours" for phase in PHASES)]
    return pd.DataFrame(lines, columns=columns).set_index(["group", "zip_index"])


def _last_sign(folder: str, state: str) -> float:
    """An attempt that was killed outright ran at least until the last thing that it wrote."""
    return max(path.stat().st_mtime for path in (Path(state), *Path(folder).glob("logs/*")))


def _phases(state: Record, ended: float) -> dict[str, float]:
    marks = [{"phase": "setup", "start": state["started"]}, *state["timeline"]]
    seconds = dict.fromkeys(PHASES, 0.0)
    for mark, end in zip(marks, [*(mark["start"] for mark in marks[1:]), ended], strict=True):
        seconds[_PHASE_OF.get(mark["phase"], "idle")] += max(0, end - mark["start"])
    return seconds

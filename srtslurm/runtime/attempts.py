"""Sets an earlier attempt at a point aside, leaving only its good measurements in place."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path

from srtslurm.rundir.files import publish
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.old import OldPoint

_CONCURRENCY = re.compile(r"concurrency_(\d+)(?!\d)")


def set_aside(point: PointDir) -> None:
    """state.json moves last. Until then its marks still hold, and if we are killed the next try carries on."""
    if not point.state.exists():
        return
    kept = {
        path: result["max_concurrency"]
        for path, result in OldPoint(point.path).results().items()
        if result["status"] == "ok"
    }
    archive = point.attempts / str(len(list(point.attempts.glob("*/state.json"))) + 1)
    (archive / "logs").mkdir(parents=True, exist_ok=True)
    if kept and point.metrics.exists():
        _keep_samples(point.metrics, archive / "logs" / point.metrics.name, set(kept.values()))
    for entry in list(point.logs.glob("*")):
        if beside := {concurrency for path, concurrency in kept.items() if path.parent == entry}:
            for file in list(entry.iterdir()):
                # A measurement's records are named for its concurrency, as it is.
                if not ((match := _CONCURRENCY.search(file.name)) and int(match[1]) in beside):
                    _move(file, archive / "logs" / entry.name / file.name)
        elif not (kept and entry == point.metrics) and not entry.match("sweep_*.log"):  # pipelines follow those
            _move(entry, archive / "logs" / entry.name)
    point.state.replace(archive / point.state.name)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    source.replace(target)


def _keep_samples(metrics: Path, copy: Path, concurrencies: set[int]) -> None:
    if not copy.exists():
        shutil.copyfile(metrics, copy)
    lines = []
    for line in metrics.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a kill may have cut the last line
            if json.loads(line)["concurrency"] in concurrencies:
                lines.append(line + b"\n")
    publish(metrics, b"".join(lines))

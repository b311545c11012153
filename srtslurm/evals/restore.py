"""`restore POINT NAME` brings back what earlier attempts finished under logs/NAME, so that it is not done again."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.old import DISRUPTED, OldPoint, final_status

DONE = ".done"  # in a folder whose work needs no repeating
WINDOW = ".window.json"  # beside another tool's export: when its requests ran


def restore(point: PointDir, name: str) -> None:
    for attempt in map(PointDir, point.attempts.glob("*")):
        disruptions = OldPoint(attempt.path).read_state().get("disruptions", [])
        for folder in [marker.parent for marker in (attempt.logs / name).rglob(DONE)]:
            place = point.logs / folder.relative_to(attempt.logs)
            if not place.exists() and not _disrupted(folder, disruptions):
                place.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(place)


def _disrupted(folder: Path, disruptions: list[dict[str, Any]]) -> bool:
    """Only the attempt's state says so, and brought back without that, the work would read as sound."""
    number = folder.name.removeprefix("concurrency_")
    result = {"status": "ok", "max_concurrency": int(number) if number.isdigit() else None}
    return final_status(result, disruptions) == DISRUPTED


if __name__ == "__main__":
    restore(PointDir(Path(sys.argv[1])), sys.argv[2])

"""`restore POINT NAME` brings back what earlier attempts finished under logs/NAME, so that it is not done again."""

from __future__ import annotations

import sys
from pathlib import Path

from srtslurm.runtime.layout import PointDir

DONE = ".done"  # in a folder whose work needs no repeating


def restore(point: PointDir, name: str) -> None:
    for logs in point.attempts.glob("*/logs"):
        for folder in [marker.parent for marker in (logs / name).rglob(DONE)]:
            if not (place := point.logs / folder.relative_to(logs)).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(place)


if __name__ == "__main__":
    restore(PointDir(Path(sys.argv[1])), sys.argv[2])

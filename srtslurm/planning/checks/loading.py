"""The points of one run: all valid, or none. Superseded by srtslurm.sweep."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from srtslurm.recipe.edits import parse_edits


def load_points(targets: Sequence[str], cluster: Any, **options: Any) -> Any:
    return importlib.import_module("srtslurm.sweep").with_common_settings(
        [point.planned for point in load_valid_points(targets, cluster, **options)]
    )


def load_valid_points(targets: Sequence[str], cluster: Any, sets: Any = (), unsets: Any = (), **options: Any) -> Any:
    sweep = importlib.import_module("srtslurm.sweep").plan(
        targets, parse_edits(sets, unsets), cluster=cluster, **options
    )
    sys.stderr.write("".join(f"{finding}\n" for finding in sweep.findings))
    return sweep.valid_points

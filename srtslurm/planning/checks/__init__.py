"""From files to planned points, with every mistake found on the way."""

from srtslurm.planning.checks.loading import load_points

__all__ = ["load_points"]

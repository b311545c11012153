"""The search for the best deployment: from what has been measured to what to measure next. It is pure."""

from srtslurm.tuning.records import Outcome, Space, Trial
from srtslurm.tuning.search import propose

__all__ = ["Outcome", "Space", "Trial", "propose"]

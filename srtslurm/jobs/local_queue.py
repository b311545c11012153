"""Starts a local run's jobs one after another, for a program that submits the run and does not wait for it."""

import os
import sys
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import control, local
from srtslurm.jobs.status import Tracker


def start(path: Path, log: Path) -> None:
    local.start([sys.executable, "-m", "srtslurm.jobs.local_queue", path], log, log.parent, os.environ)


def main(path: Path) -> None:
    for jobs in control.follow(Tracker.open(path), submit=True):
        if not any(job.due for job in jobs.values()):
            return


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except UserError as error:
        sys.exit(str(error))

"""The load generator: a job's `sa-bench` step, and `srtslurm bench`."""

import os
import signal
import sys


def own_process() -> None:
    """For a process that does nothing but generate load. Call it before numpy is imported."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or a thread spins on every core, for algebra that is never done
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding ends the children

"""A load as a step of a job, which reports to the supervisor."""

import importlib
import sys
import time

from srtslurm.loadgen import output, search
from srtslurm.loadgen.result import Result
from srtslurm.loadgen.session import Observer, Session
from srtslurm.loadgen.spec import Load
from srtslurm.rundir import control
from srtslurm.rundir.state import Phase, Progress
from srtslurm.rundir.status import Status

REPORT_INTERVAL_S = 2


class StepObserver(Observer):
    def __init__(self, load: Load) -> None:
        self._load = load
        self._next_report = 0.0

    def phase(self, phase: Phase, concurrency: int) -> None:
        control.send(control.PhaseChange(phase, concurrency))

    def progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + REPORT_INTERVAL_S
            control.send(progress)

    def result(self, result: Result, requests: int, cached_share: float | None) -> None:
        prefix = "" if result["status"] == Status.OK else "error: "
        print(prefix + output.describe(result), flush=True)
        concurrency = result["max_concurrency"]
        measured = control.Measured(
            concurrency,
            result["status"],
            results=(str(output.result_file(self._load, concurrency)),),
            attachments=(str(output.requests_file(self._load, concurrency)),),
            error=result["reason"] or "",
            requests=requests,
            cached_share=cached_share,
        )
        control.send(measured)


def run_step(load: Load) -> int:
    """Return the step's exit status."""
    session = Session(load, StepObserver(load), control.assignment())
    if load.wait_for_go:
        importlib.import_module("pyarrow.parquet")  # while the model loads, and a broken install shows at once
        if not sys.stdin.readline():
            return 0
    results = session.run()
    if load.slo:
        print(search.conclusion(results, load.slo), flush=True)
    return 0 if all(result["status"] == Status.OK for result in results.values()) else 1

"""The `agentx` step: it chooses the measurements, has each made, and reports it."""

from __future__ import annotations

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.evals import common
from srtslurm.evals.agentx import memory, official, record
from srtslurm.evals.agentx.forecast import Prediction, forecast, learn
from srtslurm.evals.agentx.official import OfficialClient
from srtslurm.evals.agentx.record import ARTIFACTS, RESULT
from srtslurm.evals.agentx.stand_in import StandInClient
from srtslurm.evals.agentx.traces import trace_files
from srtslurm.evals.spec import Agentic
from srtslurm.loadgen import search
from srtslurm.loadgen.result import Result
from srtslurm.rundir import control
from srtslurm.rundir.files import read_json, write_json
from srtslurm.rundir.state import Phase
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Call

_RESET_PATIENCE_S = 300  # a worker refuses while it still holds the requests that the last drain cancelled
_RATE_SUFFIX = "_interactivity"


def setup(spec: Agentic) -> None:
    if spec.to.simulated:
        return
    if spec.local:
        if not trace_files(Path(spec.source)):
            raise UserError(f"{spec.source} holds no trace; give a folder with a .json file for each session")
        memory.remember_corpus(spec)  # first, since it names a file that is not a trace
    official.prepare(spec)
    try:
        memory.remember_corpus(spec)
    except UserError as error:
        print(f"warning: the cache's hit rate cannot be predicted: {error}")


def run(spec: Agentic) -> None:
    common.raise_file_limit()
    agenda = _Agenda(spec)
    waits = spec.wait_for_go
    while (lanes := agenda.next_lanes()) is not None:
        folder = Path(spec.to.output, f"concurrency_{lanes}")
        client = _start_client(spec, lanes, folder / ARTIFACTS)
        if waits and not sys.stdin.readline():
            raise UserError("the job ended before the deployment was ready")
        waits = False
        agenda.add(lanes, _measure(spec, client, lanes, folder))
        if spec.fresh_workers and agenda.next_lanes() is not None:
            control.send(control.FreshServers())
            return
    if spec.slo:
        print(agenda.conclusion())


class _Agenda:
    """Which concurrency comes next, of a list or in a search."""

    def __init__(self, spec: Agentic) -> None:
        assignment = control.assignment() or control.Assignment(spec.concurrencies)
        self._spec = spec
        self._listed = sorted(assignment.concurrencies)  # a failure ends the step, and more lanes fail sooner
        self._done: dict[int, Result] = {}
        for path in assignment.earlier_results:
            earlier = read_json(Path(path))
            self.add(earlier["conc"], earlier)

    def add(self, lanes: int, measured: record.Record) -> None:
        self._done[lanes] = _as_probe(measured)

    def next_lanes(self) -> int | None:
        if self._spec.slo:
            return search.next_probe(self._done, _as_upper_limits(self._spec.slo), self._spec.concurrencies[0])
        return next((lanes for lanes in self._listed if lanes not in self._done), None)

    def conclusion(self) -> str:
        best = search.answer(self._done, _as_upper_limits(self._spec.slo))
        return f"the most lanes within the limits: {best}" if best else "no number of lanes is within the limits"


def _as_upper_limits(slo: dict[str, float]) -> dict[str, float]:
    """The search knows only upper limits, so a least rate becomes a longest time for each token."""
    return {name: 1 / limit if name.endswith(_RATE_SUFFIX) else limit for name, limit in slo.items()}


def _as_probe(measured: record.Record) -> Result:
    figures = record.figures(measured)
    rates = {name: value for name, value in figures.items() if name.endswith(_RATE_SUFFIX) and value}
    return cast(Result, {**figures, **_as_upper_limits(rates), "status": Status.OK})


def _start_client(spec: Agentic, lanes: int, artifacts: Path) -> OfficialClient | StandInClient:
    for folder in (artifacts.parent.parent, artifacts.parent, artifacts):
        folder.mkdir(exist_ok=True)
    if spec.to.simulated:
        return StandInClient(spec, lanes, artifacts)
    return OfficialClient(spec, lanes, artifacts)


def _measure(spec: Agentic, client: OfficialClient | StandInClient, lanes: int, folder: Path) -> record.Record:
    """Make and report one measurement. Raises UserError unless it is ok."""
    for call in spec.reset:
        _empty_cache(call)
    common.post_all(spec.before)
    control.send(control.PhaseChange(Phase.WARMUP, lanes))
    with ThreadPoolExecutor(1) as pool:
        prediction = pool.submit(forecast, spec, lanes)
        try:
            requests = client.measure()
            measured = record.aggregate(folder / ARTIFACTS)
        except (UserError, OSError, ValueError) as error:
            control.send(control.Measured(lanes, Status.FAILED, (), (str(folder),), str(error)))
            raise UserError(f"at {lanes} lanes, {error}") from None
    _label(measured, spec, lanes, prediction.result())
    write_json(folder / RESULT, measured)
    problem = record.why_invalid(measured)
    control.send(
        control.Measured(
            concurrency=lanes,
            status=Status.INVALID if problem else Status.OK,
            results=(str(folder / RESULT),),
            attachments=(str(folder),),
            error=problem,
            requests=max(requests, measured["num_requests_total"]) if requests else None,
        )
    )
    if problem:
        raise UserError(f"at {lanes} lanes, {problem}; see the workers' logs")
    learn(spec, prediction.result(), record.figures(measured))
    return measured


def _label(measured: record.Record, spec: Agentic, lanes: int, prediction: Prediction) -> None:
    measured["conc"] = lanes
    measured["model"] = spec.to.model
    ours = measured[record.OURS]
    ours.update(vars(prediction))
    ours["local_traces"] = spec.local
    ours["workers_reused"] = not spec.fresh_workers
    ours["simulated"] = spec.to.simulated
    if spec.slo:
        ours["slo_met"] = search.meets(_as_probe(measured), _as_upper_limits(spec.slo))


def _empty_cache(call: Call) -> None:
    deadline = time.monotonic() + _RESET_PATIENCE_S
    while True:
        try:
            web.request(call.url, call.body)
            return
        except web.Refused as error:
            if time.monotonic() > deadline:
                raise UserError(f"{call.url} does not empty the cache ({error}); use `workers: fresh`") from None
            time.sleep(2)


if __name__ == "__main__":
    sys.exit(common.main(Agentic, setup, run))

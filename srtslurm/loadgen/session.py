"""A load from start to end: prepare, then check, warm up, measure and save at each concurrency."""

import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from srtslurm.errors import UserError
from srtslurm.loadgen import metrics, output, prompts, sampling, search, verdict
from srtslurm.loadgen.endpoint import CompletionsEndpoint
from srtslurm.loadgen.hooks import Hook, Hooks
from srtslurm.loadgen.metrics import Floats
from srtslurm.loadgen.pool import TrafficLog, count_processes, send_traffic
from srtslurm.loadgen.progress import ProgressMeter
from srtslurm.loadgen.result import Result
from srtslurm.loadgen.sender import Traffic
from srtslurm.loadgen.spec import STEADY_METRICS, Load, check_load
from srtslurm.loadgen.steady import SteadyStop
from srtslurm.loadgen.table import RequestTable
from srtslurm.rundir.control import Assignment
from srtslurm.rundir.files import read_json
from srtslurm.rundir.state import Phase, Progress
from srtslurm.rundir.status import Status

# An engine may compile kernels as it meets new batch sizes, and most on its first requests. These multiply the stall
# timeout.
WARMUP_PATIENCE = 5
FIRST_WARMUP_PATIENCE = 20
CHECK_TOKENS = 8


class Observer:
    """A session tells its observer what it is doing."""

    def phase(self, phase: Phase, concurrency: int) -> None:
        pass

    def progress(self, progress: Progress) -> None:
        pass

    def result(self, result: Result, requests: int, cached_share: float | None) -> None:
        """`requests` were sent since the last result. A cache may rightly serve `cached_share` of their prompts."""


class Session:
    """Making one does all that needs no server, and raises UserError for all that can be known to be wrong.

    In a job, `assignment` says what is left to measure.
    """

    def __init__(self, load: Load, observer: Observer | None = None, assignment: Assignment | None = None) -> None:
        check_load(load)
        highest = max(load.concurrencies)
        count_processes(min(highest, load.measured_requests(highest)), load.processes)
        self._load = load
        self._observer = observer or Observer()
        self._assignment = assignment or Assignment(())
        self._concurrencies = self._assignment.concurrencies or tuple(load.concurrencies)
        self._endpoint = CompletionsEndpoint(load)
        self._seed = int.from_bytes(os.urandom(4), "big") if load.seed is None else load.seed
        self._prompts = prompts.prepare(load, self._random())
        # A job must not bring back a run that was moved or deleted.
        _make_output_folder(Path(load.output), parents=assignment is None)
        self._lengths_checked = not load.checks_lengths
        self._given_up = False
        self._warmed_up = load.simulated
        self._requests_sent = 0
        self._all_timed_because = _why_time_all(load, self._endpoint)

    def run(self) -> dict[int, Result]:
        """Return every measurement, by concurrency. It ends early if the server is dead or miscounts prompts."""
        earlier: list[Result] = [read_json(Path(path)) for path in self._assignment.earlier_results]
        results = {result["max_concurrency"]: result for result in earlier}
        self._endpoint.resolve()
        while not self._given_up and (concurrency := self._next(results)):
            self._observer.phase(Phase.WARMUP, concurrency)
            result = self._check_lengths(concurrency) or self._warm_up(concurrency) or self._measure(concurrency)
            results[concurrency] = result
            self._observer.result(result, self._requests_sent, self._prompts.shared_share)
            self._requests_sent = 0
            self._warmed_up = True
            self._observer.phase(Phase.IDLE, concurrency)
        return results

    def _next(self, results: dict[int, Result]) -> int | None:
        load = self._load
        if load.slo:
            return search.next_probe(results, load.slo, load.concurrencies[0], load.capacity, load.first_probe)
        return next((concurrency for concurrency in self._concurrencies if concurrency not in results), None)

    def _check_lengths(self, concurrency: int) -> Result | None:
        """Ask with one request whether the server counts a prompt as we do. Return a result only for a failure."""
        if self._lengths_checked:
            return None
        log = self._send(self._short_request("check", concurrency, self._warmup_stall_s()))
        figures = metrics.summarize(log)
        self._lengths_checked = bool(figures["completed"])
        if reason := verdict.length_mismatch(figures):
            self._given_up = True
            return self._save(concurrency, log, figures, Status.LENGTH_MISMATCH, reason)
        return self._save_if_stalled(concurrency, log, figures)

    def _warm_up(self, concurrency: int) -> Result | None:
        """Return a result only for a failure."""
        count = self._load.warmup_requests(concurrency)
        if not count:
            return None
        log = self._send(self._traffic("warmup", concurrency, count, self._load.warmup_rate, self._warmup_stall_s()))
        # Stricter than after the measurement, so that a server near the limit does not cost one.
        self._stop_sampling_if_unsound(log, sampling.TOLERANCE / 2)
        return self._save_if_stalled(concurrency, log, metrics.summarize(log))

    def _warmup_stall_s(self) -> float:
        return self._load.stall_s * (WARMUP_PATIENCE if self._warmed_up else FIRST_WARMUP_PATIENCE)

    def _stop_sampling_if_unsound(self, log: TrafficLog, tolerance: float) -> bool:
        objection = sampling.objection(log.records, log.totals, tolerance)
        self._all_timed_because = self._all_timed_because or objection
        return objection is not None

    def _save_if_stalled(self, concurrency: int, log: TrafficLog, figures: Result) -> Result | None:
        """Other failures before a measurement are left for it to count. Waiting out a stall again costs minutes."""
        reason = verdict.failed_requests(figures)
        if not reason or "stalled" not in figures["errors"]:
            return None
        result = self._save(concurrency, log, figures, Status.FAILED_REQUESTS, f"in warm-up, {reason}")
        self._given_up = not figures["completed"] or not self._worth_going_on(concurrency)
        return result

    def _measure(self, concurrency: int, purpose: str = "measure") -> Result:
        load = self._load
        count = load.measured_requests(concurrency)
        traffic = self._traffic(purpose, concurrency, count, load.request_rate, load.stall_s)
        steady = self._steady_stop(traffic)
        hooks = Hooks(Hook(**fields) for fields in load.before)
        hooks.begin()
        self._observer.phase(Phase.MEASURE, concurrency)

        def watch(table: RequestTable) -> None:
            hooks.poll()
            if steady:
                steady.watch(table)

        log = self._send(traffic, watch)
        hooks.end()
        figures = metrics.summarize(log)
        weights = None
        if steady:
            figures = steady.estimate(log.records, figures)
            if figures["steady"]:
                weights = steady.weights(len(log.records))
        status, reason = self._judge(concurrency, figures, hooks.errors)
        if status is Status.OK and not load.simulated and self._stop_sampling_if_unsound(log, sampling.TOLERANCE):
            self._observer.phase(Phase.WARMUP, concurrency)
            return self._measure(concurrency, "measure again")
        result = self._save(concurrency, log, figures, status, reason, weights)
        if status is Status.FAILED_REQUESTS:
            self._given_up = not self._worth_going_on(concurrency)
        elif status in (Status.LENGTH_MISMATCH, Status.HOOK_FAILED):
            self._given_up = True
        return result

    def _judge(self, concurrency: int, figures: Result, hook_errors: list[str]) -> tuple[Status, str | None]:
        load = self._load
        if reason := verdict.failed_requests(figures):
            return Status.FAILED_REQUESTS, reason
        if load.checks_lengths and (reason := verdict.length_mismatch(figures)):
            return Status.LENGTH_MISMATCH, reason
        if hook_errors:
            return Status.HOOK_FAILED, "; ".join(hook_errors)
        if reason := verdict.too_few_requests(figures, concurrency):
            return Status.TOO_FEW_REQUESTS, reason
        if load.simulated:
            return Status.OK, None
        if reason := verdict.client_limited(figures):  # first, since a late client finds tokens bunched too
            return Status.CLIENT_LIMITED, reason
        if reason := verdict.unreliable_tpot(figures):
            return Status.UNRELIABLE_TPOT, reason
        return Status.OK, None

    def _worth_going_on(self, concurrency: int) -> bool:
        """Whether there is more to measure, on a server that was only overloaded: it answers one request alone."""
        if not self._load.slo and concurrency == self._concurrencies[-1]:
            return False
        for attempt in range(3):
            log = self._send(self._short_request(f"alive{attempt}", concurrency, self._load.stall_s))
            error = log.records["error"][0]
            if not error:
                return True
            if error == b"stalled":
                return False
            time.sleep(0.5 * attempt)
        return False

    def _random(self, *purpose: object) -> np.random.Generator:
        load = self._load
        return prompts.generator(self._seed, load.prompt_salt, load.isl, load.osl, float(load.prefix_ratio), *purpose)

    def _traffic(self, purpose: str, concurrency: int, count: int, rate: float | None, stall_s: float) -> Traffic:
        rng = self._random(purpose, concurrency)
        batch = self._prompts.batch(count, rng)
        arrivals = np.zeros(count)
        if rate:
            gaps = rng.exponential(1 / rate, count)  # a Poisson process
            arrivals = np.cumsum(gaps) - gaps[0]
        timed = np.ones(count, bool)
        if not self._all_timed_because:
            timed = sampling.choose_timed(batch.output_lens, concurrency, rng)
        return Traffic(self._endpoint, batch, concurrency, arrivals, timed, self._load.reuse_connections, stall_s)

    def _short_request(self, purpose: str, concurrency: int, stall_s: float) -> Traffic:
        traffic = self._traffic(purpose, concurrency, 1, None, stall_s)
        output_lens = np.minimum(traffic.batch.output_lens, CHECK_TOKENS)
        return dataclasses.replace(traffic, batch=dataclasses.replace(traffic.batch, output_lens=output_lens))

    def _steady_stop(self, traffic: Traffic) -> SteadyStop | None:
        load = self._load
        if load.steady_tolerance is None:
            return None
        names = [*load.steady_metrics, *(name for name in load.slo if name in STEADY_METRICS)]
        output_lens = traffic.batch.output_lens
        return SteadyStop(load.steady_tolerance, names, traffic.concurrency, output_lens, traffic.arrivals)

    def _send(self, traffic: Traffic, also: Callable[[RequestTable], None] | None = None) -> TrafficLog:
        meter = ProgressMeter(traffic.batch.output_lens)

        def watch(table: RequestTable) -> None:
            self._observer.progress(meter.read(table.counts))
            if also:
                also(table)

        log = send_traffic(traffic, self._load.processes, watch)
        self._requests_sent += len(log.records)
        return log

    def _save(
        self,
        concurrency: int,
        log: TrafficLog,
        figures: Result,
        status: Status,
        reason: str | None,
        weights: Floats | None = None,
    ) -> Result:
        load = self._load
        result: Result = {
            "status": status,
            "reason": reason,
            "caveat": verdict.caveat(figures, load.request_rate),
            "date": time.strftime("%Y%m%d-%H%M%S"),
            "backend": "openai-chat" if load.chat else "openai",
            "model_id": load.model,
            "tokenizer_id": load.tokenizer,
            "best_of": 1,
            "request_rate": load.request_rate if load.request_rate and np.isfinite(load.request_rate) else "inf",
            "burstiness": 1.0,
            "max_concurrency": concurrency,
            "isl": load.isl,
            "osl": load.osl,
            "range_ratio": load.range_ratio,
            "prefix_ratio": load.prefix_ratio,
            "dataset_path": load.dataset_path,
            "seed": self._seed,
            "simulated": load.simulated,
            "all_timed_because": self._all_timed_because,
        }
        result.update(figures)
        if load.slo:
            result.update({"search": True, "slo": load.slo, "slo_met": search.meets(result, load.slo)})
        output.save(load, result, log, weights)
        return result


def _why_time_all(load: Load, endpoint: CompletionsEndpoint) -> str | None:
    """Say why no close would mark the end of an untimed stream, if that is known beforehand."""
    if load.reuse_connections:
        return "connections are reused"
    if endpoint.tls:
        return "under TLS a server may wait for the client to close"
    if sys.platform != "linux":
        return "only Linux gathers a stream's tokens"
    return None


def _make_output_folder(folder: Path, parents: bool) -> None:
    try:
        folder.mkdir(parents=parents, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write results in {folder}: {error.strerror}") from None

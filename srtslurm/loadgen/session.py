"""A load from start to end: prepare, then check, warm up, measure and save at each concurrency."""

import dataclasses
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from srtslurm.errors import UserError
from srtslurm.loadgen import metrics, output, prompts, search
from srtslurm.loadgen.hooks import Hooks
from srtslurm.loadgen.metrics import Floats, Result
from srtslurm.loadgen.pool import Outcome, count_processes, run_phase
from srtslurm.loadgen.spec import STEADY_METRICS, Load, check_load
from srtslurm.loadgen.steady import Steady
from srtslurm.loadgen.tally import Board
from srtslurm.loadgen.target import Target
from srtslurm.loadgen.worker import Phase
from srtslurm.rundir.control import Assignment
from srtslurm.rundir.files import read_json
from srtslurm.rundir.status import Status

WARMUP_PATIENCE = 5  # an engine may compile kernels on its first requests
CHECK_TOKENS = 8


class Observer:
    """Told what a session is doing."""

    def phase(self, name: str, concurrency: int) -> None:
        """`name` is warmup, measure or idle."""

    def progress(self, ended: int, failed: int, planned: int) -> None:
        pass

    def result(self, result: Result) -> None:
        pass


class Session:
    """Making one does all that needs no server, and raises UserError for all that can be known to be wrong."""

    def __init__(self, load: Load, observer: Observer | None = None, assignment: Assignment | None = None) -> None:
        check_load(load)
        count_processes(min(max(load.concurrencies), load.measured_requests(max(load.concurrencies))), load.processes)
        self._load, self._observer = load, observer or Observer()
        self._target = Target(load)
        self._seed = int.from_bytes(os.urandom(4), "big") if load.seed is None else load.seed
        self._assignment = assignment or Assignment(tuple(load.concurrencies))
        self._key = (self._seed, load.prompt_salt, load.isl, load.osl, float(load.prefix_ratio))
        self._prompts = prompts.prepare(load, prompts.generator(*self._key))
        try:
            # A job must not bring back a run that was moved or deleted.
            Path(load.output).mkdir(parents=assignment is None, exist_ok=True)
            tempfile.TemporaryFile(dir=load.output).close()
        except OSError as error:
            raise UserError(f"cannot write results in {load.output}: {error.strerror}") from None
        self._checked = not load.length_check or bool(load.dataset_path)
        self._hopeless = False

    def run(self) -> dict[int, Result]:
        """Every measurement, by concurrency. Ends early if the server is dead or counts prompts differently."""
        earlier = [read_json(Path(path)) for path in self._assignment.earlier_results]
        results = {result["max_concurrency"]: result for result in earlier}
        self._target.resolve()
        while not self._hopeless and (concurrency := self._next(results)):
            results[concurrency] = self._measure(concurrency)
            self._observer.result(results[concurrency])
            self._observer.phase("idle", concurrency)
        return results

    def _next(self, results: dict[int, Result]) -> int | None:
        load = self._load
        if load.slo:
            return search.next_probe(results, load.slo, load.concurrencies[0], load.capacity)
        return next((concurrency for concurrency in self._assignment.concurrencies if concurrency not in results), None)

    def _measure(self, concurrency: int) -> Result:
        load = self._load
        self._observer.phase("warmup", concurrency)
        if refused := self._check(concurrency) or self._warm_up(concurrency):
            return refused
        phase = self._phase("measure", concurrency, load.measured_requests(concurrency), load.request_rate)
        steady = self._steady(phase)
        hooks = Hooks(load.before)
        hooks.begin()
        self._observer.phase("measure", concurrency)

        def watch(board: Board) -> None:
            hooks.poll()
            if steady:
                steady.watch(board)

        outcome = self._send(phase, watch)
        hooks.end()
        result = metrics.summarize(outcome)
        if steady:
            result |= steady.report(outcome.records, result)
        status, reason = self._verdict(result, hooks.errors)
        weights = steady.weights(len(outcome.records)) if steady and result["steady"] else None
        result = self._save(concurrency, outcome, result, status, reason, weights)
        if status == Status.FAILED_REQUESTS and self._next_is_futile(concurrency):
            self._hopeless = True
        return result

    def _verdict(self, result: Result, hook_errors: list[str]) -> tuple[Status, str | None]:
        load = self._load
        if reason := metrics.failure(result, stopped_on_purpose=result.get("steady", False)):
            return Status.FAILED_REQUESTS, reason
        if load.length_check and not load.dataset_path and (reason := metrics.length_mismatch(result)):
            self._hopeless = True
            return Status.LENGTH_MISMATCH, reason
        if hook_errors:
            self._hopeless = True
            return Status.HOOK_FAILED, "; ".join(hook_errors)
        if result["client_limited"] and not load.simulated:
            return Status.CLIENT_LIMITED, (
                f"the client read {result['loop_lag_mean_ms']:.1f} ms late ({result['loop_lag_p99_ms']:.0f} at p99), "
                f"sent {result['start_lag_mean_ms']:.0f} ms late and was {result['client_busy']:.0%} busy; "
                "give it more cores, or a machine of its own"
            )
        return Status.OK, None

    def _check(self, concurrency: int) -> Result | None:
        """One request, before any time is spent: does the server count a prompt as we do?"""
        if self._checked:
            return None
        outcome = self._send(self._single("check", concurrency))
        result = metrics.summarize(outcome)
        self._checked = bool(result["completed"])
        if reason := metrics.length_mismatch(result):
            self._hopeless = True
            return self._save(concurrency, outcome, result, Status.LENGTH_MISMATCH, reason)
        return self._if_stalled(concurrency, outcome, result)

    def _warm_up(self, concurrency: int) -> Result | None:
        count = self._load.warmup_requests(concurrency)
        if not count:
            return None
        outcome = self._send(self._phase("warmup", concurrency, count, self._load.warmup_rate))
        return self._if_stalled(concurrency, outcome, metrics.summarize(outcome))

    def _if_stalled(self, concurrency: int, outcome: Outcome, result: Result) -> Result | None:
        """Other failures before a measurement are left for it to count. Waiting out a stall again costs minutes."""
        if "stalled" not in result["errors"] or not (reason := metrics.failure(result)):
            return None
        saved = self._save(concurrency, outcome, result, Status.FAILED_REQUESTS, f"in warm-up, {reason}")
        self._hopeless = not result["completed"] or self._next_is_futile(concurrency)
        return saved

    def _next_is_futile(self, concurrency: int) -> bool:
        """Whether the server is dead, as opposed to overloaded: it cannot answer even one request alone."""
        load = self._load
        if not load.slo and concurrency == self._assignment.concurrencies[-1]:
            return True
        for attempt in range(3):
            error = self._send(self._single(f"alive{attempt}", concurrency, load.stall_s)).records["error"][0]
            if error in (b"", b"stalled"):
                return bool(error)
            time.sleep(0.5 * attempt)
        return True

    def _phase(self, name: str, concurrency: int, count: int, rate: float | None) -> Phase:
        load, rng = self._load, prompts.generator(*self._key, name, concurrency)
        batch = self._prompts.batch(count, rng)
        gaps = rng.exponential(1 / rate, count) if rate else np.zeros(count)  # a Poisson process
        stall_s = load.stall_s * (1 if name == "measure" else WARMUP_PATIENCE)
        return Phase(self._target, batch, concurrency, np.cumsum(gaps) - gaps[0], load.reuse_connections, stall_s)

    def _single(self, name: str, concurrency: int, stall_s: float | None = None) -> Phase:
        phase = self._phase(name, concurrency, 1, None)
        short = dataclasses.replace(phase.batch, output_lens=np.minimum(phase.batch.output_lens, CHECK_TOKENS))
        return dataclasses.replace(phase, batch=short, stall_s=stall_s or phase.stall_s)

    def _steady(self, phase: Phase) -> Steady | None:
        load = self._load
        if load.steady_tolerance is None:
            return None
        names = [*load.steady_metrics, *(name for name in load.slo if name in STEADY_METRICS)]
        return Steady(load.steady_tolerance, names, phase.concurrency, phase.batch.output_lens, phase.arrivals)

    def _send(self, phase: Phase, also: Callable[[Board], None] | None = None) -> Outcome:
        def watch(board: Board) -> None:
            self._observer.progress(board.ended, board.failed, len(phase.batch))
            if also:
                also(board)

        return run_phase(phase, self._load.processes, watch)

    def _save(
        self,
        concurrency: int,
        outcome: Outcome,
        figures: Result,
        status: Status,
        reason: str | None,
        weights: Floats | None = None,
    ) -> Result:
        load = self._load
        result = {
            "status": status,
            "reason": reason,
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
            **figures,
        }
        if load.slo:
            result |= {"search": True, "slo": load.slo, "slo_met": search.meets(result, load.slo)}
        output.save(load, result, outcome, weights)
        return result

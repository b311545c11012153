"""Reads a tuning run: each trial with what it cost and measured, and the best deployment for each target.

The run keeps no state of its own. Beside its points it holds only what was asked, in files that never change:

tuning/goal.json       TuningGoal
tuning/recipe.json     the recipe and the cluster file, readable by their owner alone, as they may hold secrets
tuning/round-N.json    the PlannedTrials of a round, written before its points
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from srtslurm.results.cost import load_costs
from srtslurm.results.files import Row
from srtslurm.results.load import load_results, records
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.status import Status
from srtslurm.tuning.alone import why_not_tried
from srtslurm.tuning.budget import Budget
from srtslurm.tuning.forecast import Forecast
from srtslurm.tuning.records import Outcome, Role, Space, Trial
from srtslurm.tuning.search import answer, propose

T = TypeVar("T")

_ABOUT_AS_GOOD = 0.97  # of a winner's throughput per GPU


@dataclass(frozen=True)
class TuningDir:
    run: Path

    @property
    def path(self) -> Path:
        return self.run / "tuning"

    @property
    def goal(self) -> Path:
        return self.path / "goal.json"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.json"

    @property
    def winners(self) -> Path:
        return self.run / "winners.yaml"

    def round(self, number: int) -> Path:
        return self.path / f"round-{number}.json"


@dataclass(frozen=True)
class TuningGoal:
    space: Space
    budget: Budget


@dataclass(frozen=True)
class PlannedTrial:
    trial: Trial
    time_limit_s: int
    held_gpus: int
    predicted_requests_per_s: float | None = None  # of a search, when it was chosen
    refusal: str = ""  # why it could not be planned, if so; it then has no point


@dataclass(frozen=True)
class TrialResult:
    planned: PlannedTrial
    round: int
    rows: list[Row]
    gpu_hours: float
    startup_s: float | None  # if it got as far as measuring

    @property
    def trial(self) -> Trial:
        return self.planned.trial

    @property
    def status(self) -> Status:
        if self.planned.refusal:
            return Status.FAILED
        return Status(self.rows[0]["point_status"]) if self.rows else Status.PENDING

    @cached_property
    def measured(self) -> list[Row]:
        """The rows that count: of a search that has ended, the probe with the most throughput within its limits."""
        finished = [row for row in self.rows if row["status"] == Status.OK and row["request_throughput"]]
        valid = [row for row in finished if not row["accuracy_error"] and not row["evaluation"]]
        if not self.trial.interactivity:
            return valid
        if not any(row["answer"] for row in valid):
            return []
        return [max((row for row in valid if row["slo_met"]), key=lambda row: row["request_throughput"])]

    @cached_property
    def outcomes(self) -> list[Outcome]:
        if not self.status.ended or self.status is Status.CANCELLED:
            return []
        return [_outcome(self.trial, row) for row in self.measured] or [Outcome(trial=self.trial, ok=False)]

    @property
    def error(self) -> str:
        """Why it gave nothing, if it has ended so."""
        if self.measured or not self.outcomes:
            return ""
        if self.planned.refusal:
            return self.planned.refusal
        for column in ("point_error", "accuracy_error", "error"):
            for row in self.rows:
                if row[column]:
                    return str(row[column])
        if self.status is Status.OK:
            return "no concurrency kept the limits"
        return f"its job ended as {self.status}"

    def failure(self, stage: str) -> str:
        """Its error as the reason for ruling out a shape, which is not to blame for what Slurm or a node did."""
        if self.status in (Status.PREEMPTED, Status.NODE_FAIL):
            return f"not measured {stage}: {self.error}"
        return f"failed {stage}: {self.error}"


@dataclass(frozen=True)
class Winner:
    target: float  # tokens a second per user
    trial: Trial
    row: Row


@dataclass(frozen=True)
class DroppedShape:
    role: Role
    name: str
    reason: str


@dataclass(frozen=True)
class TuningRun:
    folder: TuningDir
    goal: TuningGoal
    trials: list[TrialResult]

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return [outcome for each in self.trials for outcome in each.outcomes]

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(self.goal.space, self.outcomes)

    @property
    def gpu_hours(self) -> float:
        return sum(each.gpu_hours for each in self.trials)

    @property
    def is_between_rounds(self) -> bool:
        """Whether every trial so far has given its outcomes."""
        return all(each.outcomes for each in self.trials)

    @property
    def wants_more(self) -> bool:
        """Whether the search would go on, were there budget for it."""
        return bool(propose(self.goal.space, self.outcomes))

    def winner(self, target: float) -> Winner | None:
        best = answer(self.goal.space, self.outcomes, target)
        for each in self.trials:
            for outcome, row in zip(each.outcomes, each.measured, strict=False):
                if outcome is best:
                    return Winner(target, each.trial, row)
        return None

    def winners(self) -> list[Winner]:
        return [winner for target in self.forecast.targets if (winner := self.winner(target))]

    def dropped_shapes(self) -> list[DroppedShape]:
        """The shapes that no winner has, each with the reason."""
        winners = self.winners()
        roles: tuple[Role, ...] = ("prefill", "decode")
        return [
            DroppedShape(role, name, self._why_dropped(role, name, winners))
            for role in roles
            for name in self.goal.space.shapes(role)
            if not any(winner.trial.shape(role) == name for winner in winners)
        ]

    def _why_dropped(self, role: Role, name: str, winners: list[Winner]) -> str:
        tried = [each for each in self.trials if each.trial.shape(role) == name and each.outcomes]
        if not tried:
            return f"not tried: {why_not_tried(self.forecast, role, name) or 'the search has not come to it'}"
        if tried[0].error:
            return tried[0].failure("alone")
        shares = {}
        for winner in winners:
            if best := self.forecast.best_with(role, name, winner.target):
                won = winner.row["request_throughput"] / winner.trial.gpus(self.goal.space)
                shares[winner.target] = best.match.per_gpu / won
        if not shares:
            failed = [each for each in tried if each.error]
            return failed[-1].failure("end to end") if failed else "too slow for every target that has an answer"
        target = max(shares, key=shares.__getitem__)
        basis = "measured alone" if all(each.trial.isolated for each in tried) else "checked end to end"
        if shares[target] > _ABOUT_AS_GOOD:
            return f"{basis}; estimated to be about as good as the winner at {target:g} tok/s per user"
        return f"{basis}; at best an estimated {shares[target]:.0%} of the winner, at {target:g} tok/s per user"


def is_tuning_run(run: Path) -> bool:
    return TuningDir(run).goal.exists()


def read_tuning_run(run: Path, frame: pd.DataFrame | None = None) -> TuningRun:
    """`frame` is the whole run's, if the caller has it. Raises DamagedFileError."""
    folder = TuningDir(run)
    if frame is None:
        frame = load_results(run)
    rows: dict[tuple[str, int], list[Row]] = {}
    for row in records(frame):
        rows.setdefault((row["group"], row["zip_index"]), []).append(row)
    costs = {(cost["group"], cost["zip_index"]): cost for cost in records(load_costs(frame))}
    trials = []
    for number in itertools.count(1):
        if not folder.round(number).exists():
            break
        for index, planned in enumerate(read_record(list[PlannedTrial], folder.round(number))):
            place = f"round{number}", index
            trials.append(_result(planned, number, rows.get(place, []), costs.get(place)))
    return TuningRun(folder, read_record(TuningGoal, folder.goal), trials)


def encode_record(kind: type[T], record: T) -> bytes:
    return TypeAdapter(kind).dump_json(record, indent=1)


def read_record(kind: type[T], path: Path) -> T:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes())
    except OSError as error:
        raise DamagedFileError(path, error.strerror or str(error)) from None
    except ValidationError:
        raise DamagedFileError(path, "cut short, or not in the expected form; restore it, or tune anew") from None


def _result(planned: PlannedTrial, number: int, rows: list[Row], cost: Row | None) -> TrialResult:
    if cost is None or not cost["attempts"]:
        return TrialResult(planned, number, rows, 0, None)
    gpu_hours = cost["gpu_hours"]
    startup_s = None
    if cost["measuring_gpu_hours"]:
        overhead = gpu_hours - cost["measuring_gpu_hours"] - cost["warmup_gpu_hours"]
        startup_s = 3600 * overhead / cost["allocated_gpus"] / cost["attempts"]
    return TrialResult(planned, number, rows, gpu_hours, startup_s)


def _outcome(trial: Trial, row: Row) -> Outcome:
    return Outcome(
        trial=trial,
        ok=True,
        concurrency=row["concurrency"],
        requests_per_s=row["request_throughput"],
        median_tpot_ms=row["median_tpot_ms"] or 0,
        median_ttft_ms=row["median_ttft_ms"],
    )

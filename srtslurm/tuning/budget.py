"""Fits a round into what is left of the budget, even if each of its jobs runs to its time limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from srtslurm.tuning.forecast import Forecast
from srtslurm.tuning.records import Outcome, Space, Trial
from srtslurm.tuning.search import propose, searches

EXPLORING_SHARE = 0.5  # of the budget, after which only answers are paid for
MARGIN = 1.5  # a time limit is never cut below this many times a job's expected length
SEARCH_PROBES = 5
WARMUP_WAVES = 2


@dataclass(frozen=True, kw_only=True)
class Budget:
    gpu_hours: float
    spent_gpu_hours: float = 0
    time_limit_s: int  # the recipe's, which no job's exceeds
    startup_s: float | None = None  # the longest so far; until one is known, time limits are left whole
    overrun_s: int = 0  # how long a job may hold its nodes past its limit

    @property
    def left_gpu_s(self) -> float:
        return 3600 * (self.gpu_hours - self.spent_gpu_hours)


@dataclass(frozen=True)
class Booking:
    trial: Trial
    time_limit_s: int


def book_round(
    space: Space, outcomes: Sequence[Outcome], budget: Budget, held_gpus: Callable[[Trial], int]
) -> list[Booking]:
    """The trials to run next, with their time limits. `held_gpus` gives all the GPUs of a trial's nodes.

    A trial that does not fit now is proposed again after the round, when the others' unused time has come back.
    """
    forecast = Forecast(space, outcomes)
    trials = propose(space, outcomes)
    if budget.spent_gpu_hours > EXPLORING_SHARE * budget.gpu_hours:
        trials = searches(forecast, forecast.targets) or trials
    wanted = searches(forecast, forecast.targets)
    if wanted and sum(_least_gpu_s(forecast, each, budget, held_gpus) for each in wanted) > budget.left_gpu_s:
        trials = _smaller_searches(forecast, budget, held_gpus) or trials
    return _admit(forecast, trials, budget, held_gpus)


def _smaller_searches(forecast: Forecast, budget: Budget, held_gpus: Callable[[Trial], int]) -> list[Trial]:
    """Searches on the most GPUs at which all of them are affordable, or else on the fewest at which there are any."""
    space = forecast.space
    smallest: list[Trial] = []
    max_gpus = space.max_gpus
    while (max_gpus := int(0.8 * max_gpus)) > 1:
        trials = searches(Forecast(replace(space, max_gpus=max_gpus), forecast.outcomes), forecast.targets)
        if not trials:
            break
        smallest = trials
        if sum(_least_gpu_s(forecast, each, budget, held_gpus) for each in trials) <= budget.left_gpu_s:
            break
    return smallest


def _admit(
    forecast: Forecast, trials: Sequence[Trial], budget: Budget, held_gpus: Callable[[Trial], int]
) -> list[Booking]:
    """Takes in turn each trial that fits at its shortest limit, and then shares out the time that is left."""
    spare_gpu_s = budget.left_gpu_s
    admitted = []
    for trial in trials:
        cost_gpu_s = _least_gpu_s(forecast, trial, budget, held_gpus)
        if cost_gpu_s <= spare_gpu_s:
            spare_gpu_s -= cost_gpu_s
            admitted.append(trial)
    # Half is kept back, for a job that has to be submitted again. Slurm rounds a limit up to whole minutes.
    extra_s = 60 * int(spare_gpu_s / 2 / max(1, sum(map(held_gpus, admitted))) / 60)
    return [
        Booking(trial, min(budget.time_limit_s, _shortest_limit_s(forecast, trial, budget) + extra_s))
        for trial in admitted
    ]


def _least_gpu_s(forecast: Forecast, trial: Trial, budget: Budget, held_gpus: Callable[[Trial], int]) -> float:
    return held_gpus(trial) * (_shortest_limit_s(forecast, trial, budget) + budget.overrun_s)


def _shortest_limit_s(forecast: Forecast, trial: Trial, budget: Budget) -> int:
    if budget.startup_s is None or not forecast.targets:
        return budget.time_limit_s
    speed = trial.interactivity or forecast.targets[0]
    wave_s = forecast.estimates.output_tokens / speed + forecast.space.max_median_ttft_ms / 2000
    waves = (len(trial.concurrencies) or SEARCH_PROBES) * (trial.waves + WARMUP_WAVES)
    minutes = int(MARGIN * (budget.startup_s + waves * wave_s) / 60) + 1
    return min(budget.time_limit_s, 60 * minutes)

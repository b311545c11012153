"""Chooses each round's trials.

Shapes are first timed alone. That flatters each by its own amount, so a shape that could lead at some target is then
checked in a small, short deployment. Once a target has no such doubt left, its best deployment is searched in full,
and another follows for as long as the expected gain pays for the job.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from srtslurm.tuning.alone import alone_trials
from srtslurm.tuning.estimates import saturating_wait_ms
from srtslurm.tuning.forecast import Candidate, Forecast, price
from srtslurm.tuning.records import FULL_WAVES, Outcome, Role, Space, Trial

CHECK_WAVES = (4, 12)  # of a decode shape's first check, and of the second that one still in the running gets
CHECK_ODDS = 7  # a check's gain is what could at best be hoped, so it must be this many times its price
NOISE = 0.01  # a smaller gain could not be told from none
SHORTFALL = 1.1  # a prediction further than this above what was found is taken to be wrong
SEARCHES = 3  # for one target, at most
BATCH_HEADROOM = 1.5  # a batch cap leaves this much room above the expected batch, so that it decides nothing


@dataclass(frozen=True)
class Check:
    """A small end-to-end trial, and the targets whose choice of deployment it could change."""

    trial: Trial
    targets: list[float]


def propose(space: Space, outcomes: Sequence[Outcome]) -> list[Trial]:
    """The next round's trials, which run side by side, the most needed first. None when the search is finished."""
    forecast = Forecast(space, outcomes)
    tried = [each.trial for each in outcomes]
    checks = [each for each in (*_decode_checks(forecast), *_prefill_checks(forecast)) if each.trial not in tried]
    in_doubt = {target for each in checks for target in each.targets}
    trials = searches(forecast, [target for target in forecast.targets if target not in in_doubt])
    trials += [each.trial for each in checks]
    trials += alone_trials(forecast)
    return [trial for trial in dict.fromkeys(trials) if trial not in tried]


def searches(forecast: Forecast, targets: Sequence[float]) -> list[Trial]:
    """The full searches that are worth their price on what is known now, those for unanswered targets first."""
    ordered = sorted(targets, key=lambda target: answer(forecast.space, forecast.outcomes, target) is not None)
    return [trial for target in ordered if (trial := _next_search(forecast, target))]


def answer(space: Space, outcomes: Sequence[Outcome], target: float) -> Outcome | None:
    """The full end-to-end measurement with the most throughput per GPU at this speed or better."""
    full = [each for each in outcomes if each.ok and not each.trial.isolated and each.trial.waves >= FULL_WAVES]
    within = [each for each in full if _keeps(space, each, target)]
    return max(within, key=lambda each: each.requests_per_s / each.trial.gpus(space), default=None)


def _keeps(space: Space, outcome: Outcome, target: float) -> bool:
    if outcome.trial.interactivity and outcome.trial.interactivity >= target:
        return True
    return outcome.median_tpot_ms <= 1000 / target and outcome.median_ttft_ms <= space.max_median_ttft_ms


def _next_search(forecast: Forecast, target: float) -> Trial | None:
    space = forecast.space
    searched = {each.trial for each in forecast.outcomes if each.trial.interactivity == target}
    if len(searched) >= SEARCHES:
        return None
    candidates = forecast.candidates(target)
    best = next((each for each in candidates if _search(forecast, each, target) not in searched), None)
    if best is None:
        return None
    if found := answer(space, forecast.outcomes, target):
        gain = best.match.per_gpu / _fair_per_gpu(forecast, found) - 1
        if gain < NOISE + price(space, best.match.gpus):
            return None
    return _search(forecast, best, target)


def _fair_per_gpu(forecast: Forecast, found: Outcome) -> float:
    """What an answer is worth beside a prediction. A search stops a little short, and the next one would too."""
    measured = found.requests_per_s / found.trial.gpus(forecast.space)
    predicted = forecast.predict(found.trial) if found.trial.interactivity else None
    if predicted is None:
        return measured
    return max(measured, min(predicted.per_gpu, SHORTFALL * measured))


def _search(forecast: Forecast, candidate: Candidate, target: float) -> Trial:
    decoding = candidate.batch * candidate.match.decode_workers
    return Trial(
        prefill=candidate.prefill,
        decode=candidate.decode,
        prefill_workers=candidate.match.prefill_workers,
        decode_workers=candidate.match.decode_workers,
        interactivity=target,
        max_batch=_batch_cap(forecast.space, candidate.decode, candidate.batch),
        expected_concurrency=_concurrency(forecast, candidate.prefill, decoding, candidate.match.requests_per_s),
    )


def _concurrency(forecast: Forecast, prefill: str, decoding: float, requests_per_s: float) -> int:
    """By Little's law, the streams that keep this many requests decoding if none has to queue for prefill."""
    return max(1, round(decoding + requests_per_s * forecast.estimates.prefill[prefill].unqueued_ms / 1000))


def _batch_cap(space: Space, decode: str, batch: float) -> int:
    cap: int = 2 ** math.ceil(math.log2(max(BATCH_HEADROOM * batch, 1)))
    return min(cap, space.max_batch.get(decode, cap))


def _could_lead(forecast: Forecast, role: Role, name: str) -> dict[float, Candidate]:
    """The targets at which a shape would lead if every doubt went its way, with its deployment there."""
    contests = {}
    for target in forecast.targets:
        hoped = forecast.best_with(role, name, target, hopeful=True)
        leader = forecast.leader(target)
        if hoped and (leader is None or hoped.merit > leader.merit * (1 + NOISE)):
            contests[target] = hoped
    return contests


def _is_worth(forecast: Forecast, trial: Trial, contests: dict[float, Candidate]) -> bool:
    """Whether what a check could gain, over all its targets, pays for it."""
    gain = 0.0
    for target, hoped in contests.items():
        leader = forecast.leader(target)
        gain += hoped.merit / leader.merit - 1 if leader else 1
    return gain > CHECK_ODDS * price(forecast.space, trial.gpus(forecast.space))


def _decode_checks(forecast: Forecast) -> Iterator[Check]:
    """One decode worker at the batch that it would have at each target, with enough prefill workers to feed it."""
    space = forecast.space
    searched = {each.trial.interactivity for each in forecast.outcomes}
    for name, timing in forecast.estimates.decode.items():
        if timing.jobs >= len(CHECK_WAVES) or _failures(forecast, "decode", name) >= 2:
            continue
        contests = _could_lead(forecast, "decode", name)
        if timing.checked:
            contests = {target: each for target, each in contests.items() if target not in searched}
        if not contests:
            continue
        prefill = contests[min(contests)].prefill
        worker = forecast.prefill_worker(prefill)
        curve = timing.end_to_end(forecast.estimates.typical_decode_slowdown)
        batches = [curve.largest_batch(1000 / target) or contests[target].batch for target in contests]
        rates = [forecast.estimates.decode_rate(batch, curve.at(batch)) for batch in batches]
        concurrencies = {_concurrency(forecast, prefill, *each) for each in zip(batches, rates, strict=True)}
        room = (space.max_gpus - space.decode[name]) // space.prefill[prefill]
        trial = Trial(
            prefill=prefill,
            decode=name,
            prefill_workers=min(math.ceil(max(rates) / worker.requests_per_s), room),
            decode_workers=1,
            waves=CHECK_WAVES[timing.jobs],
            concurrencies=tuple(sorted(concurrencies)),
            max_batch=_batch_cap(space, name, max(batches)),
        )
        if _is_worth(forecast, trial, contests):
            yield Check(trial, list(contests))


def _prefill_checks(forecast: Forecast) -> Iterator[Check]:
    """One prefill worker with a queue in front of it, and enough decode workers behind it to keep up."""
    overloaded = {each.trial.prefill for each in forecast.estimates.measured if each.trial.saturates_prefill}
    for name, timing in forecast.estimates.prefill.items():
        if timing.checked or name in overloaded:
            continue
        if _failures(forecast, "prefill", name) >= 2:
            continue
        contests = _could_lead(forecast, "prefill", name)
        # A lone prefill worker with time to spare does not show how fast it is, and need not.
        busy = [target for target, each in contests.items() if _prefill_use(forecast, each) > 0.7]
        trial = _saturating(forecast, name) if busy else None
        if trial and _is_worth(forecast, trial, contests):
            yield Check(trial, busy)


def _prefill_use(forecast: Forecast, candidate: Candidate) -> float:
    capacity = candidate.match.prefill_workers * forecast.prefill_worker(candidate.prefill).requests_per_s
    return candidate.match.requests_per_s / capacity


def _saturating(forecast: Forecast, prefill: str) -> Trial | None:
    """The smallest deployment in which one worker of this shape is the limit."""
    space = forecast.space
    rate = forecast.estimates.prefill[prefill].alone
    queued = rate * saturating_wait_ms(space, forecast.estimates.prefill[prefill].unqueued_ms) / 1000
    trials = []
    for decode, timing in forecast.estimates.decode.items():
        if forecast.has_failed(prefill, decode):
            continue
        curve = timing.end_to_end(forecast.estimates.typical_decode_slowdown)
        rates = {batch: forecast.estimates.decode_rate(batch, curve.at(batch)) for batch in curve.batches}
        workers = math.ceil(1.1 * rate / max(rates.values()))
        batch = next(batch for batch in curve.batches if workers * rates[batch] >= rate)
        decoding = rate * curve.at(batch) * forecast.estimates.output_tokens / 1000
        trials.append(
            Trial(
                prefill=prefill,
                decode=decode,
                prefill_workers=1,
                decode_workers=workers,
                waves=CHECK_WAVES[0],
                saturates_prefill=True,
                concurrencies=(math.ceil(decoding + queued),),
                max_batch=_batch_cap(space, decode, batch),
            )
        )
    fitting = [trial for trial in trials if trial.gpus(space) <= space.max_gpus]
    return min(fitting, key=lambda trial: (trial.gpus(space), trial.concurrencies), default=None)


def _failures(forecast: Forecast, role: Role, name: str) -> int:
    return sum(not each.ok and each.trial.shape(role) == name for each in forecast.outcomes)

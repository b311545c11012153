"""The deployments that the estimates favour for each target."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from srtslurm.tuning.estimates import Estimates
from srtslurm.tuning.matching import Match, WorkerRate, match, matches
from srtslurm.tuning.records import Outcome, Role, Space, Trial

PRICE = 0.04  # the gain in throughput per GPU that is worth one job on all of `max_gpus`
DOUBT = 0.03  # how far off a short measurement may be
TARGET_SHARES = (0.25, 0.4, 0.6, 0.75)  # of the fastest that one user is served, when no targets are given


@dataclass(frozen=True)
class Candidate:
    """A deployment, as it should run at one target."""

    prefill: str
    decode: str
    match: Match
    batch: float  # of each decode worker, at the target's speed
    merit: float  # requests a second per GPU, less the price of its size

    def shape(self, role: Role) -> str:
        return self.prefill if role == "prefill" else self.decode


def price(space: Space, gpus: float) -> float:
    """The relative gain that pays for a job of this size."""
    return PRICE * gpus / space.max_gpus


class Forecast:
    def __init__(self, space: Space, outcomes: Sequence[Outcome]) -> None:
        self.space = space
        self.outcomes = outcomes
        self.estimates = Estimates(space, outcomes)
        self._failed = [each.trial for each in outcomes if not each.ok and not each.trial.isolated]
        self._candidates = functools.cache(self._list_candidates)

    @functools.cached_property
    def targets(self) -> list[float]:
        """Those that were asked for, or else a spread. It rests on the narrowest shapes that ran, so it never moves."""
        if self.space.interactivity:
            return sorted(set(self.space.interactivity))
        ran = [(name, self.space.decode[name]) for name in self.estimates.decode]
        narrowest = [name for name, gpus in ran if gpus == min(gpus for _, gpus in ran)]
        if not narrowest:
            return []
        fastest = max(1000 / self.estimates.decode[name].alone.tpot_ms[0] for name in narrowest)
        return sorted({float(f"{share * fastest:.2g}") for share in TARGET_SHARES})

    def candidates(self, target: float, hopeful: Role | None = None) -> list[Candidate]:
        """The best first. Shapes of the `hopeful` role are given the benefit of every doubt."""
        return self._candidates(target, hopeful)

    def leader(self, target: float) -> Candidate | None:
        return next(iter(self.candidates(target)), None)

    def best_with(self, role: Role, name: str, target: float, *, hopeful: bool = False) -> Candidate | None:
        """The best deployment that has this shape."""
        ranked = self.candidates(target, role if hopeful else None)
        return next((each for each in ranked if each.shape(role) == name), None)

    def predict(self, trial: Trial) -> Match | None:
        """What a search should find, or None if its shapes should miss its target."""
        assert trial.prefill and trial.decode and trial.interactivity
        if trial.prefill not in self.estimates.prefill or trial.decode not in self.estimates.decode:
            return None
        _, decode = self._decode_worker(trial.decode, trial.interactivity, hopeful=False)
        found = match(self.prefill_worker(trial.prefill), decode, trial.prefill_workers, trial.decode_workers)
        return found if found.requests_per_s else None

    def prefill_worker(self, name: str, *, hopeful: bool = False) -> WorkerRate:
        slowdown = 1 - DOUBT if hopeful else self.estimates.typical_prefill_slowdown
        return WorkerRate(self.space.prefill[name], self.estimates.prefill[name].end_to_end(slowdown))

    def has_failed(self, prefill: str, decode: str, target: float | None = None) -> bool:
        """Whether these shapes have failed together: at fixed concurrencies, or in a search for this speed or less."""
        for trial in self._failed:
            if (trial.prefill, trial.decode) != (prefill, decode):
                continue
            if trial.interactivity is None or (target and trial.interactivity <= target and not self._ran(trial)):
                return True
        return False

    def _ran(self, failed: Trial) -> bool:
        """Whether the same shapes have kept that speed in another job, so that they are not to blame."""
        assert failed.interactivity
        return any(
            (each.trial.prefill, each.trial.decode) == (failed.prefill, failed.decode)
            and each.median_tpot_ms <= 1000 / failed.interactivity
            and each.median_ttft_ms <= self.space.max_median_ttft_ms
            for each in self.estimates.measured
        )

    def _decode_worker(self, name: str, target: float, hopeful: bool) -> tuple[float, WorkerRate]:
        """A worker's batch at the target's speed, and its rate there. Both are 0 if it is never that fast."""
        slowdown = 1.0 if hopeful else self.estimates.typical_decode_slowdown
        timing = self.estimates.decode[name]
        curve = timing.end_to_end(slowdown)
        luck = 1 - DOUBT if hopeful else 1.0
        batch = curve.largest_batch(1000 / target / luck) or 0
        return batch, WorkerRate(self.space.decode[name], self.estimates.decode_rate(batch, luck * curve.at(batch)))

    def _list_candidates(self, target: float, hopeful: Role | None) -> list[Candidate]:
        found = [each for decode in self.estimates.decode for each in self._with_decode(decode, target, hopeful)]
        return sorted(found, key=lambda each: each.merit, reverse=True)

    def _with_decode(self, decode: str, target: float, hopeful: Role | None) -> Iterator[Candidate]:
        batch, decode_worker = self._decode_worker(decode, target, hopeful == "decode")
        for prefill in self.estimates.prefill:
            prefill_worker = self.prefill_worker(prefill, hopeful=hopeful == "prefill")
            if not (batch and prefill_worker.requests_per_s) or self.has_failed(prefill, decode, target):
                continue
            for found in matches(prefill_worker, decode_worker, self.space.max_gpus):
                yield Candidate(prefill, decode, found, batch, found.per_gpu * (1 - price(self.space, found.gpus)))

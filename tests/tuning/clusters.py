"""Made-up clusters for the search to run on. They follow other laws than the search assumes."""

import itertools
import math
import random
from dataclasses import dataclass

from srtslurm.tuning import Outcome, Space, Trial, propose

OUTPUT_TOKENS = 800
STARTUP_S = 900


@dataclass(frozen=True)
class Decoder:
    gpus: int
    idle_ms: float
    ms_per_request: float
    most: int
    slowdown: float  # end to end, at a full batch; at a small one it is half as much

    def tpot_ms(self, batch, alone):
        own = self.idle_ms + self.ms_per_request * batch + math.log1p(batch / self.gpus)
        return own if alone else own * (1 + self.slowdown * (1 + batch / self.most) / 2)


@dataclass(frozen=True)
class Prefiller:
    gpus: int
    requests_per_s: float
    slowdown: float


class Cluster:
    def __init__(self, seed, wide_pays=False, broken=(), **space):
        chance = self.chance = random.Random(seed)
        self.broken = set(broken)
        self.gpu_hours = 0.0
        self.prefill = {
            f"p{number}": Prefiller(gpus, gpus * chance.uniform(1.5, 3), chance.uniform(0, 0.25))
            for number, gpus in enumerate((2, 4, 4))
        }
        self.decode = {}
        for number, gpus in enumerate((4, 4, 8, 16, 32)):
            efficiency = (gpus / 4) ** (0.5 if wide_pays else -0.6) * chance.uniform(0.8, 1.2)
            idle_ms = chance.uniform(5, 8) + math.log2(gpus)
            slowdown = chance.uniform(0, 0.3)
            self.decode[f"d{number}"] = Decoder(gpus, idle_ms, 1 / gpus / efficiency, 128 * gpus, slowdown)
        self.space = Space(
            **{"isl": 8192, "osl": 1024, "max_gpus": 64, "gpus_per_node": 4, "max_median_ttft_ms": 4000}
            | {"interactivity": [25, 45, 70]}
            | space,
            prefill={name: shape.gpus for name, shape in self.prefill.items()},
            decode={name: shape.gpus for name, shape in self.decode.items()},
        )

    def at_batch(self, trial, batch):
        """The outcome in which each decode worker holds this batch, or None if prefill cannot feed that."""
        tpot_ms = self.decode[trial.decode].tpot_ms(batch, trial.isolated)
        rate = 1000 * batch * trial.decode_workers / (tpot_ms * OUTPUT_TOKENS)
        ttft_s = 0
        if trial.prefill:
            shape = self.prefill[trial.prefill]
            use = rate * (1 + shape.slowdown) / (shape.requests_per_s * trial.prefill_workers)
            if use >= 1:
                return None
            ttft_s = 1 / shape.requests_per_s / (1 - use**3)
        figures = {"requests_per_s": rate, "median_tpot_ms": tpot_ms, "median_ttft_ms": 1000 * ttft_s}
        return Outcome(trial=trial, ok=True, concurrency=batch * trial.decode_workers + rate * ttft_s, **figures)

    def highest(self, trial, allowed):
        low = 0
        high = min(self.decode[trial.decode].most, trial.max_batch or math.inf)
        for _ in range(16):
            middle = (low + high) / 2
            outcome = self.at_batch(trial, middle)
            if outcome and allowed(outcome):
                low = middle
            else:
                high = middle
        return self.at_batch(trial, low) if low else None

    def search(self, trial):
        def allowed(outcome):
            fast = outcome.median_tpot_ms <= 1000 / trial.interactivity
            return fast and outcome.median_ttft_ms <= self.space.max_median_ttft_ms

        return self.highest(trial, allowed)

    def measure(self, trial, concurrency):
        if trial.decode:
            held = self.highest(trial, lambda outcome: outcome.concurrency <= concurrency)
            rate = held.requests_per_s
            tpot_ms = held.median_tpot_ms
            ttft_ms = held.median_ttft_ms + 1000 * (concurrency - held.concurrency) / rate
        else:
            rate = self.prefill[trial.prefill].requests_per_s * concurrency / (concurrency + 0.2)
            tpot_ms = 0
            ttft_ms = 1000 * concurrency / rate
        noise = self.chance.gauss(1, 0.015)
        figures = {"requests_per_s": rate / noise, "median_tpot_ms": tpot_ms * noise, "median_ttft_ms": ttft_ms}
        return Outcome(trial=trial, ok=True, concurrency=concurrency, **figures)

    def run(self, trial):
        assert 0 < trial.gpus(self.space) <= self.space.max_gpus
        self.gpu_hours += trial.gpus(self.space) * STARTUP_S / 3600
        if self.broken & {trial.prefill, trial.decode, (trial.prefill, trial.decode)}:
            found = []
        elif trial.interactivity:
            found = list(filter(None, [self.search(trial)]))
        else:
            found = [self.measure(trial, concurrency) for concurrency in trial.concurrencies]
        return found or [Outcome(trial=trial, ok=False)]

    def tune(self):
        outcomes = []
        self.rounds = 0
        while trials := propose(self.space, outcomes):
            self.rounds += 1
            assert self.rounds < 25 and not {each.trial for each in outcomes} & set(trials)
            outcomes += [outcome for trial in trials for outcome in self.run(trial)]
        return outcomes

    def best_per_gpu(self, target):
        """By trying every deployment."""
        best = 0
        for prefill, decode in itertools.product(self.prefill.keys() - self.broken, self.decode.keys() - self.broken):
            if (prefill, decode) in self.broken:
                continue
            for decodes in range(1, self.space.max_gpus // self.space.decode[decode] + 1):
                for prefills in itertools.count(1):
                    counts = {"prefill_workers": prefills, "decode_workers": decodes}
                    trial = Trial(prefill=prefill, decode=decode, interactivity=target, **counts)
                    found = trial.gpus(self.space) <= self.space.max_gpus and self.search(trial)
                    if not found:
                        break
                    best = max(best, found.requests_per_s / trial.gpus(self.space))
                    if found.median_ttft_ms < 0.9 * self.space.max_median_ttft_ms:
                        break  # prefill is no longer the limit
        return best

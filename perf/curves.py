"""Made-up deployments with known limits, for judging the SLO search. The tests use them too."""

import math
import random
from dataclasses import dataclass

from srtslurm.loadgen import search

SHAPES = ("linear", "concave", "convex", "saturating", "cap known", "cap unknown", "step at cap", "hidden step")
# The limit falls on a jump that nothing foretells, so a probe tells only which side of it it is on.
BLIND = "limit on a hidden step"


@dataclass(frozen=True)
class Case:
    shape: str
    scale: float  # the concurrency at which TPOT has doubled, or the curve bends
    power: float
    bound: int
    osl: int

    @property
    def capacity(self):
        return round(self.scale) if self.shape in ("cap known", "step at cap") else None

    def figures(self, concurrency):
        capped = "cap" in self.shape
        batch = min(concurrency, round(self.scale)) if capped else concurrency
        load = batch / self.scale
        tpot = 8 * (1 + load**self.power)
        if self.shape == "saturating":  # as a queue near its service rate
            tpot = 8 / (1 - 0.98 * concurrency / self.bound)
        if "hidden step" in self.shape and load > 1:  # as past the largest CUDA graph
            tpot *= 1.5
        queued = (concurrency - batch) / batch * tpot * self.osl
        ttft = 150 * (1 + load) + queued
        tail = 2 * ttft + (tpot * self.osl if self.shape == "step at cap" and queued else 0)
        return {
            "median_tpot_ms": tpot,
            "mean_ttft_ms": ttft,
            "p99_ttft_ms": tail,
            "mean_e2el_ms": ttft + tpot * self.osl,
        }


def draw(shape, seed):
    """A case, limits on it, and the highest concurrency that meets them."""
    rng = random.Random(f"{shape}{seed}")
    bound = rng.choice([64, 256, 1000, 4096, 16384])
    aim = max(2, round(bound * math.exp(rng.uniform(math.log(0.02), math.log(0.95)))))
    power = {"concave": rng.uniform(0.5, 0.8), "convex": rng.uniform(1.5, 2.5)}.get(shape, 1)
    case = Case(shape, max(1, aim * 2 ** rng.uniform(-1.5, 1)), power, bound, rng.choice([128, 1024]))
    if shape == "saturating":  # elsewhere this curve is too flat for any measurement to place a limit on it
        aim = round(bound * rng.uniform(0.4, 0.95))
    names = ["p99_ttft_ms"] if "cap" in shape else ["median_tpot_ms"]
    limits = {name: case.figures(aim)[name] * 1.001 for name in names}
    if "cap" in shape and rng.random() < 0.5:  # a round figure somewhere up the cliff
        limits["p99_ttft_ms"] = case.figures(round(case.scale))["p99_ttft_ms"] * rng.uniform(1.2, 4)
    if shape == BLIND:
        limits["median_tpot_ms"] = 16 * rng.uniform(1.02, 1.48)
    if shape != "saturating" and rng.random() < 0.3:  # a second limit, which may be the tighter
        other = "median_tpot_ms" if "cap" in shape else "p99_ttft_ms"
        limits[other] = case.figures(math.ceil(aim * rng.uniform(0.7, 2)))[other] * 1.03
    fits = lambda c: search.meets(case.figures(c) | {"status": "ok"}, limits)  # noqa: E731
    low, high = 0, bound + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return case, limits, low


def run_search(case, limits, noise=0.0, seed=0):
    """The probes, in order. Each figure is off by `noise` (one standard deviation)."""
    rng, probes = random.Random(seed), {}
    while concurrency := search.next_probe(probes, limits, case.bound, case.capacity):
        assert concurrency not in probes and 1 <= concurrency <= case.bound
        figures = {name: value * rng.gauss(1, noise) for name, value in case.figures(concurrency).items()}
        probes[concurrency] = figures | {"status": "ok", "max_concurrency": concurrency}
    return probes


def doubling_and_bisecting(true_limit, bound):
    """How many measurements the usual method takes to the same resolution."""
    low, high, count = 0, None, 0
    while low < bound and (high is None or high - 1 > low * search.RESOLUTION):
        probe = min(max(1, 2 * low), bound) if high is None else (low + high) // 2
        low, high = (probe, high) if probe <= true_limit else (low, probe)
        count += 1
    return count

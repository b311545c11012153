"""The pure search, on made-up clusters and on published figures."""

import csv
import random
import re
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest

from srtslurm.tuning import Outcome, Trial, propose
from srtslurm.tuning.alone import why_not_tried
from srtslurm.tuning.budget import Budget, book_round
from srtslurm.tuning.estimates import curve_of
from srtslurm.tuning.forecast import Forecast
from srtslurm.tuning.matching import WorkerRate, match, matches
from srtslurm.tuning.search import answer
from tests.tuning.clusters import STARTUP_S, Cluster


def shortfalls(cluster, outcomes):
    found = {target: answer(cluster.space, outcomes, target) for target in cluster.space.interactivity}
    return [
        1 - best.requests_per_s / best.trial.gpus(cluster.space) / cluster.best_per_gpu(target)
        for target, best in found.items()
    ]


def test_rate_matching_offers_the_best_deployment():
    chance = random.Random(0)
    for _ in range(200):
        prefill = WorkerRate(chance.choice([1, 2, 4, 8]), chance.uniform(0.5, 30))
        decode = WorkerRate(chance.choice([2, 4, 16]), chance.uniform(0.5, 30))
        every = [match(prefill, decode, p, d) for p in range(1, 33) for d in range(1, 17)]
        best = max(each.per_gpu for each in every if each.gpus <= 32)
        offered = list(matches(prefill, decode, 32))
        assert max(each.per_gpu for each in offered) == pytest.approx(best)
        assert all(each.gpus <= 32 for each in offered)


@pytest.mark.parametrize("wide_pays", [False, True])
def test_the_search_comes_close_to_trying_everything(wide_pays):
    gaps = []
    for seed in range(4):
        cluster = Cluster(seed, wide_pays)
        outcomes = cluster.tune()
        gaps += shortfalls(cluster, outcomes)
        tried = {each.trial.decode for each in outcomes}
        assert "d3" in tried
        if not wide_pays:
            assert "d4" not in tried and why_not_tried(Forecast(cluster.space, outcomes), "decode", "d4")
    assert statistics.fmean(gaps) <= 0.03 and statistics.fmean(gap <= 0.05 for gap in gaps) >= 0.85


def test_shapes_and_pairs_that_fail_are_dropped():
    for seed, broken in enumerate([["d0", "p0"], ["d0", "d1", "d2"], [("p0", "d0"), ("p1", "d0"), ("p0", "d1")]]):
        cluster = Cluster(seed, broken=broken, interactivity=[25, 45])
        outcomes = cluster.tune()
        assert max(shortfalls(cluster, outcomes)) < 0.12
        for name in broken:
            assert sum(name in (each.trial.prefill, each.trial.decode) for each in outcomes) <= 1


def test_the_search_ends_whatever_fails():
    for seed in range(25):
        chance = random.Random(seed)
        cluster = Cluster(seed, max_gpus=chance.choice([6, 12, 24, 64]), max_median_ttft_ms=chance.choice([50, 4000]))
        cluster.space = replace(cluster.space, interactivity=chance.choice([(), [5], [40, 5000]]))
        run = cluster.run
        cluster.run = lambda trial, run=run, chance=chance: (
            run(trial) if chance.random() > 0.3 else [Outcome(trial=trial, ok=False)]
        )
        outcomes = cluster.tune()
        assert propose(cluster.space, outcomes) == []


def test_nothing_is_spent_on_decode_when_no_prefill_shape_works():
    cluster = Cluster(0, broken=["p0", "p1", "p2"])
    cluster.tune()
    assert cluster.rounds == 1


def test_default_targets_are_spread_over_what_proves_possible_and_then_stay():
    cluster = Cluster(0, interactivity=())
    first = [outcome for trial in propose(cluster.space, []) for outcome in cluster.run(trial)]
    targets = Forecast(cluster.space, first).targets
    cluster.chance.seed(0)
    outcomes = Cluster(0, interactivity=()).tune()
    assert len(targets) == 4 and Forecast(cluster.space, outcomes).targets == targets
    assert all(answer(cluster.space, outcomes, target) for target in targets)


def test_a_shape_s_own_batch_cap_is_never_exceeded():
    cluster = Cluster(0, max_batch=dict.fromkeys(("d0", "d1", "d2", "d3", "d4"), 48))
    assert max(each.trial.max_batch or 0 for each in cluster.tune()) == 48


@pytest.mark.parametrize("gpu_hours", [25, 40, 80, 400])
@pytest.mark.parametrize("use_whole_limit", [False, True])
def test_no_round_can_exceed_the_budget(gpu_hours, use_whole_limit):
    cluster = Cluster(1)
    budget = Budget(gpu_hours=gpu_hours, time_limit_s=3600, overrun_s=60)
    outcomes = []

    def held(trial):
        return trial.gpus(cluster.space)

    while bookings := book_round(cluster.space, outcomes, budget, held):
        most = sum(held(each.trial) * (each.time_limit_s + 60) for each in bookings) / 3600
        assert budget.spent_gpu_hours + most <= gpu_hours
        assert all(STARTUP_S < each.time_limit_s <= 3600 for each in bookings)
        outcomes += [outcome for each in bookings for outcome in cluster.run(each.trial)]
        spent = budget.spent_gpu_hours + most if use_whole_limit else cluster.gpu_hours
        budget = replace(budget, spent_gpu_hours=spent, startup_s=STARTUP_S)
    if not use_whole_limit and gpu_hours >= 40:
        assert all(answer(cluster.space, outcomes, target) for target in cluster.space.interactivity)


@pytest.mark.slow
def test_the_score_on_aiconfigurator_s_tables(shared):
    tables = sorted((shared / "corpus/timing-tables").glob("*.csv"))
    printed = subprocess.check_output([sys.executable, shared / "tools/score-tuning", *tables], text=True)
    shortfall, _, _, close, saving = map(float, re.findall(r"[\d.]+", printed.splitlines()[-1]))
    assert shortfall <= 3 and close >= 85 and saving >= 8


def published_outcome(row):
    tokens = float(row["total_tokens_per_s_per_gpu"] or 0) / 9216 or float(row["output_tokens_per_s_per_gpu"]) / 1024
    workers = {role: int(row[role]) for role in ("prefill_workers", "decode_workers")}
    return Outcome(
        trial=Trial(prefill=row["prefill_shape"], decode=row["decode_shape"], **workers),
        ok=True,
        concurrency=int(row["concurrency"]),
        requests_per_s=tokens * int(row["gpus"]) / 0.9,
        median_tpot_ms=float(row["tpot_ms"]),
        median_ttft_ms=float(row["ttft_ms"]),
    )


def test_rate_matching_predicts_nvidia_s_points_from_the_others(shared):
    """With -s, it prints the figures that docs/tuning.md gives."""
    with (shared / "corpus/measured/nvidia_dsv4pro_8k1k_frontiers.csv").open() as file:
        points = [(row["hardware"], row["mtp"], published_outcome(row)) for row in csv.DictReader(file)]
    errors = []
    extra_prefills = []
    for hardware, mtp, left_out in points:
        trial = left_out.trial
        others = [(kind, each) for gpu, kind, each in points if gpu == hardware and each is not left_out]
        alike = [each for kind, each in others if kind == mtp and each.trial.decode == trial.decode]
        curve = curve_of(alike)
        if not (alike and min(curve.tpot_ms) <= left_out.median_tpot_ms <= max(curve.tpot_ms)):
            continue  # the search never extrapolates
        steps = statistics.median(each.decoding / each.requests_per_s / each.median_tpot_ms for each in alike)
        batch = curve.largest_batch(left_out.median_tpot_ms)
        decode = WorkerRate(int(trial.decode[3:]), batch / curve.at(batch) / steps)
        most = max(each.requests_per_s / each.trial.prefill_workers for _, each in others)
        prefill = WorkerRate(int(trial.prefill[3:]), most)
        predicted = match(prefill, decode, trial.prefill_workers, trial.decode_workers)
        errors.append(abs(predicted.requests_per_s / left_out.requests_per_s - 1))
        options = [each for each in matches(prefill, decode, 72) if each.decode_workers == trial.decode_workers]
        extra_prefills.append(max(options, key=lambda each: each.per_gpu).prefill_workers - trial.prefill_workers)
    print(len(errors), "points; errors", sorted(round(each, 3) for each in errors), sorted(extra_prefills))
    assert len(points) == 40 and len(errors) == 23
    assert statistics.median(errors) < 0.1
    assert statistics.fmean(abs(each) <= 1 for each in extra_prefills) >= 0.9

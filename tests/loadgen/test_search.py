import random

import pytest

from perf import curves
from srtslurm.loadgen import search
from srtslurm.loadgen.session import Session
from srtslurm.rundir.control import Assignment
from srtslurm.rundir.files import read_json

LIMIT = {"median_tpot_ms": 20}


def run(tpot_ms, bound, capacity=None):
    """Search a curve that is None where requests fail."""
    probes = {}
    while concurrency := search.next_probe(probes, LIMIT, bound, capacity):
        assert concurrency not in probes and 1 <= concurrency <= bound
        value = tpot_ms(concurrency)
        probes[concurrency] = {"status": "ok" if value else "failed_requests", "max_concurrency": concurrency}
        probes[concurrency] |= {"median_tpot_ms": value, "mean_ttft_ms": 100, "mean_e2el_ms": 5000}
    return search.answer(probes, LIMIT), len(probes)


@pytest.mark.parametrize("shape", curves.SHAPES)
def test_the_answer_is_within_five_percent_in_about_six_probes(shape):
    counts = []
    for seed in range(100):
        case, limits, true_limit = curves.draw(shape, seed)
        probes = curves.run_search(case, limits)
        assert 0.95 * true_limit <= (search.answer(probes, limits) or 0) <= true_limit
        counts.append(len(probes))
    assert sum(count <= 6 for count in counts) >= 95


@pytest.mark.parametrize("bound", [1, 2, 100, 16384])
@pytest.mark.parametrize("capacity", [None, 64, 10**6])
def test_limits_that_nothing_or_everything_meets(bound, capacity):
    for tpot_ms, expected in ((lambda c: 21 + c / 1000, None), (lambda c: 20.1, None), (lambda c: 19.9, bound)):
        found, count = run(tpot_ms, bound, capacity)
        assert found == expected and count <= 6


def test_failed_probes_count_as_misses():
    found, count = run(lambda c: 10 if c <= 300 else None, 4096)
    assert 285 <= found <= 300 and count <= 10


def test_a_plateau_at_the_limit_or_sheer_noise_cannot_keep_it_going():
    assert run(lambda c: 20.01 if c > 50 else 10, 16384)[1] <= 16
    assert run(lambda c: 19.99 if c < 9000 else 500, 16384)[1] <= 16
    for seed in range(300):
        rng = random.Random(seed)
        assert run(lambda c: rng.choice([None, *[rng.gauss(20, 2)] * 9]), 16384, rng.choice([None, 500]))[1] <= 21  # noqa: B023


def test_a_prediction_is_probed_first():
    assert search.next_probe({}, LIMIT, 1000, capacity=256, first=90) == 90
    assert search.next_probe({}, LIMIT, 50, first=90) == 50


def test_interactivity_is_a_floor():
    result = {"status": "ok", "median_tpot_ms": 20}
    assert search.meets(result, {"interactivity": 50}) and not search.meets(result, {"interactivity": 51})


def test_every_probe_is_a_row_and_a_resumed_search_reuses_them(server, load, tmp_path):
    wanted = load(concurrencies=[16], slo={"p99_ttft_ms": 60_000}, length_check=False)
    first = Session(wanted).run()
    rows = [read_json(path) for path in tmp_path.glob("out/results_*.json")]
    assert set(first) == {row["max_concurrency"] for row in rows if row["search"] and row["slo_met"]} == {4, 16}
    server.requests.clear()
    assignment = Assignment((), (str(tmp_path / "out/results_concurrency_4.json"),))
    assert Session(wanted, assignment=assignment).run()[4] == first[4]
    assert len(server.requests) == 20

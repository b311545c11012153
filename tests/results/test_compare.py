import json

import numpy as np
import pandas as pd
import pytest

from srtslurm import compare, load_results
from srtslurm.errors import UserError
from srtslurm.results.intervals import BLOCKS, _by_block, student
from tests.results.builders import Run, client_result, close_search, write

FLAG = "roles.decode.args.max-running-requests"


def test_the_real_regression_is_called(corpus, cli):
    good, bad = corpus / "rollups/good-pr-container-15908", corpus / "rollups/nightly-a749-15902"
    assert "-29.2%  REGRESSION" in cli("compare", good, bad, status=1).stdout
    assert compare(good, good).passed
    assert list(compare(bad, good).changes["verdict"]) == ["better", "better", "traded"]


def test_points_match_by_deployment_and_differences_are_listed(run, other, invoke):
    for index, (cap, speed) in enumerate([(32, 1), (64, 2)]):
        run.point(index, speed=speed, deployment={FLAG: cap}, state={"provenance": {"versions": {"sglang": "1"}}})
    for index, (cap, speed) in enumerate([(64, 2), (32, 1)]):
        found = {"provenance": {"versions": {"sglang": "2"}, "nodes": ["n9"]}}
        other.point(index, speed=speed, deployment={FLAG: cap, "new-flag": True}, image="engine:2", state=found)
    comparison = compare(run, other)
    assert comparison.passed and set(comparison.changes["change"]) == {0}
    assert sorted(comparison.differences[["setting", "candidate"]].to_numpy().tolist()) == [
        ["image", "engine:2"],
        ["new-flag", "true"],
        ["versions.sglang", "2"],
    ]
    assert "image: engine:1 -> engine:2" in invoke("compare", run, other).stdout


def test_what_is_absent_failed_or_under_another_load_is_missing(run, other, invoke):
    for index in range(3):
        run.point(index, decodes=index + 1)
    run.point(3, decodes=9, measured=[], status="failed")
    other.point(0, decodes=1, measured=[4], status="timeout")
    other.point(1, decodes=2, load={"isl": 1024})
    found = json.loads(invoke("compare", run, other, "--format", "json", status=1).stdout)
    assert [row["status"] for row in found["missing"]] == ["timeout"] + ["absent"] * 4
    assert len(found["unmatched"]) == 2 and not found["passed"]


def test_bare_files_of_different_lengths_are_not_matched(tmp_path):
    long = write(tmp_path / "a/result.json", client_result(4))
    short = write(tmp_path / "b/result.json", client_result(4, total_input_tokens=40_000))
    assert len(compare(long, short).missing) == 1 and compare(long, long).passed


def test_thresholds_and_chosen_metrics(run, other, invoke):
    run.point()
    other.point(speed=0.93)
    invoke("compare", run, other, status=1)
    invoke("compare", run, other, "--threshold", "10%")
    invoke("compare", run, other, "--metric", "p99_ttft_ms=20", "--metric", "tput_per_gpu=8")
    invoke("compare", run, other, "--threshold", "lots", status=2)
    with pytest.raises(UserError, match="did you mean tput_per_gpu"):
        compare(run, other, metrics={"tput_gpu": 0.1})


def test_simulated_against_real_and_an_empty_baseline_are_refused(run, other, tmp_path):
    simulated = Run(tmp_path / "simulated", simulated=True)
    simulated.point()
    run.point()
    other.point(status="pending")
    with pytest.raises(UserError, match="simulated"):
        compare(run, simulated)
    with pytest.raises(UserError, match="no valid measurement"):
        compare(other, run)


def test_searches_compare_by_their_answers(run, other):
    for each, probes in ((run, (8, 64, 128)), (other, (10, 32, 50))):
        point = each.point(planned=[])
        for concurrency in probes:
            each.measure(point, concurrency, search=True, slo_met=concurrency < probes[-1])
        close_search(point)
    comparison = compare(run, other)
    assert comparison.missing.empty and list(comparison.regressions["concurrency"]) == [32]


def noisy(run, rng, level, spread):
    point = run.point(planned=range(1, 9), measured=[])
    for concurrency in range(1, 9):
        waves = np.repeat(rng.normal(level, spread, 20), 10)  # neighbours are alike
        run.measure_requests(point, concurrency, waves + rng.normal(0, 0.1, 200))
    return load_results(run)


def test_noise_past_the_threshold_is_no_alarm_but_a_real_change_is(tmp_path):
    rng = np.random.default_rng(3)
    frames = [noisy(Run(tmp_path / str(number)), rng, 20, 4) for number in range(6)]
    comparisons = [compare(frames[0], frame) for frame in frames[1:]]
    assert all(each.passed for each in comparisons)
    assert any((each.changes["verdict"] == "noise").any() for each in comparisons)
    changes = compare(noisy(Run(tmp_path / "a"), rng, 20, 0.5), noisy(Run(tmp_path / "b"), rng, 22, 0.5)).changes
    slower = changes[changes["metric"] == "median_tpot_ms"]
    assert set(slower["verdict"]) == {"regression"} and (slower["low"] < 0.1).all() and (slower["high"] > 0.1).all()


def test_a_ramp_up_that_both_runs_share_hides_no_regression(run, other):
    tpot_ms = np.r_[np.full(100, 60.0), np.full(100, 10.0)]
    run.measure_requests(run.point(planned=[8]), 8, tpot_ms)
    other.measure_requests(other.point(planned=[8]), 8, 1.1 * tpot_ms)
    assert "tput_per_gpu" in set(compare(run, other).regressions["metric"])


@pytest.mark.parametrize("slowed", [slice(100, 120), slice(100, None)], ids=["a stall", "from half-way"])
def test_an_uneven_slowdown_does_not_excuse_itself(run, other, slowed):
    before, after = np.random.default_rng(1).normal(20, 0.5, (2, 200))
    after[slowed] *= 3
    run.measure_requests(run.point(planned=[8]), 8, before)
    other.measure_requests(other.point(planned=[8]), 8, after)
    assert "tput_per_gpu" in set(compare(run, other).regressions["metric"])


def test_neither_a_large_sweep_nor_a_rare_late_timer_widens_an_interval(run, other):
    rng = np.random.default_rng(2)
    for each, level in ((run, 20), (other, 22)):
        point = each.point(planned=range(1, 21), measured=[])
        for concurrency in range(1, 21):
            lag = {"loop_lag_mean_ms": 1, "loop_lag_p99_ms": 30, "median_ttft_ms": 10 * level}
            each.measure_requests(point, concurrency, rng.normal(level, 0.5, 200), **lag)
    changes = compare(run, other).changes
    assert set(changes["verdict"]) == {"regression"} and (changes["high"] - changes["low"]).max() < 0.04


@pytest.mark.parametrize(("lag_ms", "flags", "passed"), [(9, {}, True), (0.3, {}, False), (9, {FLAG: 1}, False)])
def test_a_starved_simulator_is_no_alarm_unless_settings_differ(tmp_path, lag_ms, flags, passed):
    first, second = Run(tmp_path / "a", simulated=True), Run(tmp_path / "b", simulated=True)
    first.point(planned=[4])
    second.measure(second.point(planned=[4], deployment=flags), 4, speed=0.7, loop_lag_mean_ms=lag_ms)
    assert compare(first, second).passed == passed


def test_students_t_against_tables():
    assert [student(level, 5) for level in (0.975, 0.995, 0.9995)] == pytest.approx([2.571, 4.032, 6.869], rel=0.001)


def test_markdown_keeps_a_name_as_text(run, other, invoke):
    run.point()
    other.point(speed=0.5, name="a|b <img> [x](y) @team")
    text = invoke("compare", run, other, "--format", "markdown", status=1).stdout
    assert text.startswith("### FAILED") and "| a\\|b \\<img\\> \\[x\\](y) @\u200bteam |" in text


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("stat", "share"), [("mean", None), ("median", 0.5), ("p99.9", 0.999)])
def test_blocks_have_the_figures_that_pandas_gives(seed, stat, share):
    rng = np.random.default_rng(seed)
    values = rng.exponential(20, rng.integers(100, 400))
    values[rng.random(len(values)) < 0.1] = np.nan  # failed requests
    blocks = pd.Series(values).groupby(np.arange(len(values)) * BLOCKS // len(values))
    found = _by_block({"e2el_ms": values}, f"{stat}_e2el_ms")
    assert found == pytest.approx((blocks.quantile(share) if share else blocks.mean()).to_numpy())

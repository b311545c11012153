"""Repeats: their mean and spread in tables and frontiers, and on either side of a comparison."""

import json

import pytest

from srtslurm import best_under_slo, compare, inferencex_records, load_results, pareto
from srtslurm.errors import UserError
from srtslurm.results import pool_repeats
from tests.results.builders import Run, client_result, close_search, record, write

FLAG = "decode.max-running-requests"


def repeated(run, speeds, index=0, **changes):
    for repeat, speed in enumerate(speeds):
        run.point(index, [7], speed=speed, repeat=repeat, **changes)
    return run


def nights(folder, speeds, **changes):
    return [repeated(Run(folder / f"night-{number}"), [speed], **changes) for number, speed in enumerate(speeds)]


def test_repeats_have_a_row_each_and_the_table_shows_their_mean_and_spread(run, invoke):
    repeated(run, [0.9, 1, 1.1])
    run.point(0, [7], measured=[], status="failed", repeat=3)
    assert list(load_results(run)["repeat"]) == [0, 1, 2, 3]
    pooled = pool_repeats(run)
    assert list(pooled["repeats"]) == [3, 0] and list(pooled["status"]) == ["ok", "failed"]
    figures = pooled.iloc[0][["interactivity", "interactivity_std", "interactivity_min", "interactivity_max"]]
    assert list(figures) == pytest.approx([1000 / 11, 100 / 11, 900 / 11, 1100 / 11])
    text = invoke("results", run, status=1, columns=160).stdout
    assert "90.9 ±10.0%" in text and "ok, mean of 3" in text
    [exported] = inferencex_records(run)
    assert exported["tput_per_gpu"] == pytest.approx(pooled["tput_per_gpu"].iloc[0])


def test_one_lucky_repeat_wins_nothing(run):
    repeated(run, [1.5, 0.7, 0.7], index=0)
    repeated(run, [1, 1, 1], index=1)
    assert list(pareto(run).index) == list(best_under_slo(run).index) == [("lowlat", 1, 7)]
    assert best_under_slo(run, interactivity=100).empty


def test_an_export_of_winners_does_not_stop_a_runs_repeats_from_being_pooled(run, other, invoke, tmp_path):
    repeated(run, [1, 1])
    repeated(other, [1.5, 0.6, 0.6])
    export = tmp_path / "winners.csv"
    invoke("results", run, "--pareto", "--format", "csv", "--output", export)
    assert best_under_slo([export, other])[["run", "repeats"]].to_numpy().tolist() == [["run", 2]]
    assert list(pool_repeats([export, run])["repeats"]) == [2]
    text = invoke("results", export, other, columns=160).stdout
    assert "ok, mean of 2\n" in text and "ok, mean of 3\n" in text


def test_repeats_of_a_search_that_disagree_are_told_apart(run, invoke):
    for repeat, highest in enumerate((4, 8)):
        point = run.point(planned=[], repeat=repeat)
        for concurrency in (4, 8, 16):
            run.measure(point, concurrency, slo_met=concurrency <= highest)
        close_search(point)
    assert list(pool_repeats(run)["answer"]) == [True, False, False]
    text = invoke("results", run).stdout
    assert "lowlat[0] 1p2d: concurrency 4 is" in text and "lowlat[0] repeat 1 1p2d: concurrency 8 is" in text
    assert "lowlat[0] repeat 1" in text.partition("Time and cost")[2]


def test_two_runs_as_the_candidate_are_pooled_so_that_a_slow_one_fails(run, tmp_path, invoke):
    repeated(run, [1])
    nights(tmp_path / "both", [1, 0.88])
    found = json.loads(invoke("compare", run, tmp_path / "both", "--format", "json", status=1).stdout)
    throughput = found["changes"][0]
    assert (throughput["change"], throughput["verdict"]) == (pytest.approx(-0.06), "regression")
    assert throughput["candidate_repeats"] == 2 and not found["unmatched"]


def test_a_second_candidate_with_other_settings_is_judged_too(run, tmp_path):
    repeated(run, [1], deployment={FLAG: 64})
    repeated(Run(tmp_path / "both/same"), [1], deployment={FLAG: 64})
    repeated(Run(tmp_path / "both/slow"), [0.88], deployment={FLAG: 32})
    comparison = compare(run, tmp_path / "both")
    assert not comparison.passed and comparison.unmatched.empty
    assert sorted(comparison.changes.query("metric == 'tput_per_gpu'")["change"]) == pytest.approx([-0.12, 0])
    assert comparison.differences[["setting", "candidate"]].to_numpy().tolist() == [[FLAG, "32"]]


@pytest.mark.parametrize("kind", ["repeats", "runs", "files"])
def test_three_repeats_against_one_lose_nothing(tmp_path, kind):
    speeds = [0.99, 1, 1.01]
    three = tmp_path / "three"
    if kind == "files":
        one = write(tmp_path / "one/concurrency_7_gpus_8.json", client_result(7))
        for number, speed in enumerate(speeds):
            write(three / f"try-{number}/concurrency_7_gpus_8.json", client_result(7, speed))
    else:
        one = repeated(Run(tmp_path / "one"), [1])
        if kind == "repeats":
            repeated(Run(three), speeds)
        else:
            nights(three, speeds)
    for comparison in (compare(three, one), compare(one, three)):
        assert comparison.passed and comparison.unmatched.empty
    assert set(compare(three, one).changes["baseline_repeats"]) == {3}


@pytest.mark.parametrize(("speeds", "verdict"), [([0.92, 1, 1.08], "noise"), ([0.995, 1, 1.005], "regression")])
def test_the_baselines_spread_decides_what_is_noise(tmp_path, other, invoke, speeds, verdict):
    repeated(other, [0.93])
    assert set(compare(repeated(Run(tmp_path / "run"), speeds), other).changes["verdict"]) == {verdict}
    text = invoke("compare", *nights(tmp_path, speeds), other, status=int(verdict == "regression")).stdout
    assert "1 against 3" in text


def test_an_unsteady_candidate_is_not_its_own_excuse(run, other):
    repeated(run, [0.995, 1, 1.005])
    assert not compare(run, repeated(other, [1, 1, 0.7])).passed


def test_a_repeat_that_failed_is_missing(run, other):
    repeated(run, [1])
    repeated(other, [1, 1]).point(0, [7], measured=[], status="timeout", repeat=2)
    assert list(compare(run, other).missing["status"]) == ["timeout"]


def test_a_candidate_that_lacks_the_chosen_figure_does_not_pass(run, other):
    for each, concurrencies in ((run, (4, 8)), (other, (4,))):
        point = each.point()
        for concurrency in concurrencies:
            each.measure(point, concurrency, p95_ttft_ms=100)
    assert list(compare(run, other, metrics={"p95_ttft_ms": 0.05}).missing["status"]) == ["unjudged"]


def test_a_comparison_that_judges_nothing_is_refused(run):
    record(run.point(benchmark="custom"), 0, None)
    with pytest.raises(UserError, match="nothing can be judged"):
        compare(run, run)


def test_a_commands_results_at_one_concurrency_are_not_repeats(run, other):
    for each, speeds in ((run, (1, 1)), (other, (0.8, 1.2))):
        point = each.point(benchmark="custom")
        files = [
            write(point.logs / f"{isl}/results_concurrency_4.json", client_result(4, speed, isl=isl))
            for isl, speed in zip((8000, 8192), speeds, strict=True)
        ]
        record(point, 0, None, files=files)
    assert not compare(run, other).passed and len(pool_repeats(other)) == 2

"""Points that carry several loads, and loads sent to a server that another job runs."""

import dataclasses
import json

import pytest

from srtslurm import best_under_slo, compare, inferencex_records, load_costs, load_results, pareto
from srtslurm.planning.records import RoleFacts
from tests.results.builders import client_result, write

UNVERIFIED = {"server": "http://127.0.0.1:1 (its settings are unverified)"}


def route(point, speeds):
    for ratio, speed in speeds.items():
        result = client_result(8, speed, prefix_ratio=ratio, isl=14000, osl=200)
        write(point.logs / f"router-{ratio}/results_concurrency_8.json", result)


def test_a_later_load_has_its_own_labels_and_frontier(run, invoke, tmp_path):
    route(run.point(planned=[8]), {0.1: 2, 0.9: 3})
    frontier = pareto(run)
    assert sorted(zip(frontier["benchmark"], frontier["isl"], strict=True)) == [
        ("router", 14000),
        ("router", 14000),
        ("sa-bench", 8192),
    ]
    assert [record["isl"] for record in inferencex_records(run)] == [8192]
    assert "ok, router, prefix 90%" in invoke("results", run).stdout and len(load_costs(run)) == 1
    invoke("report", run, "--output", tmp_path / "page.html")
    assert "router · 14,000 in / 200 out · 10% shared prefix" in (tmp_path / "page.html").read_text()


def test_no_load_stands_in_for_another(run):
    route(run.point(0, planned=[8], measured=[]), {0.1: 2})
    route(run.point(1, planned=[8], measured=[], benchmark="router", load={"prefix_ratios": [0.1, 0.9]}), {0.1: 2})
    missing = load_results(run).query("status == 'missing'")
    assert list(zip(missing["benchmark"], missing["prefix_ratio"], strict=True)) == [("sa-bench", 0), ("router", 0.9)]


def test_a_later_load_has_rows_before_it_has_measured(run):
    load = {"type": "router", "isl": 14000, "osl": 200, "prefix_ratios": [0.1, 0.9]}
    evaluations = [{"concurrencies": [], "load": {"type": "gsm8k"}}, {"concurrencies": [8], "load": load}]
    route(run.point(planned=[8], evaluations=evaluations), {0.1: 2})
    rows = load_results(run).query("evaluation")
    assert rows[["benchmark", "isl", "prefix_ratio", "status"]].to_numpy().tolist() == [
        ["router", 14000, 0.1, "ok"],
        ["router", 14000, 0.9, "missing"],
    ]


@pytest.mark.parametrize("measured", [False, True])
def test_a_timed_trace_has_one_row_whatever_fails_after_it(run, measured):
    later = {"concurrencies": [], "load": {"type": "mooncake-router", "isl": None, "osl": None}}
    point = run.point(planned=[8], status="failed", evaluations=[later])
    if measured:
        write(point.logs / "mooncake-router/results_concurrency_8.json", client_result(8))
    assert list(load_results(run).query("evaluation")["status"]) == ["ok" if measured else "failed"]


def test_a_users_command_may_write_as_sa_bench_does(run):
    run.point(benchmark="custom")
    assert list(load_results(run)["benchmark"]) == ["custom"] * 2


def test_loads_are_compared_each_with_its_own(run, other, invoke):
    route(run.point(planned=[8]), {0.1: 2, 0.5: 3, 0.9: 4})
    route(other.point(planned=[8]), {0.5: 2, 0.9: 4})
    assert set(compare(run, other).regressions["prefix_ratio"]) == {0.5}
    text = invoke("compare", run, other, status=1).stdout
    assert "REGRESSION, router, prefix 50%" in text and "at 8 (router, prefix 10%): absent" in text


def test_different_traces_do_not_compete(run):
    for index in range(2):
        point = run.point(index, [8], [], benchmark="trace-replay", load={"trace_file": f"/{index}.jsonl"})
        write(point.logs / "trace-replay/results_concurrency_8.json", client_result(8, 1 + index))
    assert len(pareto(run)) == 2 and not inferencex_records(run)


def test_an_undescribed_server_has_no_figure_per_gpu(run, other, invoke, tmp_path):
    unknown = dict.fromkeys(("topology", "backend", "frontend", "image"), "")
    unknown |= dict.fromkeys(("prefill", "decode"), dataclasses.asdict(RoleFacts()))
    run.point(**unknown, nodes=0, total_gpus=0, settings=UNVERIFIED)
    other.point(speed=2)
    for row in json.loads(invoke("results", run, "--format", "json").stdout):
        assert not {row[key] for key in row if key.endswith(("_per_gpu", "_gpus", "topology"))} - {None}
    assert load_results(run)["tput_per_gpu"].isna().all() and not inferencex_records(run)
    assert "tok/s/GPU" not in invoke("results", run).stdout
    assert "output_throughput" in set(compare(other, run).regressions["metric"])
    invoke("report", run, other, "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Output tokens per second" in page and "Total tokens per second per GPU" in page


def test_a_client_pays_for_no_gpus_and_an_unverified_server_is_marked(run):
    run.point(settings=UNVERIFIED)
    assert load_costs(run).empty and inferencex_records(run)[0]["caveat"] == "server unverified"


@pytest.mark.parametrize(
    "facts", [{"load": {"env.MODEL_PREFIX": "m"}}, {"deployment": {"environment.MODEL_PREFIX": "m"}}]
)
def test_the_recipe_may_name_the_model_for_inferencex(run, facts):
    run.point(**facts)
    assert inferencex_records(run)[0]["infmax_model_prefix"] == "m"


def test_a_rate_is_no_time(run):
    point = run.point()
    for concurrency in (4, 8):
        run.measure(point, concurrency, peak_output_tokens_per_s=100 * concurrency)
    assert best_under_slo(run, metric="peak_output_tokens_per_s").index[0][2] == 8

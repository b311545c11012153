"""Points that carry several loads, and loads sent to a server that another job runs."""

import json

import pytest

from srtslurm import best_under_slo, compare, inferencex_records, load_costs, load_results, pareto
from srtslurm.rundir.facts import RoleFacts
from tests.results.builders import client_result, make_load, record, write

UNVERIFIED = {"server": "http://127.0.0.1:1"}


def routed(run, speeds, **changes):
    """A point with a later router load for each shared prefix, measured at each speed that is not None."""
    loads = [make_load("router", [8], evaluation=True, isl=14000, osl=200, prefix_ratio=ratio) for ratio in speeds]
    point = run.point(planned=[8], evaluations=loads, **changes)
    for load, speed in enumerate(speeds.values(), 1):
        if speed:
            run.measure(point, 8, speed, load, isl=14000, osl=200)
    return point


def test_a_later_load_has_its_own_labels_and_frontier(run, invoke, tmp_path):
    routed(run, {0.1: 2, 0.9: 3})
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
    routed(run, {0.1: 2, 0.9: None}, measured=[])
    rows = load_results(run)
    assert rows[["benchmark", "isl", "prefix_ratio", "status"]].to_numpy().tolist() == [
        ["sa-bench", 8192, 0, "missing"],
        ["router", 14000, 0.1, "ok"],
        ["router", 14000, 0.9, "missing"],
    ]


@pytest.mark.parametrize("measured", [False, True])
def test_a_timed_trace_has_one_row_whatever_fails_after_it(run, measured):
    point = run.point(planned=[8], status="failed", evaluations=[make_load("mooncake-router", evaluation=True)])
    if measured:
        record(
            point, 1, None, files=[write(point.logs / "mooncake-router/results_concurrency_8.json", client_result(8))]
        )
    assert list(load_results(run).query("evaluation")["status"]) == ["ok" if measured else "failed"]


def test_loads_are_compared_each_with_its_own(run, other, invoke):
    routed(run, {0.1: 2, 0.5: 3, 0.9: 4})
    routed(other, {0.5: 2, 0.9: 4})
    assert set(compare(run, other).regressions["prefix_ratio"]) == {0.5}
    text = invoke("compare", run, other, status=1).stdout
    assert "REGRESSION, router, prefix 50%" in text and "at 8 (router, prefix 10%): absent" in text


def test_different_traces_do_not_compete(run):
    for index in range(2):
        run.point(index, [8], speed=1 + index, benchmark="trace-replay", load={"dataset": f"/{index}.jsonl"})
    assert len(pareto(run)) == 2 and not inferencex_records(run)


def test_an_undescribed_server_has_no_figure_per_gpu(run, other, invoke, tmp_path):
    unknown = dict.fromkeys(("topology", "backend", "frontend", "image"), "")
    unknown |= dict.fromkeys(("prefill", "decode"), RoleFacts())
    run.point(**unknown, nodes=0, total_gpus=0, **UNVERIFIED)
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
    run.point(**UNVERIFIED)
    assert load_costs(run).empty and inferencex_records(run)[0]["caveat"] == "server unverified"
    assert set(load_results(run)["server"]) == {"http://127.0.0.1:1 (its settings are unverified)"}


@pytest.mark.parametrize(
    "facts", [{"load": {"settings": {"env.MODEL_PREFIX": "m"}}}, {"deployment": {"environment.MODEL_PREFIX": "m"}}]
)
def test_the_recipe_may_name_the_model_for_inferencex(run, facts):
    run.point(**facts)
    assert inferencex_records(run)[0]["infmax_model_prefix"] == "m"


def test_a_rate_is_no_time(run):
    point = run.point()
    for concurrency in (4, 8):
        run.measure(point, concurrency, peak_output_tokens_per_s=100 * concurrency)
    assert best_under_slo(run, metric="peak_output_tokens_per_s").index[0][2] == 8

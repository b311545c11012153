"""Only like competes with like."""

import json

import pytest

from srtslurm import best_under_slo, compare, inferencex_records, load_results, pareto
from srtslurm.report.words import workload_title
from srtslurm.results.load import records
from tests.results.builders import Run, client_result, record, sample, write

USUAL = {"random_range_ratio": 0.8, "use_chat_template": True, "req_rate": "inf", "endpoint": "/v1/completions"}


def two_points(run, changes, benchmark="sa-bench"):
    run.point(0, [8], benchmark=benchmark, load={"settings": USUAL})
    run.point(1, [8], speed=2, benchmark=benchmark, load={"settings": USUAL | changes})


@pytest.mark.parametrize(
    "changes",
    [
        {"random_range_ratio": 0.1},
        {"use_chat_template": False},
        {"endpoint": "/v1/chat/completions"},
        {"req_rate": 5},
        {"slow_down_sleep_time": 1.0},
        {"a_key_of_a_later_release": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_whatever_changes_the_load_separates_workloads(run, changes):
    two_points(run, changes)
    assert len(pareto(run)) == len(best_under_slo(run, median_tpot_ms=100)) == 2
    assert len({workload_title(row) for row in records(load_results(run))}) == 2


@pytest.mark.parametrize("changes", [{"seed": 3}, {"num_warmup_mult": 5}, {"slo.median_ttft_ms": 900}])
def test_how_a_load_is_sampled_or_judged_does_not(run, changes):
    two_points(run, changes)
    assert list(pareto(run).index) == [("lowlat", 1, 8)]


def test_request_rates_are_places_on_one_curve(run):
    for index, rate in enumerate((2, 20)):
        run.point(index, [8], speed=1 + index, load={"settings": {"req_rate": rate}})
    assert list(best_under_slo(run, median_tpot_ms=100)["req_rate"]) == [20] and not inferencex_records(run)


def test_the_title_names_only_what_tells_a_workload_apart(run):
    two_points(run, {"random_range_ratio": 0.1})
    assert list(load_results(run)["workload"]) == ["random_range_ratio=0.8", "random_range_ratio=0.1"]


def test_another_load_is_no_baseline(run, other):
    run.point(load={"settings": USUAL})
    other.point(load={"settings": USUAL | {"random_range_ratio": 0.1}})
    assert list(compare(run, other).missing["status"]) == ["absent"] * 2


@pytest.mark.parametrize(
    ("changes", "winners"),
    [
        ({"env.CONC_LIST": "64", "env.PREFILL_GPUS": "8", "command": "bench --concurrency 64"}, 1),
        ({"env.RANDOM_RANGE_RATIO": "0.1"}, 2),
        ({"command": "bench --concurrency 8 --dataset mine"}, 2),
    ],
)
def test_a_users_command_is_told_apart_by_what_it_sends(run, changes, winners):
    settings = {"command": "bench --concurrency 8", "env.CONC_LIST": "8"}
    for index, own in enumerate(({}, changes)):
        point = run.point(index, benchmark="custom", load={"settings": settings | own})
        record(point, 0, None, files=[write(point.logs / "results_concurrency_8.json", client_result(8, 1 + index))])
    assert len(pareto(run)) == winners


@pytest.mark.parametrize("changes", [{"random_range_ratio": 0.1}, {"request_rate": 4.0}, {"dataset_name": "sharegpt"}])
def test_other_tools_results_are_told_apart_by_what_they_record(tmp_path, changes):
    write(tmp_path / "a/concurrency_4_gpus_8.json", client_result(4))
    write(tmp_path / "b/concurrency_4_gpus_8.json", client_result(4, speed=2, **changes))
    assert len(pareto(tmp_path)) == 2


def aiperf_export(speed=1, **inputs):
    config = {"loadgen": {"concurrency": 8}, "input": inputs}
    figures = {"output_token_throughput": 100 * speed, "total_token_throughput": 900 * speed, "request_count": 80}
    export = {name: {"avg": value} for name, value in figures.items()}
    return export | {"input_config": config, "inter_token_latency": {"p50": 10 / speed}}


def test_aiperf_exports_are_told_apart_by_their_inputs(tmp_path):
    for speed, length in enumerate((128, 128, 4096), 1):
        export = aiperf_export(speed, random_seed=speed, prompt={"input_tokens": {"mean": length}})
        write(tmp_path / f"{speed}/profile_export_aiperf.json", export)
    assert sorted(pareto(tmp_path, y="output_throughput")["output_throughput"]) == [200, 300]


@pytest.mark.parametrize("lengths", [{}, {"isl": 8192, "osl": 1024}])
def test_aiperf_under_a_users_command_is_no_fixed_length_record(run, invoke, lengths):
    point = run.point(benchmark="custom", load=lengths)
    record(point, 0, None, files=[write(point.logs / "profile_export_aiperf.json", aiperf_export())])
    assert load_results(run)["tput_per_gpu"].item() == 75
    result = invoke("results", run, "--format", "inferencex")
    assert json.loads(result.stdout) == [] and "left out 1 row" in result.stderr


def test_a_role_alone_is_marked_and_reaches_no_frontier_comparison_or_export(run, other):
    run.point(0, [8])
    point = run.point(1, [8], speed=9, isolated="decode")
    sample(point, 8, "prefill_0", lambda second: {"busy_seconds_total": second})
    other.point(0, [8])
    frame = load_results(run)
    assert list(frame["caveat"].fillna("")) == ["", "decode alone"] and frame["advice"].isna().all()
    assert list(pareto(run).index) == list(best_under_slo(run).index) == [("lowlat", 0, 8)]
    assert len(inferencex_records(run)) == 1
    for comparison in (compare(run, other), compare(other, run)):
        assert comparison.passed and comparison.unmatched.empty and set(comparison.changes["change"]) == {0}


def test_agentic_rows_compete_on_their_own_axis_and_export_as_their_own_record(shared, tmp_path):
    published = json.loads((shared / "faults/inferencex-agentic-record.json").read_text())
    steadier = json.loads(json.dumps(published))
    steadier["request_metrics"]["latency"]["e2e_norm_intvty"]["p90"] *= 2
    steadier["request_metrics"]["latency"]["tpot"]["p50"] *= 2
    write(tmp_path / "a/agg.json", published)
    write(tmp_path / "b/agg.json", steadier)
    fixed = Run(tmp_path / "fixed")
    fixed.point(planned=[2], speed=0.01, model=published["model"])
    frontier = pareto(tmp_path)
    assert sorted(frontier["p90_e2e_interactivity"].fillna(0)) == pytest.approx([0, 2 * 147.55007])
    [exported] = inferencex_records(tmp_path / "a")
    assert exported["scenario_type"] == "agentic-coding" and "isl" not in exported


def test_an_agentic_record_is_no_baseline_for_fixed_lengths(shared, tmp_path):
    agentic = json.loads((shared / "faults/inferencex-agentic-record.json").read_text())
    fixed = {name: value for name, value in agentic.items() if name not in ("scenario_type", "request_metrics")}
    fixed |= {"isl": 1024, "osl": 1024, "tput_per_gpu": 100, "output_tput_per_gpu": 100}
    both = write(tmp_path / "both/records.json", [fixed, agentic])
    comparison = compare(both, write(tmp_path / "one/records.json", [agentic]))
    assert set(comparison.changes["change"]) == {0} and list(comparison.missing["status"]) == ["absent"]


@pytest.mark.parametrize("choice", [["--pareto"], ["--best", "interactivity=1"]])
def test_a_workload_without_gpu_counts_has_a_winner_beside_the_others(run, invoke, tmp_path, choice):
    run.point(planned=[4])
    for name, speed in (("slow", 1), ("fast", 2)):
        write(tmp_path / f"loose/{name}.json", client_result(4, speed, model_id="org/other"))
    rows = json.loads(invoke("results", run, tmp_path / "loose", *choice, "--format", "json").stdout)
    assert [row["point"] for row in rows] == ["sweep_lowlat_0", "fast"]

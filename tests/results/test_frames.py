import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import warnings

import pandas as pd
import pytest

import srtslurm
from srtslurm import ResultsWarning, load_requests, load_results
from srtslurm.cli.results_text import results_text
from srtslurm.errors import UserError
from srtslurm.results.timeline import PHASES
from tests.results.builders import (
    START,
    Run,
    client_result,
    close_search,
    evaluations,
    record,
    sample,
    score,
    started,
    write,
)

FAILURE = {"step": "decode_0", "node": "n3", "error": "CUDA out of memory", "fix": "lower mem-fraction-static"}


def test_the_package_imports_nothing_heavy():
    code = "import srtslurm.cli.results, sys; assert not {'pandas', 'srtslurm.results'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(srtslurm, name) for name in srtslurm.__all__)


def test_a_row_has_its_labels_and_per_gpu_figures_over_the_gpus_that_worked(run):
    run.point(2, settings={"decode.max-running-requests": 64})
    frame = load_results(run)
    assert frame.index.names == ["group", "zip_index", "concurrency"]
    row = frame.loc["lowlat", 2, 8]
    assert (row["topology"], row["status"], row["total_gpus"], row["run"]) == ("1p2d", "ok", 12, "run")
    assert row["decode.max-running-requests"] == 64
    output = client_result(8)["output_throughput"]
    assert row["tput_per_gpu"] == pytest.approx(9 * output / 12)
    assert row["output_tput_per_gpu"] == pytest.approx(output / 8)
    assert row["input_tput_per_gpu"] == pytest.approx(8 * output / 4)
    assert row["interactivity"] == pytest.approx(output / 8)
    assert not [name for name, kind in frame.dtypes.items() if kind == "object"]


def test_every_planned_measurement_has_a_row(run):
    run.point(0, measured=[4], status="failed", state={"failure": FAILURE})
    run.point(1, status="pending")
    run.point(2, measured=[4], status="running", state={"ended": None})
    score(run.point(3, benchmark="gsm8k"), 0, 0.9)
    run.point(4, measured=[8])
    frame = load_results(run)
    assert list(frame["status"]) == ["ok", "failed", "pending", "pending", "ok", "running", "ok", "missing", "ok"]
    assert frame.loc[("lowlat", 0, 8), "error"] == "decode_0 on n3: CUDA out of memory"
    assert frame.loc[frame["status"] != "ok", "tput_per_gpu"].isna().all()


def test_a_pending_run_has_the_columns_and_types_of_a_finished_one(run, other):
    run.point(status="pending")
    other.point()
    pending, finished = load_results(run), load_results(other)
    assert pending.dtypes.to_dict().items() <= finished.dtypes.to_dict().items()
    assert srtslurm.pareto(pending).empty and srtslurm.load_requests(pending).empty
    assert srtslurm.load_metrics(pending).empty and srtslurm.load_costs(pending)["gpu_hours"].sum() == 0


def test_a_job_that_vanished_is_not_running(run):
    run.point(measured=[4], status="running", state={"ended": None})
    write(run.path / "jobs/point_0/request", 1)
    submission = {"number": 1, "job_id": "7", "host": os.uname().nodename, "process": [os.getpid(), 1]}
    write(run.path / "jobs/point_0/submissions/1/submission.json", submission)
    assert list(load_results(run)["status"]) == ["ok", "lost"]


def test_a_clients_own_verdict_is_kept(run):
    point = run.point()
    run.measure(point, 4, failed=1)
    run.measure(point, 8, status="failed_requests", reason="9 of 80 requests failed")
    frame = load_results(run)
    assert frame["caveat"].iloc[0] == "some requests failed"
    assert list(frame.iloc[1][["status", "error"]]) == ["failed_requests", "9 of 80 requests failed"]


def test_a_measurement_that_a_restart_touched_is_not_ok(run):
    point = run.point()
    record(point, 0, 8, "disrupted", [run.measure(point, 8)], error="decode_1: restarted")
    frame = load_results(run)
    assert list(frame["status"]) == ["ok", "disrupted"] and frame["error"].iloc[1] == "decode_1: restarted"


def test_settings_of_any_type_and_name_become_columns(run):
    run.point(0, settings={"sizes": [1, 2], "mode": 1, "status": "x", "isl": 8192, "flag": True})
    run.point(1, settings={"mode": "auto", "ratio": 0.5})
    frame = load_results(run).xs(4, level="concurrency")
    assert list(frame["mode"]) == ["1", "auto"] and frame["sizes"].iloc[0] == "[1,2]"
    assert frame["setting.status"].iloc[0] == "x" and set(frame["status"]) == {"ok"}
    assert (frame["flag"].dtype, frame["ratio"].dtype) == ("boolean", "Float64")


def test_simulated_rows_keep_both_the_recipes_lengths_and_those_sent(tmp_path, invoke):
    run = Run(tmp_path, simulated=True)
    run.measure(run.point(planned=[4]), 4, isl=256, osl=32)
    assert list(load_results(run).iloc[0][["isl", "sent_isl", "caveat"]]) == [8192, 256, "simulated"]
    text = " ".join(invoke("results", run).stdout.split())
    assert "SIMULATED" in text and "256/32 for 8,192/1,024" in text


@pytest.mark.parametrize(("status", "answers"), [("ok", [32]), ("running", [])])
def test_a_search_has_a_row_for_each_probe_and_an_answer_once_it_ends(run, status, answers):
    point = run.point(planned=[], status=status)
    for concurrency in (8, 32, 40):
        run.measure(point, concurrency, search=True, slo_met=concurrency <= 32)
    if status == "ok":
        close_search(point)
    frame = load_results(run).reset_index()
    assert list(frame.loc[frame["answer"], "concurrency"]) == answers
    assert list(frame["status"]) == ["ok"] * 3 + ["running"] * (status == "running")


def test_accuracy_joins_a_points_rows(run):
    point = run.point(evaluations=evaluations("gsm8k", "verify"))
    score(point, 1, 0.93)
    score(point, 2, 1.0, task="echo")
    frame = load_results(run)
    columns = ["accuracy_task", "accuracy_score", "accuracy.gsm8k", "accuracy.echo"]
    assert frame[columns].to_numpy().tolist() == [["gsm8k", 0.93, 0.93, 1]] * 2


@pytest.mark.parametrize("order", [("gsm8k", "mmlu"), ("mmlu", "gsm8k")])
def test_the_earliest_evaluation_gives_the_headline(run, order):
    point = run.point(evaluations=evaluations("verify", *order))
    for load, value in enumerate((1.0, 0.7, 0.8), 1):
        score(point, load, value)
    assert list(load_results(run).iloc[0][["accuracy_task", "accuracy_score"]]) == [order[0], 0.7]


def test_checks_do_not_stand_in_for_an_evaluation_that_failed(run):
    point = run.point(evaluations=evaluations("verify", "gsm8k"), status="failed")
    score(point, 1, 1.0)
    score(point, 2, None)
    assert load_results(run)["accuracy_score"].isna().all()


def test_a_score_does_not_stand_in_for_a_measurement(run):
    score(run.point(measured=[4], evaluations=evaluations("gsm8k")), 1, 0.9)
    assert list(load_results(run)["status"]) == ["ok", "missing"]


def test_scores_of_different_tasks_are_not_compared(run, other):
    score(run.point(evaluations=evaluations("gsm8k")), 1, 0.7)
    score(other.point(evaluations=evaluations("mmlu")), 1, 0.9)
    found = srtslurm.compare(run, other)
    assert "accuracy_score" not in set(found.changes["metric"]) and list(found.missing["status"]) == ["unscored"]


@pytest.mark.parametrize("status", ["failed", "running"])
def test_a_deployment_that_answers_wrongly_is_marked_and_off_the_frontier(run, status):
    score(run.point(status=status, evaluations=evaluations("verify", "gsm8k")), 1, 0, error="no")
    assert list(load_results(run)["caveat"]) == ["accuracy check failed"] * 2 and srtslurm.pareto(run).empty


def test_an_evaluation_that_is_to_be_repeated_says_nothing_of_the_model(run):
    score(run.point(status="running", evaluations=evaluations("gsm8k")), 1, None)
    assert load_results(run)["caveat"].isna().all()


def test_many_runs_links_and_copies(tmp_path):
    first, second = Run(tmp_path / "a/run"), Run(tmp_path / "b/run")
    point = first.point()
    second.point()
    (tmp_path / "a/77").symlink_to(point.path)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert list(load_results([first, second])["run"]) == ["a/run", "b/run"] * 2
    assert len(load_results(tmp_path)) == len(load_results(first, second, first)) == 4
    assert list(load_results(tmp_path / "a/77")["topology"]) == ["1p2d"] * 2
    assert list(load_results(next(point.logs.glob("*/*_8_*")))["topology"]) == ["1p2d"]
    assert len(load_results(shutil.copytree(point.path, tmp_path / "copy"))) == 2


def test_a_newer_format_is_refused_by_name(run):
    point = run.point()
    run.save(format=99)
    for path in (run, point.path):
        with pytest.raises(UserError, match=r"format 99.*upgrade"):
            load_results(path)


def test_a_path_without_results_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        load_results(tmp_path / "typo")
    with pytest.raises(UserError, match="no results here"):
        load_results(tmp_path)


def test_a_cut_measurement_is_named_and_keeps_its_row(run, invoke):
    path = run.measure(run.point(), 8)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.warns(ResultsWarning, match=f"{path.name}: cut short"):
        assert list(load_results(run)["status"]) == ["ok", "unreadable"]
    result = invoke("results", run, "--format", "json", status=1)
    assert str(path) in result.stderr and len(json.loads(result.stdout)) == 2


@pytest.mark.slow
def test_no_damage_to_one_file_costs_another_points_rows(run, invoke, tmp_path):
    run.point(0)
    victim = run.point(1, [4], state={"steps": {"decode_0": {"role": "decode", "log_facts": {"kv_cache_tokens": 5}}}})
    sample(victim, 4, "decode_0", lambda _: {"running_requests": 1})
    rng = random.Random(6)
    for path in sorted(victim.path.rglob("*.json*")):
        whole = path.read_bytes()
        damages = [b"", b"[]\n", b"{}\n", b"\xff\xfe\x00\n", whole[: len(whole) // 2]]
        for value in (None, "text", [[1]], {"a": 1}, -1e999):
            fields = json.loads(whole.splitlines()[0] if path.suffix == ".jsonl" else whole)
            damages.append(json.dumps(fields | dict.fromkeys(rng.sample(sorted(fields), 3), value)).encode() + b"\n")
        for damaged in damages:
            path.write_bytes(damaged)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ResultsWarning)
                frame = load_results(run)
                results_text(frame, 80)
                with contextlib.suppress(UserError):
                    srtslurm.compare(frame, frame)
            assert list(frame.loc[frame["name"] == "sweep_lowlat_0", "status"]) == ["ok", "ok"], (path, damaged)
        path.write_bytes(whole)


def test_engine_figures_cover_the_measured_window_alone(run):
    steps = {
        "decode_0": {"role": "decode", "started": START, "ready": START + 400, "log_facts": {"kv_cache_tokens": 900}},
        "decode_1": {"role": "decode", "started": START, "ready": START + 500, "log_facts": {"kv_cache_tokens": 1000}},
    }
    point = run.point(planned=[8], state={"steps": steps})
    sample(point, 8, "decode_0", lambda _: {"running_requests": 1000}, seconds=[-19, -9])  # another load
    for step in steps:
        sample(
            point,
            8,
            step,
            lambda s: {"running_requests": 3, "spec_drafts_total": 10 * s, "spec_accepted_total": 15 * s},
        )
    sample(point, 8, "prefill_0", lambda s: {"prefix_hits_total": 500 + s, "prefix_queries_total": 500 + 4 * s})
    with point.metrics.open("a") as file:
        file.write('{"time": 18')
    row = load_results(run).iloc[0]
    names = ["decode_running_requests", "accept_length", "prefix_hit_rate", "load_s", "decode_kv_cache_tokens"]
    assert list(row[names]) == pytest.approx([6, 2.5, 0.25, 500, 900])
    series = srtslurm.load_metrics(run)
    assert list(series.loc[series["step"] == "decode_0", "elapsed_s"]) == list(range(0, 50, 5))


@pytest.mark.parametrize("seconds", [[], range(0, 20, 5), range(0, 50, 5)], ids=["silent", "dies", "whole"])
def test_a_total_needs_every_part_all_the_way(run, seconds):
    meters = {f"power-{node}": {"role": "power"} for node in range(4)}  # three would cover the 12 GPUs' count
    point = run.point(planned=[8], state={"steps": meters})
    for step in ("power-0", "power-1", "power-2", "decode_0"):
        sample(point, 8, step, lambda s: {"power_w": 3000 if s else 500, "running_requests": 4})
    for step in ("power-3", "decode_1"):
        sample(point, 8, step, lambda _: {"power_w": 1000, "running_requests": 4}, seconds)
    row = load_results(run).iloc[0]
    if len(seconds) < 10:
        assert "power_w" not in row and "decode_running_requests" not in row
    else:
        assert (row["power_w"], row["decode_running_requests"]) == (10_000, 8)
        assert row["joules_per_output_token"] == pytest.approx(10_000 / row["output_throughput"])


def test_another_tools_start_up_is_not_in_its_engine_figures(run):
    point = run.point(planned=[8], measured=[], benchmark="trace-replay")
    export = {"input_config": {"slos": {"time_to_first_token": 2000}}, "goodput": {"avg": 1.5}}
    export |= {"output_token_throughput": {"avg": 9}}
    path = write(point.logs / "trace-replay/concurrency_8/profile_export_aiperf.json", export)
    sample(point, 8, "decode_0", lambda s: {"kv_usage": 0.8 * (s >= 30)})
    record(point, 0, 8, files=[path])
    assert "decode_kv_usage" not in load_results(run)
    record(point, 0, 8, files=[path], start_time=started(8) + 30, end_time=started(8) + 45)
    row = load_results(run).iloc[0]
    assert list(row[["decode_kv_usage", "request_goodput"]]) == [0.8, 1.5] and "2000" in row["goodput_limits"]


def test_a_resumed_point_keeps_each_measurements_samples_once(run):
    point = run.point(planned=[8])
    sample(point, 8, "decode_0", lambda _: {"kv_usage": 0.5})
    shutil.copytree(point.logs, point.attempts / "1/logs", ignore=shutil.ignore_patterns("sa-bench*"))
    assert len(srtslurm.load_metrics(run)) == 10
    point.metrics.unlink()
    sample(point, 8, "decode_0", lambda _: {"kv_usage": 0.9}, seconds=range(500, 550, 5))  # a later load
    assert load_results(run)["decode_kv_usage"].item() == 0.5


def test_costs_cover_every_attempt_and_every_allocated_gpu(run, invoke):
    point = run.point()
    killed = {"status": "running", "attempt": 1, "started": START - 9000, "ended": None, "timeline": []}
    os.utime(write(point.attempts / "1/state.json", killed), (START - 8100, START - 8100))
    [cost] = srtslurm.load_costs(run).to_dict("records")
    hours = [cost[f"{phase}_gpu_hours"] for phase in ("loading", "warmup", "measuring", "idle")]
    assert hours == pytest.approx([16 * seconds / 3600 for seconds in (600 + 900, 180, 900, 120)])
    assert (cost["gpu_hours"], cost["attempts"]) == (pytest.approx(12), 2)
    total = ["total", "12.00", "45m00s", "3m00s", "15m00s", "2m00s", "25m00s"]
    assert total in map(str.split, invoke("results", run).stdout.splitlines())


@pytest.mark.parametrize("columns", [60, 160])
def test_the_timeline_accounts_for_every_minute(run, invoke, columns):
    facts = {"weights_s": 200, "compile_s": 100, "capture_s": 50, "restored_kernel_files": 7}
    steps = {
        "import": {"role": "setup", "started": START, "ready": START + 60},
        "decode-0": {"role": "decode", "started": START + 60, "ready": START + 570, "log_facts": facts},
    }
    run.point(state={"steps": steps})
    cost = srtslurm.load_costs(run).iloc[0]
    seconds = {phase: cost[f"{phase}_gpu_hours"] * 3600 / 16 for phase in PHASES}
    assert list(seconds.values()) == pytest.approx([60, 0, 200, 100, 50, 30, 180, 900, 120, 160])
    assert load_results(run)["warm_start"].all()
    timeline = invoke("results", run, columns=columns).stdout.partition("Time and cost")[2]
    assert max(map(len, timeline.splitlines())) <= columns
    assert all(text in timeline for text in ("weights", "3m20s", "unexplained", "2m40s", "30m00s"))


@pytest.mark.parametrize("columns", [72, 80, 120])
def test_the_table_fits_the_terminal_and_gives_causes(run, invoke, columns):
    run.point(0, group="a_very_long_group_name_" * 3, settings={"decode.max-running-requests": 64})
    run.point(1, measured=[], status="failed", state={"failure": FAILURE | {"error": "out of \x1b[2Jmemory " * 9}})
    text = invoke("results", run, status=1, columns=columns).stdout
    assert max(map(len, text.splitlines())) <= columns and "\x1b" not in text
    assert "lowlat[1] at 4, 8, failed: decode_0 on n3" in text and "fix: lower mem-fraction-static" in text


def test_records_of_the_wrong_type_cost_only_their_own_rows(run):
    point = run.point(measured=[])
    for concurrency in (4, 8):
        run.measure_requests(point, concurrency, pd.Series([20.0] * 12))
    pd.DataFrame({"ttft_ms": ["soon"]}).to_parquet(next(point.logs.glob("*/requests_concurrency_8*")))
    with pytest.warns(ResultsWarning, match="requests_concurrency_8"):
        requests = load_requests(run)
    assert list(requests.index.get_level_values("concurrency")) == [4] * 12

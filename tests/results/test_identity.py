"""A row is a measurement's record: labels come from its facts, and no name of a file or setting has a say."""

import dataclasses
import os
import random
import shutil

import pytest

from srtslurm import ResultsWarning, load_costs, load_metrics, load_requests, load_results
from srtslurm.errors import UserError
from srtslurm.rundir import runs
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Batch
from srtslurm.rundir.points import read_facts
from tests.results.builders import Run, client_result, close_search, make_load, record, write

pytestmark = pytest.mark.filterwarnings("error::srtslurm.results.ResultsWarning")


def statuses(source):
    return list(load_results(source)["status"])


def test_a_setting_named_server_is_only_a_setting(run):
    run.point(settings={"server": "http://a (unverified)"})
    row = load_results(run).iloc[0]
    assert (row["external"], row["unverified"], row["server"]) == (False, False, "http://a (unverified)")
    assert load_costs(run)["gpu_hours"].item() == 8


def test_a_new_type_of_benchmark_keeps_its_own_name_and_lengths(run):
    point = run.point(planned=[8], evaluations=[make_load("new-type", [8], evaluation=True, isl=100, osl=10)])
    path = write(point.logs / "sa-bench_isl_1_osl_2/results_concurrency_999.json", client_result(8, speed=3))
    record(point, 1, 8, files=[path])
    frame = load_results(run)
    assert frame[["benchmark", "evaluation", "isl", "osl", "median_ttft_ms"]].to_numpy().tolist() == [
        ["sa-bench", False, 8192, 1024, 200],
        ["new-type", True, 100, 10, 200 / 3],
    ]


def test_a_result_that_no_record_claims_is_no_row(run):
    point = run.point(measured=[4])
    write(point.logs / "sa-bench_isl_8192_osl_1024/results_concurrency_8.json", client_result(8, status="ok"))
    write(point.logs / "sa-bench_isl_8192_osl_1024/results_concurrency_16.json", client_result(16, status="ok"))
    assert statuses(run) == ["ok", "missing"]


def test_another_deployments_measurement_is_not_taken_for_ours(run):
    theirs = run.point(0, decodes=1)
    ours = run.point(1, decodes=2, measured=[])
    shutil.copytree(theirs.logs, ours.logs, dirs_exist_ok=True)
    shutil.copytree(theirs.measurements, ours.measurements)
    assert statuses(run) == ["ok", "ok", "missing", "missing"]


def test_a_result_that_was_replaced_or_deleted_gives_no_figures(run):
    point = run.point()
    write(run.measure(point, 4), client_result(4, speed=2, status="ok"))
    run.measure(point, 8).unlink()
    with pytest.warns(ResultsWarning, match="results_concurrency_4.*changed since it was measured"):
        frame = load_results(run)
    assert list(frame["status"]) == ["unreadable", "missing"] and frame["output_throughput"].isna().all()


def test_a_damaged_record_costs_its_own_row(run):
    point = run.point()
    point.measurement(read_facts(point).planned()[1].id).write_text("")
    with pytest.warns(ResultsWarning, match="measurements/.*cut short"):
        assert statuses(run) == ["ok", "unreadable"]


@pytest.mark.parametrize("name", ["run.json", "points/point_0/state.json"])
def test_a_damaged_state_or_manifest_costs_no_measurement(run, name):
    run.point(0)
    run.point(1)
    (run.path / name).write_text("")
    with pytest.warns(ResultsWarning, match=f"{name}: cut short"):
        assert statuses(run) == ["ok"] * 4


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


def test_reading_writes_nothing(run, invoke):
    run.point(measured=[4], status="running", state={"ended": None})
    write(run.path / "jobs/point_0/request", 1)
    (run.path / "jobs/point_0/sweep_7.log").touch()
    submission = {"number": 1, "job_id": "7", "host": os.uname().nodename, "process": [os.getpid(), 1]}
    write(run.path / "jobs/point_0/submissions/1/submission.json", submission)
    before = snapshot(run.path)
    assert statuses(run) == ["ok", "lost"]
    for load in (load_costs, load_metrics, load_requests):
        load(run)
    invoke("results", run, status=1)
    assert snapshot(run.path) == before


def test_a_later_release_opens_this_format_and_this_one_refuses_a_later(run, monkeypatch):
    run.point(measured=[4], status="failed")
    with monkeypatch.context() as later:
        later.setattr(runs, "FORMAT", runs.FORMAT + 1)
        assert statuses(run) == ["ok", "failed"]
    run.save(format=runs.FORMAT + 1)
    with pytest.raises(UserError, match="upgrade srtslurm"):
        load_results(run)


def test_the_points_of_every_batch_have_rows(run):
    run.point(0)
    run.point(1, batch=2)
    later = run.names.pop()
    run.save()
    assert runs.append_batch(RunDir(run.path), Batch({later: [later]}, number=2))
    assert list(load_results(run).index.get_level_values("zip_index")) == [0, 0, 1, 1]


def command_results(point):
    whole = write(point.logs / "sa-bench_isl_1_osl_1/results_concurrency_4.json", client_result(4, isl=7))
    return [whole, write(point.logs / "mine/results_concurrency_8.json", client_result(8, completed=1))]


@pytest.mark.parametrize(
    ("recorded", "ending", "expected"),
    [
        ("ok", "ok", ["ok", "failed"]),
        ("running", "running", ["ok", "failed"]),
        ("running", "timeout", ["ok", "failed", "timeout"]),
        ("failed", "failed", ["ok", "failed", "failed"]),
        ("disrupted", "ok", ["disrupted", "disrupted"]),
    ],
)
def test_a_users_command_has_a_row_for_each_result(run, recorded, ending, expected):
    point = run.point(benchmark="custom", status=ending)
    files = command_results(point)
    record(point, 0, None, recorded, [] if recorded == "running" else files)
    frame = load_results(run)
    assert list(frame["status"]) == expected and set(frame["benchmark"]) == {"custom"}
    assert frame["isl"].iloc[0] == 7 and frame["measurement_id"].nunique() == 1


def test_a_result_that_was_whole_before_a_disruption_stands(run):
    point = run.point(benchmark="custom")
    files = command_results(point)
    record(point, 0, None, "disrupted", files, undisturbed=(str(files[0].relative_to(point.logs)),))
    assert statuses(run) == ["ok", "disrupted"]


def test_a_commands_damaged_result_costs_only_itself(run):
    point = run.point(benchmark="custom")
    files = command_results(point)
    record(point, 0, None, files=files)
    files[1].write_text("")
    with pytest.warns(ResultsWarning, match="results_concurrency_8"):
        assert statuses(run) == ["ok", "unreadable"]


def test_a_search_that_lost_a_probe_has_no_answer(run):
    point = run.point(planned=[])
    paths = [run.measure(point, concurrency, slo_met=True) for concurrency in (8, 16)]
    close_search(point)
    paths[1].unlink()
    frame = load_results(run)
    assert list(frame["status"]) == ["ok", "missing", "missing"] and not frame["answer"].any()


@pytest.mark.parametrize("seed", range(5))
def test_every_planned_measurement_has_one_row_with_its_own_figures(tmp_path, seed):
    rng = random.Random(seed)
    run = Run(tmp_path)
    expected = {}
    for index in range(6):
        later = [make_load("router", [4, 8], evaluation=True, prefix_ratio=ratio) for ratio in (0.1, 0.9)]
        later.append(dataclasses.replace(make_load("trace", kind=LoadKind.SINGLE), evaluation=True))
        point = run.point(index // 2, measured=[], status="failed", evaluations=later, repeat=index % 2)
        facts = read_facts(point)
        for planned in facts.planned():
            status = rng.choice(["ok", "ok", "disrupted", "failed_requests", None])
            speed = rng.uniform(1, 2)
            expected[planned.id] = (planned.load.id, facts.repeat, status or "failed", 200 / speed if status else 0)
            if status:
                name = f"{rng.random()}/results_concurrency_4.json"
                path = write(point.logs / name, client_result(planned.concurrency or 1, speed))
                record(point, facts.loads.index(planned.load), planned.concurrency, status, [path])
    frame = load_results(run).fillna({"median_ttft_ms": 0})
    columns = ["measurement_id", "load_id", "repeat", "status", "median_ttft_ms"]
    assert sorted(map(tuple, frame[columns].to_numpy())) == sorted((key, *rest) for key, rest in expected.items())

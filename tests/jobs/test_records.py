"""A run's files: lost, damaged, read, added to, and left by an older release."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import srtslurm
from srtslurm import Run, UserError
from srtslurm.jobs import bundle, control
from srtslurm.rundir.points import read_facts
from srtslurm.rundir.runs import read_run
from srtslurm.site.cluster import Cluster
from tests.conftest import ROOT
from tests.jobs.builders import measurements, point, processes, recipe, statuses, track, until

LAST_RELEASE_OF_FORMAT_1 = "128bab2"


def start(path, *points):
    control.submit_due(track(bundle.write(path, points, Cluster(), local=True)))
    return Run(path)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    run = srtslurm.submit(
        recipe(folder / "sweep.yaml", concurrencies=(2, 4, 8)), folder / "run", local=True, simulate=True
    )
    assert run.wait()
    return run.path


def test_a_refused_resume_changes_nothing(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("MAX_BATCH", "512")
    run = start(tmp_path / "run", point(argv=["false"], environment=("MAX_BATCH",)))
    assert not run.wait()
    monkeypatch.delenv("MAX_BATCH")
    assert "MAX_BATCH from the environment" in cli("resume", run.path, status=1).stderr
    assert json.loads(cli("status", run.path, "--json", status=1).stdout)["status"] == "failed"
    monkeypatch.setenv("MAX_BATCH", "1024")
    with pytest.raises(UserError, match="MAX_BATCH has changed"):
        run.resume()
    assert run.status()["p"].status == "failed"


def test_a_result_that_was_deleted_or_emptied_is_measured_again(measured, tmp_path, cli):
    run = Run(shutil.copytree(measured, tmp_path / "run", symlinks=True))
    (deleted, _), (emptied, _), kept = sorted(measurements(run.path).items())
    deleted.unlink()
    emptied.write_text("")
    (status,) = run.status().values()
    assert status.status in ("missing", "unreadable")
    assert "results_concurrency_" in status.failure.error
    cli("resume", run.path)
    after = measurements(run.path)
    assert len(after) == 3
    assert kept in after.items()
    assert list(run.results()["status"]) == ["ok"] * 3


@pytest.mark.parametrize("damage", ["", "[]", '{"time": "soon", "status": 3}', "new field"])
def test_any_damaged_file_of_a_live_run_is_named_and_the_job_can_be_cancelled(tmp_path, damage):
    run = start(tmp_path / "run", point(argv=["sleep", "600"]))
    try:
        until(lambda: run.status()["p"].status == "running")
        names = ["run.json", "points/p/state.json", "points/p/point.json", "jobs/p/submissions/1/submission.json"]
        for name in names:
            path = run.path / name
            path.write_text(json.dumps(json.loads(path.read_text()) | {"new": 1}) if damage == "new field" else damage)
        run.status()
        named = {str(error.path.relative_to(run.path)) for error in run.damaged}
        expected = set() if damage == "new field" else set(names)
        assert named - {"points/p/state.json"} == expected - {"points/p/state.json"}  # which the supervisor rewrites
    finally:
        assert run.cancel() == control.Cancellation(["p"], [])
    until(lambda: not processes(run.path), 30)


def test_every_command_names_a_damaged_file_and_carries_on(measured, tmp_path, cli):
    run = shutil.copytree(measured, tmp_path / "run", symlinks=True)
    for name in ("points/sweep/state.json", "jobs/sweep/submissions/1/submission.json"):
        (run / name).write_text("")
    for command in ("status", "wait", "cancel", "resume"):
        warnings = cli(command, run).stderr
        assert "state.json" in warnings
        assert "submission.json" in warnings
    cli("logs", run)


def test_a_resumed_job_has_the_saved_variables_and_fresh_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("CONC_LIST", "4,8")
    monkeypatch.setenv("HF_TOKEN", "first-secret-value")
    script = f'echo "$CONC_LIST,$LATER,$HF_TOKEN" >>{tmp_path}/seen; false'
    run = start(tmp_path / "run", point(argv=["sh", "-c", script]))
    assert not run.wait()
    monkeypatch.delenv("CONC_LIST")
    monkeypatch.setenv("LATER", "1")
    monkeypatch.setenv("HF_TOKEN", "second-secret-value")
    run.resume()
    run.wait()
    assert (tmp_path / "seen").read_text().split() == ["4,8,,first-secret-value", "4,8,,second-secret-value"]
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"secret-value" in path.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in run.path.glob("environments/*")] == [0o600]


def test_reading_a_run_writes_nothing(tmp_path, cli):
    run = start(tmp_path / "run", point(argv=["false"]))
    until(lambda: run.status()["p"].status == "failed" and not processes(run.path))
    before = files(run.path)
    run.status()
    run.results()
    cli("status", run.path, status=1)
    cli("logs", run.path, "--follow")
    assert files(run.path) == before


def test_only_a_newer_format_asks_for_an_upgrade(tmp_path, cli):
    assert statuses(cli, ROOT / "tests/results/data/format-1")["stored_sizes_0"]["status"] == "ok"
    folder = bundle.write(tmp_path / "run", [point()], Cluster())
    folder.manifest.write_text(json.dumps(json.loads(folder.manifest.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="upgrade srtslurm"):
        Run(folder.path)


def test_of_batches_added_at_once_each_gets_its_own_number_and_folders(tmp_path):
    folder = bundle.write(tmp_path / "run", [point()], Cluster(), local=True)
    together = threading.Barrier(4)

    def add(word):
        run = read_run(folder)
        together.wait()
        while not bundle.append(run, [point(argv=["sh", "-c", f"echo {word} >>{tmp_path}/ran"])], Cluster()):
            run = read_run(folder)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, "abcd"))
    batches = read_run(folder).batches
    names = [name for batch in batches for name in batch.point_names()]
    assert sorted(names) == sorted(path.name for path in folder.points.iterdir())
    assert sorted(names) == sorted(path.name for path in folder.jobs.iterdir())
    assert [read_facts(folder.point(name)).batch for name in names] == [1, 2, 3, 4, 5]
    assert len(list(folder.path.glob("environments/*"))) == 5
    assert Run(folder.path).wait()
    assert sorted((tmp_path / "ran").read_text().split()) == list("abcd")


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    """A folder that holds the last release to write format 1."""
    argv = ["git", "-C", ROOT, "archive", LAST_RELEASE_OF_FORMAT_1, "srtslurm", "templates"]
    archive = subprocess.run(argv, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize(
    "where", [pytest.param("local", marks=pytest.mark.slow), pytest.param("slurm", marks=pytest.mark.slurm)]
)
def test_a_run_of_format_1_that_was_stopped_midway_resumes(old_release, tmp_path, cli, request, where):
    options = ["--local"] if where == "local" else []
    if where == "slurm":
        request.getfixturevalue("slurm")
    variants = {"override_a": {"name": "first"}, "override_b": {"simulation": {"faults": {"decode": "hang:40"}}}}
    file = recipe(tmp_path / "sweep.yaml", concurrencies=(2, 64), variants=variants)
    path = tmp_path / "run"
    old = [sys.executable, "-c", "from srtslurm.cli.app import main; main()"]
    argv = [*old, "submit", f"{file}:override_*", "--simulate", "--output", path, *options]
    with subprocess.Popen(argv, cwd=old_release):
        until(lambda: list(path.glob("points/*/fault-decode")))
        run = Run(path)
        until(lambda: [each.status for each in run.status().values()] == ["ok", "running"])
        assert len(run.cancel().cancelled) >= 1
    assert json.loads((path / "run.json").read_text())["format"] == 1
    before = measurements(path)
    assert len(before) == 3
    lost = min(before)
    lost.unlink()
    del before[lost]
    cli("resume", path, "--wait")
    assert before.items() < measurements(path).items()
    assert list(run.results()["status"]) == ["ok"] * 4
    with pytest.raises(UserError, match="cannot grow"):
        bundle.require_appendable(run.tracker().run)

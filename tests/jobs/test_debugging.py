"""Looking into a job: its progress, a shell beside a step, a step run again, and why it will not start."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from srtslurm import Run
from srtslurm.jobs import bundle, control, staging
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container
from srtslurm.site.cluster import Cluster
from tests.jobs.builders import point, recipe, track, until
from tests.runtime.test_containers import image  # noqa: F401 - a fixture


@pytest.mark.parametrize(
    "where",
    ["local", pytest.param("none", marks=pytest.mark.slurm), pytest.param("apptainer", marks=pytest.mark.slurm)],
)
def test_a_held_point_can_be_entered_and_its_step_run_again(cli, tmp_path, request, monkeypatch, where):
    planned = point(
        argv=["sh", "-c", 'echo "ran with $FLAVOUR"; exit 3'],
        env={"FLAVOUR": "a 'b' $c", "HF_TOKEN": tokens.secret("token")},
        secrets={"token": "made-up-secret"},
    )
    cluster = Cluster(container_runtime="none")
    as_user = []
    if where != "local":
        as_user = [request.getfixturevalue("slurm").path / "as-user"]
    if where == "apptainer":
        root = str(request.getfixturevalue("image"))
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{request.getfixturevalue('tool')('apptainer')}/bin")
        cluster = Cluster(container_runtime="apptainer", container_args=("--userns",))
        steps = tuple(replace(step, container=Container(root)) for step in planned.plan.steps)
        planned = replace(planned, plan=replace(planned.plan, steps=steps), images=(root,))
    options = BatchOptions(hold_on_failure_s=600)
    folder = bundle.write(tmp_path / "run", [planned], cluster, options, local=where == "local")
    control.submit_due(track(folder))
    run = Run(folder.path)
    try:
        until(lambda: run.status()["p"].held or run.status()["p"].resumable)
        assert "srtslurm shell" in cli("status", run.path, status=1).stdout
        look = 'echo "$FLAVOUR,$HF_TOKEN,$A"; cat /proc/sys/kernel/hostname; exit 7'
        seen, host = cli("shell", run.path, "p", "-c", look, status=7).stdout.splitlines()
        assert seen == "a 'b' $c,made-up-secret," + ("image" if where == "apptainer" else "")
        assert host.startswith("node") == (where != "local")
        with (tmp_path / "typed").open("w+") as typed:
            typed.write('echo "$FLAVOUR"\n')
            typed.seek(0)
            assert cli("shell", run.path, "p", "task", stdin=typed).stdout == "a 'b' $c\n"
        again = subprocess.run(
            [*as_user, folder.point("p").script("task")], capture_output=True, text=True, cwd=tmp_path
        )
        assert (again.returncode, again.stdout) == (3, "ran with a 'b' $c\n")
    finally:
        run.cancel()
    assert run.status()["p"].status == "failed"
    assert "--hold-on-failure" in cli("shell", run.path, "p", status=1).stderr


@pytest.mark.slow
def test_status_shows_how_far_a_measurement_has_come(cli, tmp_path):
    file = recipe(tmp_path / "sweep.yaml", concurrencies=[64], simulation={"faults": {"decode": "hang:150"}})
    with cli.start("submit", file, "--local", "--simulate", "--output", "run") as process:
        try:
            until(lambda: list(tmp_path.glob("run/points/*/fault-decode")))
            run = Run(tmp_path / "run")
            until(lambda: (progress := run.status()["sweep"].progress) and progress.done)
            assert re.search(r"at concurrency 64: \d+ of \d+ requests", cli("status", run.path).stdout)
        finally:
            process.terminate()


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"directives": {"qos": "short"}, "limit_s": 3600}, "lower slurm.time_limit"),
        ({"directives": {"qos": "small"}, "nodes": (3,)}, "more than one job may have"),
    ],
)
def test_status_names_a_queue_reason_that_never_clears(slurm, cli, tmp_path, options, words):
    folder = bundle.write(tmp_path / "run", [point(**options)], Cluster(container_runtime="none"))
    control.submit_due(track(folder))
    until(lambda: Run(folder.path).status()["p"].failure)
    shown = cli("status", folder.path).stdout
    assert "waiting will not clear" in shown
    assert words in shown


@pytest.mark.slurm
def test_resume_recovers_from_a_python_that_was_deleted_while_the_job_was_queued(slurm, cli, tmp_path, monkeypatch):
    gone = tmp_path / "venv/bin/python"
    gone.parent.mkdir(parents=True)
    gone.symlink_to(sys.executable)
    planned = point(argv=[tokens.PYTHON, "-c", "import msgspec"], directives={"hold": ""})
    with monkeypatch.context() as patched:
        patched.setattr(staging, "pythons", lambda _: {os.uname().machine: str(gone)})
        folder = bundle.write(tmp_path / "run", [planned], Cluster(container_runtime="none"))
    control.submit_due(track(folder))
    gone.unlink()
    run = Run(folder.path)
    slurm.run("scontrol", "release", run.status()["p"].job_id)
    assert str(gone) in cli("wait", run.path, status=1).stderr
    cli("resume", run.path)
    slurm.run("scontrol", "release", run.status()["p"].job_id)
    assert run.wait()

"""Runs on this machine, through the command line."""

import json
import os
import signal

import pytest

from srtslurm.jobs import bundle, control
from srtslurm.site.cluster import Cluster
from tests.jobs.builders import measurements, point, point_statuses, processes, recipe, statuses, track, until


def seen(cli, run):
    return [each["status"] for each in statuses(cli, run).values()]


def start_stuck(cli, tmp_path):
    """Two jobs, the first of which hangs in its second measurement."""
    variants = {"override_a": {"simulation": {"faults": {"decode": "hang:40"}}}, "override_b": {"name": "second"}}
    file = recipe(tmp_path / "sweep.yaml", concurrencies=(2, 64), variants=variants)
    process = cli.start("submit", f"{file}:override_*", "--local", "--simulate", "--output", "run")
    until(lambda: process.poll() is not None or list(tmp_path.glob("run/points/*/fault-decode")))
    return process


@pytest.mark.parametrize("installed", [False, True])
def test_without_slurm_the_error_names_the_way_to_try_it(cli, tmp_path, command, installed):
    if installed:
        command("sbatch", "echo 'sbatch: fatal: Could not establish a configuration source' >&2; exit 1")
    refused = cli("submit", recipe(tmp_path / "sweep.yaml"), env={"PATH": str(tmp_path / "stand-ins")}, status=1)
    assert "--local --simulate" in refused.stderr
    assert not (tmp_path / "outputs").exists()


def test_progress_in_a_log_is_a_line_for_each_change_of_status(cli, tmp_path):
    done = cli("submit", recipe(tmp_path / "é a.yaml"), "--local", "--simulate", "--output", "rün 1")
    *progress, summary = done.stderr.splitlines()
    assert [line.split(": ")[1].split()[0] for line in progress if "] " in line] in (["running", "ok"], ["ok"])
    assert summary == "1 ok (simulated)"


def test_a_run_goes_ahead_with_nobody_reading_and_in_an_ascii_locale(cli, tmp_path):
    file = recipe(tmp_path / "sweep.yaml", variants={"override_a": {"name": "é"}})
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with cli.start("submit", file, "--local", "--simulate", "--output", "run", env=locale) as process:
        process.stdout.close()
        process.stderr.close()
    assert (process.returncode, seen(cli, tmp_path / "run")) == (0, ["ok"])


@pytest.mark.parametrize("how", ["ctrl-c", "cancel", "kill"])
def test_an_interrupted_run_leaves_nothing_behind_and_resumes(cli, tmp_path, how):
    run = tmp_path / "run"
    with start_stuck(cli, tmp_path) as process:
        assert seen(cli, run) == ["running", "pending"]
        if how == "ctrl-c":
            process.send_signal(signal.SIGINT)
        elif how == "cancel":
            cli("cancel", run)
        else:
            (submission,) = run.glob("jobs/*/submissions/1/submission.json")
            os.kill(json.loads(submission.read_text())["process"][0], signal.SIGKILL)
        process.communicate(timeout=60)
    assert process.returncode == 1
    assert seen(cli, run) == (["lost", "ok"] if how == "kill" else ["cancelled", "cancelled"])
    until(lambda: not processes(run), 20)
    before = measurements(run)
    cli("resume", run)
    assert seen(cli, run) == ["ok", "ok"]
    assert before
    assert before.items() < measurements(run).items()


def test_a_packed_point_fails_alone_says_why_and_resumes_alone(cli, tmp_path):
    variants = {"zip_override_x": {"simulation": [{"faults": {"decode": "oom"}}, {"load_time_s": 0}]}}
    file = recipe(tmp_path / "sweep.yaml", variants=variants)
    run = cli("submit", file, "--local", "--simulate", "--pack", status=1).stdout.strip()
    failed, well = statuses(cli, run).values()
    assert (failed["status"], well["status"], failed["job_id"]) == ("failed", "ok", well["job_id"])
    assert "out of memory" in cli("status", run, status=1).stdout
    assert "torch.OutOfMemoryError" in cli("logs", run).stdout
    assert "use one of" in cli("logs", run, "*", "zzz", status=1).stderr
    before = measurements(run)
    cli("resume", run)
    assert len(measurements(run)) == 4
    assert before.items() < measurements(run).items()
    assert "Nothing to submit" in cli("resume", run).stderr


def test_a_detached_job_can_be_followed_and_cancelled_from_elsewhere(cli, tmp_path):
    talk = point(
        argv=[
            "sh",
            "-c",
            'echo first; until [ -e "$0" ]; do sleep 0.1; done; echo second; exec sleep 600',
            str(tmp_path / "go"),
        ]
    )
    folder = bundle.write(tmp_path / "run", [talk], Cluster(), local=True)
    control.submit_due(track(folder))
    try:
        with cli.start("logs", folder.path, "p", "task", "--follow") as follower:
            lines = iter(follower.stdout)
            assert "first\n" in lines
            (tmp_path / "go").touch()
            assert "second\n" in lines
            cli("cancel", folder.point("p").path)
    finally:
        control.cancel(track(folder))
    assert point_statuses(folder)["p"].status == "cancelled"


def test_status_loads_no_heavy_library(cli, tmp_path):
    folder = bundle.write(tmp_path / "run", [point()], Cluster())
    imports = cli("status", folder.path, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "srtslurm.jobs.status" in imports
    assert not [name for name in ("pandas", "submitit", "jinja2") if name in imports]


def test_a_folder_that_is_no_run_is_named(cli, tmp_path):
    assert f"{tmp_path} is not a run" in cli("status", tmp_path, status=1).stderr


def test_doctor_tries_flags_on_the_engines_parser(cli, tmp_path, command):
    """The parser here is a stand-in that knows three flags."""
    (tmp_path / "sglang/srt").mkdir(parents=True)
    (tmp_path / "sglang/srt/server_args.py").write_text(
        "class ServerArgs:\n"
        "    def add_cli_args(parser):\n"
        "        for flag in ('--model-path', '--tp-size', '--page-size'): parser.add_argument(flag)\n"
    )
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: none\n")
    roles = {"agg": {"nodes": 1, "workers": 1, "gpus": 1, "args": {"page-size": 64}}}
    file = recipe(tmp_path / "sweep.yaml", model={"path": str(tmp_path)}, roles=roles, frontend={"type": "sglang"})
    check = ("doctor", file, "--local", "--check-flags")
    cli(*check, env={"PYTHONPATH": str(tmp_path)})
    refused = cli(*check, "--set", "roles.agg.args.removed-flag=1", env={"PYTHONPATH": str(tmp_path)}, status=1)
    assert "--removed-flag" in refused.stderr

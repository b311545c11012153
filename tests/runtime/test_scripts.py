"""Each step is shown as a person would type it, and can be run again or entered."""

import os
import signal
import subprocess
from dataclasses import replace

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Job, Step
from srtslurm.runtime import scripts

ODD = 'it\'s "$(odd)"\nEND\n\\ é'


def run_script(rig, path, *arguments, **env):
    command = ["bash", path, *arguments]
    done = subprocess.run(command, env=os.environ | env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_failed_point_is_held_and_its_step_runs_again_as_it_did(rig):
    env = {"ODD": ODD, "A": f"Bearer {tokens.secret('key')}!", "HF_TOKEN": tokens.from_environment("MINE")}
    script = 'printf "%s|" "$ODD" "$A" "$HF_TOKEN" "$FIRST" "$1" "$SLURMD_NODENAME"; [ -n "$AGAIN" ]'
    step = rig.shell("task", script, ODD, env=env, preamble="export FIRST=1", nodes=(1,), after=("worker",))
    secrets = {"secrets": {"key": "hunter22"}, "env": {"MINE": "sesame99"}}
    rig.start(rig.server("worker", 9000), step, hold_on_failure_s=600, **secrets)
    rig.until(lambda: rig.state.get("held_until"))
    assert rig.state["status"] == "failed" and "stopped" not in rig.log("worker")

    node = rig.state["provenance"]["nodes"][1] if rig.cluster else ""
    again = run_script(rig, rig.point.script("task"), AGAIN="1", MINE="sesame99")
    assert again == f"{ODD}|Bearer hunter22!|sesame99|1|{ODD}|{node}|"
    entered = run_script(rig, rig.point.shell_script("task"), "sh", "-c", 'printf %s "$ODD$FIRST"', MINE="sesame99")
    assert entered == f"{ODD}1"

    saved = rig.point.script("task").read_text()
    assert "hunter22" not in saved and "sesame99" not in saved
    heading = [line[2:] for line in (rig.point.logs / "task.log").read_text().splitlines() if line.startswith("# ")]
    assert heading == saved.splitlines()[1:]
    rig.signal(signal.SIGTERM)
    assert rig.finish("failed")["failure"]["step"] == "task"


def test_a_client_that_is_run_again_leaves_its_results_alone(local):
    client = local.benchmark(1, go_after=(), silent=True)
    argv = ("sh", "-c", 'date +%N > "$(cat "$0")"', f"{tokens.FILES}/where")
    local(replace(client, argv=argv, files={"where": f"{tokens.LOGS}/results_concurrency_1.json"}))
    run_script(local, local.point.script("benchmark"))
    assert local.statuses() == {None: "ok"} and (local.point.path / "rerun/results_concurrency_1.json").exists()


def test_a_preview_shows_srun_the_container_and_the_variables_with_tokens_for_the_rest():
    argv = ("serve", "--host", tokens.ip(1), "--port", tokens.port(8000), f"--log={tokens.LOGS}/x")
    env = {"A": "b c", "HF_TOKEN": tokens.from_environment("HF_TOKEN")}
    step = Step("decode-0", "decode", argv, (1,), env=env, container=Container("org/image:1", ("/m:/model",)))
    text = scripts.preview(step, Job("j", (), (2,)))
    shown = ["export A='b c'", "--host '<<ip:1>>'", "--port 8000", "--log=/logs/x", "--nodelist=<<host:1>>"]
    assert not [each for each in (*shown, "--container-image=org/image:1", "/m:/model") if each not in text]


def test_a_failed_preamble_stops_a_step_that_is_run_again_but_not_its_shell(local):
    local.start(local.shell("task", "echo ran", preamble="(exit 3)"))
    local.finish("failed")
    again = subprocess.run(["bash", local.point.script("task")], capture_output=True, text=True)
    assert (again.returncode, again.stdout) == (3, "")
    assert run_script(local, local.point.shell_script("task"), "printenv", "PYTHONUNBUFFERED") == "1\n"

"""No healthy job is killed, and no dead one is waited for."""

import os
import shutil
import sys

import pytest

from srtslurm.rundir.steps import Probe

OUT_OF_MEMORY = {"out of memory": "lower the batch"}


def generation(rig, status):
    answer = {"usage": {"completion_tokens": 1}} if status == 200 else "boom"
    router = rig.server("router", 8000, answers={"/x": (status, answer)}, role="frontend", worker=None)
    return router, rig.gate(Probe("generate", rig.url(8000, "/x"), body={}, patience_s=1), after=("router",))


def test_a_deployment_that_cannot_generate_fails_and_quotes_its_workers(local):
    script = 'while :; do n=$((n + 1)); echo "ValueError: no transfer for room ${n}f3"; sleep 0.05; done'
    worker = local.shell("decode-0", script, service=True, worker=0)
    error = local(worker, *generation(local, 500), status="failed")["failure"]["error"]
    assert "generate nothing" in error and "answers 500 boom" in error
    assert "decode-0 said: ValueError: no transfer for room" in error


@pytest.mark.parametrize("sign", ["bar", "compiler"])
def test_a_first_request_that_compiles_is_given_its_time(local, tmp_path, sign):
    compiler = shutil.copy(shutil.which("sleep"), tmp_path / "ptxas")
    scripts = {
        "bar": 'for n in $(seq 30); do printf "\\rDeepGEMM warmup: $n%%| $n/100"; sleep 0.1; done',
        "compiler": f"{compiler} 3",
    }
    worker = local.shell("worker", f"{scripts[sign]}; echo compiled; sleep 600", service=True, worker=0)
    local(worker, *generation(local, 503), status="failed")
    assert "compiled" in local.log("worker")


def test_a_suspect_line_that_the_step_gets_over_ends_nothing(local):
    script = "echo out of memory; for word in a b c d e f g h i j up; do sleep 0.2; echo $word; done; sleep 600"
    worker = local.shell("worker", script, service=True, suspect=OUT_OF_MEMORY, probes=(Probe("log", "^up"),))
    local(worker, stalled_start_s=1.5)


@pytest.mark.parametrize(("end", "words"), [("sleep 600", "no sign of life for 0.5 s"), ("exit 1", "status 1")])
def test_a_suspect_line_explains_a_stall_or_an_exit(local, end, words):
    script = f"echo CUDA out of memory; echo shutting down; {end}"
    worker = local.shell("worker", script, service=True, suspect=OUT_OF_MEMORY, probes=(Probe("log", "^up"),))
    failure = local(worker, stalled_start_s=0.5, status="failed")["failure"]
    assert words in failure["error"] and failure["error"].endswith("CUDA out of memory")
    assert (failure["step"], failure["fix"]) == ("worker", "lower the batch")


def test_a_worker_whose_parallelism_is_not_the_planned_one_ends_the_point(local):
    facts = {"log_facts": {"tp": r"tp_size=(\d+)"}, "expected_facts": {"tp": 2}}
    worker = local.shell("worker", "echo tp_size=8; sleep 600", service=True, **facts)
    assert (
        "logs tp as 8, where 2 was planned" in local(local.plan(worker, hold=True), status="failed")["failure"]["error"]
    )


def test_a_step_saves_its_report_before_it_is_signalled(rig):
    script = "trap 'echo lost; exit' TERM; echo up; read _; sleep 0.3; trap - TERM; echo saved; sleep 600"
    rig(rig.shell("worker", script, service=True, probes=(Probe("log", "^up"),), drained="^saved"))
    assert "saved" in rig.log("worker") and "lost" not in rig.log("worker")


def test_a_step_hears_every_signal(rig):
    code = "import signal; print([signal.getsignal(n) == signal.SIG_IGN for n in (signal.SIGINT, signal.SIGQUIT)])"
    rig(rig.shell("task", 'exec "$@"', sys.executable, "-c", code))
    assert rig.log("task").strip() == "[False, False]"


def test_an_ordinary_stop_is_polite_and_needs_no_kill(rig):
    rig(rig.server("one", 9000), rig.server("two", 9001, 1))
    assert "stopped politely" in rig.log("one") and "stopped politely" in rig.log("two")
    assert "killing" not in rig.log()


@pytest.mark.slurm
def test_a_launch_that_cannot_reach_the_controller_is_tried_again(cluster):
    srun = cluster.run.path / "srun"
    refusal = "srun: error: Unable to confirm allocation for job 1: Socket timed out on send/recv operation"
    once = f'[[ $* == *job-name=worker* ]] && mkdir "$0.once" 2>/dev/null && echo "{refusal}" >&2 && exit 1'
    srun.write_text(f'#!/bin/bash\n{once}\nexec {shutil.which("srun")} "$@"\n')
    srun.chmod(0o755)
    cluster(cluster.server("worker", 9000), env={"PATH": f"{srun.parent}:{os.environ['PATH']}"})
    assert "did not answer; trying again" in cluster.log() and len(cluster.pids("worker")) == 1

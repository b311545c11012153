"""Each fault ends with the right status and cause, keeps what was measured, and leaves nothing running."""

import json
import os
import shutil
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Probe, Restart, Scrape, Step


def events(rig):
    return [(entry["event"], entry["concurrency"]) for entry in rig.state["disruptions"]]


def test_a_crash_while_loading_shows_the_first_real_error(rig):
    lines = (
        "WARNING ImportError: optional\nTraceback (most recent call last):\nValueError: bad size\nRuntimeError: died"
    )
    worker = rig.shell("worker", 'echo "$1"; exit 1', lines, service=True, nodes=(1,), probes=(Probe("log", "ready"),))
    state = rig(worker, rig.server("other", 9000, env={"LOAD_S": "600"}), status="failed")
    assert state["failure"] == {
        "step": "worker",
        "node": state["provenance"]["nodes"][-1],
        "error": "exited with status 1: ValueError: bad size",
        "fix": "see logs/worker.log",
    }


def test_a_service_that_exits_with_0_is_a_failure(rig):
    state = rig(rig.shell("worker", "true", service=True), rig.shell("task", "sleep 600"), status="failed")
    assert "should have kept running" in state["failure"]["error"]


def test_a_fatal_line_ends_the_point_though_the_step_lives(rig):
    script = r"printf 'fine\n\033[31m[TP0] CUDA out of memory\033[0m.\nNCCL error\n'; sleep 600"
    worker = rig.shell("worker", script, service=True, fatal={"NCCL": "no", "out of memory": "lower the batch"})
    failure = rig(worker, rig.shell("task", "sleep 600"), status="failed")["failure"]
    assert (failure["error"], failure["fix"]) == ("[TP0] CUDA out of memory.", "lower the batch")


def test_a_hung_worker_runs_out_of_time(rig):
    failure = rig(rig.server("worker", 9000, env={"LOAD_S": "600"}, timeout_s=0.3), status="failed")["failure"]
    assert "was not ready within 0.3 s" in failure["error"] and "connection refused" in failure["error"]


@pytest.mark.parametrize(
    ("answer", "fields", "words"),
    [
        ((503, "no workers"), {"kind": "generate", "body": {}}, "answers 503 no workers"),
        ((200, {"choices": [{"text": ""}]}), {"kind": "generate", "body": {}}, "generated nothing"),
        ((200, "<html>"), {"kind": "count", "items": "all"}, "something unexpected"),
        (
            (200, {"all": [{"url": "a:1"}]}),
            {"kind": "count", "items": "all", "count": 2, "members": {"decode-0": "a:1", "decode-1": "b:1"}},
            "1 of 2, missing decode-1",
        ),
    ],
    ids=["503", "no tokens", "not JSON", "missing"],
)
def test_a_router_that_is_up_but_not_serving(local, answer, fields, words):
    gate = local.gate(Probe(target=local.url(8000, "/x"), **fields), after=("router",), timeout_s=0.7)
    state = local(local.server("router", 8000, answers={"/x": answer}), gate, status="failed")
    assert words in state["failure"]["error"]
    assert not state["url"]


@pytest.mark.parametrize("source", ["recipe", "submitter", None])
def test_a_server_that_wants_a_key_gets_it_or_fails_at_once(local, source):
    router = local.server("router", 8000, env={"KEY": "sesame"}, answers={"/x": (200, {"choices": [{"text": "a"}]})})
    env = {"OPENAI_API_KEY": tokens.secret("key")} if source == "recipe" else {}
    gate = local.gate(Probe("generate", local.url(8000, "/x"), body={}), after=("router",), env=env)
    exported = {"OPENAI_API_KEY": "sesame" if source == "submitter" else ""}
    state = local(router, gate, secrets={"key": "sesame"}, env=exported, status="ok" if source else "failed")
    assert source or "OPENAI_API_KEY" in state["failure"]["fix"]
    assert "sesame" not in local.log() + json.dumps(state)


def test_a_task_that_overruns(local):
    failure = local(local.shell("install", "echo fetching; sleep 600", timeout_s=0.3), status="failed")["failure"]
    assert failure["error"].startswith("did not finish within 0.3 s")


def test_a_taken_port_is_named_before_launch(local):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        state = local(local.server("worker", 9000, ports=(str(port),)), status="failed")
    assert state["failure"]["error"] == f"port {port} is already in use"
    assert not state["steps"]


def test_a_worker_killed_while_measuring_and_the_attempt_after(rig):
    worker = rig.server("worker", 9000, scrape=Scrape(rig.url(9000, "/metrics"), {"n": "requests"}))
    steps, hold = (worker, rig.benchmark(1, 10, go_after=("worker",))), rig.hold(10)
    rig.start(*steps)
    rig.until_measuring(10)
    rig.until(lambda: rig.point.metrics.exists() and '"concurrency": 10' in rig.point.metrics.read_text())
    rig.kill("worker")
    failure = rig.finish("failed")["failure"]
    assert failure["step"] == "worker" and "SIGKILL" in failure["error"]
    first = rig.measurements()
    assert list(first) == [1]

    hold.unlink()
    state = rig(*steps)
    assert rig.measurements()[1] == first[1] and rig.statuses() == {1: "ok", 10: "ok"}
    assert (rig.point.logs / "benchmark/requests_concurrency_1.parquet").exists()
    samples = map(json.loads, rig.point.metrics.read_text().splitlines())
    assert 1 in {sample["concurrency"] for sample in samples if sample["time"] < state["started"]}
    assert [each.origin.attempt for _, each in sorted(rig.measurements().items())] == [1, 2]
    assert json.loads((rig.point.attempts / "1/state.json").read_text())["failure"] == failure
    assert (rig.point.attempts / "1/logs/worker.log").exists() and len(rig.pids("worker")) == 1

    assert rig(*steps) == state  # a point that is ok is left alone


def test_a_restart_takes_the_whole_worker_and_spoils_only_what_it_touched(rig):
    rule = {"worker": 0, "restart": Restart("on-failure", 1, 0.05)}
    steps = (rig.server("lead", 9000, **rule), rig.server("follow", 9001, 1, **rule), rig.server("other", 9002))
    gate = rig.gate(Probe("http", rig.url(9002, "/routed")), after=("lead", "follow", "other"))
    steps += (gate, rig.benchmark(1, 2, 3, go_after=("gate",)))
    hold = rig.hold(2)
    rig.start(*steps)
    rig.until_measuring(2)
    rig.kill("follow")
    rig.until(lambda: events(rig).count(("restarted", 2)) == 2)
    assert rig.log("other").count("/routed") == 3
    hold.unlink()
    assert "concurrency 2" in rig.finish("failed")["failure"]["error"]
    assert [len(rig.pids(name)) for name in ("lead", "follow", "other")] == [2, 2, 1]
    assert rig.statuses() == {1: "ok", 2: "disrupted", 3: "ok"}
    assert "disrupted" in (rig.point.logs / "benchmark/results_concurrency_2.json").read_text()

    rig(*steps)
    assert rig.statuses() == {1: "ok", 2: "ok", 3: "ok"}
    assert [path.name for path in rig.point.attempts.glob("1/logs/benchmark/results*")] == [
        "results_concurrency_2.json"
    ]


@pytest.mark.parametrize(("policy", "code", "runs"), [("on-failure", 1, 3), ("on-failure", 0, 1), ("always", 0, 3)])
def test_restarts_follow_their_policy_and_run_out(local, policy, code, runs):
    worker = local.shell("worker", f"echo run; exit {code}", service=True, restart=Restart(policy, 2, 0.01))
    local(local.plan(worker, hold=True), status="failed")
    assert local.log("worker").count("run") == runs


@pytest.mark.parametrize(
    ("silent", "statuses"), [(False, {1: "ok", 2: "disrupted", 3: "disrupted"}), (True, {None: "disrupted"})]
)
def test_all_that_is_measured_without_a_lost_worker_is_marked(local, silent, statuses):
    hold = local.hold(2)
    local.start(
        local.server("worker", 9000, critical=False), local.benchmark(1, 2, 3, go_after=("worker",), silent=silent)
    )
    local.until(lambda: list(local.point.logs.glob("*/results*"))) if silent else local.until_measuring(2)
    local.kill("worker")
    local.until(lambda: events(local))
    hold.unlink()
    local.finish("failed")
    assert local.statuses() == statuses
    assert not silent or local.measurements()[None].undisturbed == ("benchmark/results_concurrency_1.json",)


def test_a_worker_that_may_be_lost_is_not_waited_for(local):
    lost = local.shell("lost", "exit 1", service=True, worker=1, critical=False, probes=(Probe("log", "ready"),))
    count = Probe("count", local.url(8000, "/x"), items="all", count=2, members={"lost": "b"})
    router = local.server("router", 8000, answers={"/x": (200, {"all": [{}]})})
    local(
        lost,
        router,
        local.gate(count, after=("lost", "router")),
        local.benchmark(1, go_after=("gate",)),
        status="failed",
    )
    assert local.statuses() == {1: "disrupted"}


def test_losing_a_monitor_spoils_nothing(local):
    monitor = local.shell(
        "monitor", "exit 1", role="service", service=True, critical=False, probes=(Probe("log", "up"),)
    )
    assert not local(monitor, local.benchmark(1, go_after=("monitor",)))["disruptions"]


def test_a_monitor_that_cannot_start_fails_alone(local):
    monitor = Step("monitor", "service", ("no-such-exporter",), (0,), critical=False)
    state = local(monitor, local.benchmark(1, go_after=("monitor",)))
    assert "no-such-exporter is not on this node" in local.log()
    assert state["steps"]["monitor"]["started"] is None


def test_stubborn_steps_are_killed_together(rig):
    servers = [rig.server(f"worker-{port}", port, env={"STUBBORN": "1"}) for port in (9000, 9001, 9002)]
    rig(*servers, stop_grace_s=0.5)
    assert rig.log().count("killing") == 1 and "worker-9000, worker-9001, worker-9002" in rig.log()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGUSR2, "timeout"), (signal.SIGINT, "cancelled"), (signal.SIGKILL, "running")]
)
def test_a_signal_keeps_what_was_measured_and_still_tears_down(rig, number, status):
    strays = 'setsid sleep 600 & echo "$1"; sleep 600'
    steps = [rig.server("worker", 9000), rig.shell("strays", strays, tokens.SCRATCH, service=True)]
    teardown = rig.shell("teardown", 'echo done >> "$1"', f"{tokens.POINT}/torn")
    plan = rig.plan(*steps, rig.benchmark(1, 2, go_after=("worker",)), teardown=(teardown,))
    rig.hold(2)
    rig.start(plan, replace(plan, name="next"))
    rig.until_measuring(2)
    rig.signal(number)
    rig.finish(status)
    assert list(rig.measurements()) == [1]
    assert (rig.point.path / "torn").read_text() == "done\n"
    assert not Path(rig.log("strays").split()[0]).parent.exists()
    assert not rig.run.point("next").state.exists()


def test_a_local_time_limit(local):
    state = local(local.server("worker", 9000, env={"LOAD_S": "600"}), time_limit_s=1, status="timeout")
    assert "time limit" in state["failure"]["error"]


def test_a_full_disk_fails_the_point(local):
    local.point.logs.mkdir()
    (local.point.logs / "worker.log").symlink_to("/dev/full")
    state = local(local.plan(local.server("worker", 9000), hold=True), status="failed")
    assert "No space left" in state["failure"]["error"]


@pytest.mark.slurm
class TestUnderSlurm:
    def measuring(self, rig, **options):
        teardown = rig.shell("teardown", 'echo done >> "$1"', f"{tokens.POINT}/torn", nodes=(0, 1))
        worker = rig.server("worker", 9000, 1, {"SCRATCH": tokens.SCRATCH})
        hold = rig.hold(2)
        rig.start(rig.plan(worker, rig.benchmark(1, 2, go_after=("worker",)), teardown=(teardown,)), **options)
        rig.until_measuring(2)
        return hold

    def test_scancel(self, cluster):
        self.measuring(cluster)
        environment = Path(f"/proc/{cluster.pids('worker')[0]}/environ").read_text().split("\0")
        scratch = Path(next(entry for entry in environment if entry.startswith("SCRATCH=")).partition("=")[2])
        cluster.cluster.run("scancel", cluster.job_id)
        assert cluster.finish("cancelled")["ended"]
        assert list(cluster.measurements()) == [1]
        assert (cluster.point.path / "torn").read_text() == "done\n" * 2
        assert not scratch.parent.exists()

    def test_the_time_limit_itself(self, cluster):
        self.measuring(cluster)
        time.sleep(1)  # the end may not precede the start, which is known to the second
        cluster.cluster.run("scontrol", "update", f"jobid={cluster.job_id}", "EndTime=now+1")
        cluster.finish("timeout")

    def test_a_node_set_down(self, cluster):
        self.measuring(cluster, sbatch=["--no-requeue"])
        node = f"nodename={cluster.state['provenance']['nodes'][1]}"
        cluster.cluster.run("scontrol", "update", node, "state=down", "reason=test")
        try:
            cluster.until(lambda: cluster.state["ended"])
        finally:
            cluster.cluster.run("scontrol", "update", node, "state=resume")
        cluster.finish("node_fail")

    def test_a_requeued_job_carries_on(self, cluster):
        hold = self.measuring(cluster)
        first = cluster.measurements()[1]
        cluster.cluster.run("scontrol", "requeue", cluster.job_id)
        cluster.until(lambda: cluster.state["ended"])
        assert cluster.state["status"] == "preempted"
        hold.unlink()
        cluster.finish("ok")
        assert cluster.measurements()[1] == first and cluster.statuses() == {1: "ok", 2: "ok"}

    def test_one_rank_that_exits_ends_its_step(self, cluster):
        script = '[ "$SLURM_PROCID" = 3 ] && exit 0; sleep 600'
        ranks = cluster.shell("ranks", script, service=True, nodes=(0, 1), tasks_per_node=2)
        assert cluster(cluster.plan(ranks, hold=True), status="failed")["failure"]["step"] == "ranks"

    def test_a_worker_that_dies_leaving_a_child_is_noticed(self, cluster):
        worker = cluster.shell("worker", "setsid sleep 600 & sleep 0.2; exit 1", service=True)
        cluster.start(cluster.plan(worker, hold=True))
        cluster.until(lambda: cluster.state.get("ended"))
        cluster.finish("failed")

    def test_a_port_that_a_setup_task_left_taken(self, cluster):
        squatter = replace(cluster.server("squatter", 9000, 1), ports=())
        setup = cluster.shell("setup", "true", role="setup", after=("squatter",))
        state = cluster(squatter, setup, cluster.server("worker", 9000, 1, after=("setup",)), status="failed")
        assert (state["failure"]["error"], state["failure"]["node"]) == (
            "port 9000 is already in use",
            state["provenance"]["nodes"][1],
        )

    @pytest.mark.parametrize("late", [False, True], ids=["as it comes", "after srun's report"])
    def test_a_node_that_cannot_run_the_agent(self, cluster, tmp_path, late):
        srun = tmp_path / "srun"
        script = '[ "$SLURM_NODEID" = 1 ] && echo "no python here" >&2 && exit 2; exec "$@"'
        script = 'echo "srun: error: node02: task 1: Exited" >&2; sleep 0.2; ' * late + script
        srun.write_text(f"""#!/bin/bash
for word; do [[ $word == --* ]] || break; options+=("$word"); shift; done
exec {shutil.which("srun")} "${{options[@]}}" sh -c '{script}' sh "$@"
""")
        srun.chmod(0o755)
        task, env = cluster.shell("task", "true", nodes=(1,)), {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        error = cluster(task, env=env, status="failed")["failure"]["error"]
        assert error.startswith("no answer from") and "node 1:" in error and "no python here" in error

    def test_an_interface_that_is_not_there(self, cluster):
        failure = cluster(cluster.shell("task", "true"), interface="ib7", status="failed")["failure"]
        assert "ib7" in failure["error"] and "eth0" in failure["error"] and "network_interface" in failure["fix"]

    def test_a_cluster_without_pyxis(self, cluster):
        task = cluster.shell("task", "true", container=Container(os.devnull))
        assert "no pyxis" in cluster(task, container_runtime="pyxis", status="failed")["failure"]["fix"]

"""Where and how steps run in an allocation."""

import contextlib
import os
import re
import signal

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container
from tests.conftest import start_cluster
from tests.runtime.conftest import Rig

pytestmark = pytest.mark.slurm
WHERE = 'echo "$(hostname) $SLURM_PROCID $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE"'


def test_ranks_share_one_launch_and_see_the_whole_node(cluster):
    ranks = cluster.shell("ranks", f'{WHERE}; test -n "$PMI_RANK"', nodes=(1, 2), tasks_per_node=2, mpi="pmi2")
    enclosing = {"SLURM_CPUS_PER_TASK": "64", "SRUN_CPUS_PER_TASK": "64", "SLURM_MEM_PER_CPU": "9999999"}
    enclosing |= {"SLURM_CPU_BIND": "mask_cpu:0x100000", "SLURM_EXPORT_ENV": "NONE", "SLURM_GPUS_PER_TASK": "9"}
    nodes = cluster(cluster.server("other", 9000, 1), ranks, env=enclosing)["provenance"]["nodes"]
    assert sorted(cluster.log("ranks").splitlines()) == [f"{nodes[1 + n // 2]} {n} 0,1,2,3 16" for n in range(4)]


def test_tokens_name_the_nodes_own_address(cluster):
    script = 'test "$(hostname)" = "$1" && ip -o address show dev "$2" | grep " $3/" && test "$4" = 0.0.0.0:9000'
    own = (tokens.host(1), tokens.nic(1), tokens.ip(1), f"{tokens.ANY_ADDRESS}:{tokens.port(9000)}")
    cluster(cluster.shell("task", script, *own, nodes=(1,)))


def test_a_heterogeneous_job(cluster):
    servers = [cluster.server(f"worker-{node}", 9000, node) for node in range(3)]
    nodes = cluster(*servers, cluster.shell("all", "hostname", nodes=(0, 1, 2)), nodes=(1, 2))["provenance"]["nodes"]
    assert sorted(cluster.log("all").split()) == sorted(nodes) and len(nodes) == 3
    assert all("stopped politely" in cluster.log(server.name) for server in servers)


def test_gpus_that_an_earlier_job_holds(cluster, tmp_path):
    """nvidia-smi is a stand-in here. It lets go on the second look."""
    (tmp_path / "nvidia-smi").write_text(f"""#!/bin/sh
case $1 in
    *name*) echo "NVIDIA GB300, 580.1" ;;
    *index*) echo "0, GPU-a" ;;
    *) mkdir {tmp_path}/seen 2>/dev/null && echo "GPU-a, 77, 90000" || touch {tmp_path}/free ;;
esac
""")
    (tmp_path / "nvidia-smi").chmod(0o755)
    task = cluster.shell("task", 'test -e "$1"', f"{tmp_path}/free", gpus=(0,), container=Container("unused"))
    provenance = cluster(task, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})["provenance"]
    assert (provenance["gpus"], provenance["driver"]) == (["NVIDIA GB300"], "580.1")


def test_a_folder_that_is_named_after_the_job_is_made(cluster, tmp_path):
    container = Container("unused", (f"{tmp_path}/{tokens.JOB_ID}/kv:/kv",))
    cluster(cluster.shell("task", 'touch "$1"', "/kv/file", container=container))
    assert (tmp_path / cluster.job_id / "kv/file").exists()


def test_a_folder_that_cannot_be_made_is_named(cluster):
    task = cluster.shell("task", "true", container=Container("unused", (f"/etc/{tokens.JOB_ID}:/kv",)))
    assert cluster(task, status="failed")["failure"]["error"] == f"/etc/{cluster.job_id} cannot be made on this node"


def test_an_ordinary_user_in_a_cgroup_gets_sigterm_and_no_time_is_idled(cluster):
    who = cluster.shell("who", "id -un; grep freezer /proc/self/cgroup", after=("worker",))
    state = cluster(cluster.server("worker", 9000), who, stop_grace_s=60)
    assert re.search(r"^tester\n.*/job_\d+/step_\d+$", cluster.log("who"), re.MULTILINE)
    assert "stopped politely" in cluster.log("worker")
    assert state["ended"] - state["timeline"][-1]["start"] < 30 and "killing" not in cluster.log()


def test_a_packed_job_outlasts_a_stalled_controller(tmp_path, monkeypatch, python, zipapp):
    with start_cluster(nodes=1, settings="MessageTimeout=2") as site:
        site.use(monkeypatch)
        with contextlib.closing(Rig(tmp_path / "run", python, zipapp, site)) as rig:
            gate = tmp_path / "gate"
            wait = rig.shell(
                "wait", 'echo waiting; until [ -e "$1" ]; do sleep 0.1; done', str(gate), after=("worker",)
            )
            first = rig.plan(rig.server("worker", 9000), wait, name="first")
            rig.start(first, rig.plan(rig.server("worker", 9000, env={"OTHER": "1"})))
            rig.until(lambda: "waiting" in rig.log("wait", "first").splitlines())
            os.kill(site.daemon("ctl"), signal.SIGSTOP)
            try:
                gate.touch()
                rig.until(lambda: "trying again" in rig.log(), 150)
            finally:
                os.kill(site.daemon("ctl"), signal.SIGCONT)
            # After such a stall the job stays in the queue for another minute, which is not waited for.
            rig.until(lambda: rig.state.get("ended"))
            assert rig.state["status"] == "ok"
            assert "stopped politely" in rig.log("worker", "first")

"""Where and how steps run in an allocation."""

import os

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container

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

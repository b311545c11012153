"""Real vLLM on the CPU, submitted through srtslurm in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.conftest import unavailable

LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": 1,
    "DO_NOT_TRACK": 1,
    "HF_HUB_OFFLINE": 1,
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": 1,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": 1,
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}
# `vllm serve` asks for the version of a package named vllm, and this build has another name.
SERVE = """#!/bin/sh
model=$2; shift 2
exec {python} -m vllm.entrypoints.openai.api_server --model "$model" "$@"
"""


@pytest.fixture(scope="session")
def vllm_recipe(tool, tmp_path_factory):
    binary = tmp_path_factory.mktemp("bin") / "vllm"
    binary.write_text(SERVE.format(python=tool("vllm-cpu") / "bin/python"))
    binary.chmod(0o755)
    return {
        "schema": 2,
        "name": "smol",
        "model": {"path": str(tool("model")), "precision": "bf16"},
        "resources": {"gpu_type": "cpu", "gpus_per_node": 2},
        "engine": {"type": "vllm", "vllm_serve_binary": str(binary), "set_visible_devices": True},
        "environment": ENVIRONMENT,
        "health_check": {"max_attempts": 300, "interval_seconds": 10},
    }


@pytest.fixture(scope="session")
def submit(tmp_path_factory):
    """Runs a recipe to its end with the given folders first on the PATH. Gives the run's folder and the process."""
    if os.geteuid() or not shutil.which("ip"):
        unavailable("a network namespace needs root and iproute2")

    def run(recipe, *folders):
        folder = tmp_path_factory.mktemp("run")
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        (folder / "srtslurm.yaml").write_text("container_runtime: none\n")
        path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
        env = os.environ | {"PATH": path, "SRTSLURM_CONFIG": str(folder / "srtslurm.yaml")}
        command = [*LOOPBACK_ONLY, Path(sys.executable).with_name("srtslurm")]
        try:
            argv = [*command, "submit", "recipe.yaml", "--local", "--wait", "--output", "run"]
            return folder / "run", subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
        finally:
            subprocess.run([*command, "cancel", "run"], cwd=folder, env=env, capture_output=True)

    return run

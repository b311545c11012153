"""Runs recipes on the test cluster with real frontends, and no containers."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

STAND_INS = Path(__file__).with_name("stand_ins")


def write_recipe(folder, roles, osl=8, **sections):
    """r.yaml, for engines' stand-ins. They count words, so the client sends words rather than a tokenizer's text."""
    for name, role in roles.items():
        role["env"] = {"TEST_ROLE": name, "TEST_PYTHON": sys.executable, "PYTHONPATH": str(STAND_INS)}
    load = {"url": "http://localhost:$SRT_FRONTEND_PORT", "model": "m", "isl": 32, "osl": osl, "concurrencies": [4]}
    spec = json.dumps({**load, "output": "$SRT_LOG_DIR/load", "simulated": True})
    benchmark = {"type": "custom", "command": f"{sys.executable} -m srtslurm.loadgen /dev/stdin <<END\n{spec}\nEND"}
    (folder / "m").mkdir()
    recipe = {"schema": 2, "name": "r", "model": {"path": "m"}, "roles": roles, "benchmark": benchmark}
    (folder / "r.yaml").write_text(yaml.safe_dump(recipe | {"health_check": {"max_attempts": 12}} | sections))


@pytest.fixture
def submit_to_cluster(cli, slurm, tmp_path):
    """Submits with these folders first on PATH, and returns the run's folder."""

    def submit(*args, path=()):
        (tmp_path / "srtslurm.yaml").write_text(
            yaml.safe_dump({"container_runtime": "none", "network_interface": "eth0"})
        )
        folders = os.pathsep.join([*map(str, path), os.environ["PATH"], "/usr/sbin"])
        env = {"PATH": folders, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
        cli("submit", *args, "--output", "run", env=env, timeout=290)
        return tmp_path / "run"

    return submit


@pytest.fixture
def run_on_cluster(submit_to_cluster):
    """The same, once the run has ended well."""
    return lambda *args, path=(): submit_to_cluster(*args, "--wait", path=path)

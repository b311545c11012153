"""Runs recipes on the test cluster with real frontends, and no containers."""

import os
import sys
from pathlib import Path

import pytest
import yaml

STAND_INS = Path(__file__).with_name("stand_ins")


@pytest.fixture
def run_on_cluster(cli, slurm, tmp_path):
    """Submits with these folders first on PATH, waits, and returns the run's folder."""

    def run(*args, path=()):
        (tmp_path / "srtslurm.yaml").write_text(
            yaml.safe_dump({"container_runtime": "none", "network_interface": "eth0"})
        )
        folders = os.pathsep.join([*map(str, path), os.environ["PATH"], "/usr/sbin"])
        env = {"PATH": folders, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "TEST_PYTHON": sys.executable}
        cli("submit", *args, "--wait", "--output", "run", env=env, timeout=290)
        return tmp_path / "run"

    return run

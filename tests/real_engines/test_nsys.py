"""The real Nsight Systems, around a worker that uses no GPU."""

import os

import pytest

import srtslurm
from tests.stack.conftest import STAND_INS, write_recipe

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_a_recording_that_is_still_running_at_the_stop_is_saved(cli, tool, tmp_path, request, where):
    (nsys,) = tool("nsight").glob("*/host/target-linux-*/nsys")
    if where == "slurm":
        request.getfixturevalue("slurm")
    profiling = {"type": "nsys-time", "delay_secs": 0, "duration_secs": 3600, "nsys_trace": "osrt"}
    write_recipe(tmp_path, {"agg": {"gpus": 1}}, engine="vllm", frontend={"type": "vllm"}, profiling=profiling)
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: none\ngpus_per_node: 4\n")
    folders = [STAND_INS, nsys.parent, os.environ["PATH"]]
    options = ["--local"] if where == "local" else []
    cli("submit", "r.yaml", "--wait", "--output", "run", *options, env={"PATH": ":".join(map(str, folders))})

    assert srtslurm.load_results(tmp_path / "run").status.tolist() == ["ok"]
    (report,) = (tmp_path / "run/points/r/logs/profiles/agg").glob("*.nsys-rep")
    assert report.stat().st_size > 10_000

"""Power, from a stand-in for the vendor's tool to watts in the frame."""

import os

import pytest

from srtslurm import load_results
from srtslurm.runtime import power
from tests.stack.conftest import write_recipe

TOOLS = {
    "nvidia": ("nvidia-smi", "index, power.draw [W]\n0, 100.5\n1, 200\n2, 7\n3, 7\n"),
    "amd": ("amd-smi", "gpu,socket_power,gfx_voltage\n0,100.5,N/A\n1,200,N/A\n2,7,N/A\n3,7,N/A\n\n"),
}


def install(folder, monkeypatch, name, output):
    (folder / name).write_text(f"#!/bin/sh\ncase \"$*\" in *power*) printf '{output}' ;; *) exit 1 ;; esac\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.mark.parametrize("vendor", TOOLS)
def test_each_vendors_tool_is_read(tmp_path, monkeypatch, vendor):
    install(tmp_path, monkeypatch, *TOOLS[vendor])
    assert power.sample(vendor).splitlines()[0] == 'DCGM_FI_DEV_POWER_USAGE{gpu="0"} 100.5'


def test_a_gpu_without_a_reading_gives_no_sample(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "nvidia-smi", "index, power.draw [W]\n0, 100\n1, [N/A]\n")
    with pytest.raises(ValueError, match="N/A"):
        power.sample("nvidia")


def test_only_the_working_gpus_watts_reach_the_frame(cli, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, *TOOLS["nvidia"])
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: none")
    roles = {"agg": {"gpus": 4, "args": {"tp-size": 2}}}
    telemetry = {"enabled": True, "required": True, "collect_interval_ms": 100}
    write_recipe(tmp_path, roles, osl=400, frontend="sglang", telemetry=telemetry)
    cli("submit", "r.yaml", "--local", "-o", "run")
    row = load_results(tmp_path / "run").iloc[0]
    assert row.power_w == pytest.approx(300.5)
    assert row.joules_per_output_token == pytest.approx(300.5 / row.output_throughput)

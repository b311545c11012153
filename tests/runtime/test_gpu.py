"""Against a real NVIDIA GPU and its nvidia-smi: `make test-gpu`. SRTSLURM_TEST_GPU_PYTHON is a Python with PyTorch."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from srtslurm.rundir.steps import Step
from srtslurm.runtime import agent, nodes, power, preflight
from srtslurm.runtime.failure import Failure
from srtslurm.site.detect import detect

PYTHON = os.environ.get("SRTSLURM_TEST_GPU_PYTHON", "")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs an NVIDIA GPU and PyTorch: make test-gpu")

LIST = """
import json, torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([[gpu.name, f"GPU-{gpu.uuid}"] for gpu in gpus]))
"""
HOLD = "import torch; held = torch.ones(2 << 30, dtype=torch.uint8, device='cuda'); print(flush=True); input()"


@pytest.fixture
def gpus(monkeypatch):
    """The name and UUID of each GPU as PyTorch sees it, in nvidia-smi's order."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    found = json.loads(subprocess.check_output([PYTHON, "-c", LIST]))
    assert found, "PyTorch sees no GPU"
    return found


@contextlib.contextmanager
def memory_held():
    with subprocess.Popen([PYTHON, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline()
        try:
            yield holder
        finally:
            holder.kill()


def test_the_gpus_are_detected(gpus):
    hardware = agent.hardware()
    assert hardware["gpus"] == [name for name, _ in gpus]
    assert re.fullmatch(r"\d+(\.\d+)+", hardware["driver"])
    gpu_type, count = detect()
    assert count == len(gpus)
    assert re.sub(r"[\W_]", "", gpu_type) in re.sub(r"[\W_]", "", gpus[0][0].lower())


def test_held_memory_is_waited_for_and_then_named(gpus, monkeypatch):
    needs = nodes.Needs("127.0.0.1", gpus=["0"])
    looks = []

    def wait(on_look):
        async def check(asked):
            looks.append(agent.check(**vars(asked[0])))
            on_look()
            return {0: nodes.Unmet(**looks[-1])}

        agents = SimpleNamespace(nodes=[SimpleNamespace(name="here", nvidia=True)], check=check)
        asyncio.run(preflight._wait_for_gpus(SimpleNamespace(agents=agents), Step("w", "agg", (), (0,)), 0, needs))

    with memory_held() as holder:
        assert agent.gpu_holders([gpus[0][1]]) == agent.gpu_holders(["0"]) != []
        with monkeypatch.context() as short, pytest.raises(Failure, match=r"holds 2\d\d\d MiB of GPU 0"):
            short.setattr(preflight, "NVIDIA_DRAIN_S", 0)
            wait(lambda: None)
        wait(holder.kill)
    assert looks[1]["gpus"] and not looks[-1]["gpus"]


def test_a_step_sees_the_gpus_of_its_mask_among_those_that_the_job_was_given(gpus, local):
    last = gpus[-1]
    steps = [
        Step(name, "check", (PYTHON, "-c", LIST), (0,), service=False, env={"CUDA_VISIBLE_DEVICES": mask})
        for name, mask in (("one", "0"), ("none", ""))
    ]
    state = local(*steps, env={"CUDA_VISIBLE_DEVICES": last[1]})
    assert json.loads(local.log("one").splitlines()[-1]) == [last]
    assert json.loads(local.log("none").splitlines()[-1]) == []
    assert last[0] in state["provenance"]["gpus"]


def test_every_gpu_gives_its_power(gpus):
    watts = dict(re.findall(r'gpu="(\d+)"\} (\S+)', power.sample("nvidia")))
    assert list(watts) == [str(index) for index in range(len(gpus))]
    assert all(1 < float(reading) < 2500 for reading in watts.values())

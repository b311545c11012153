"""Real vLLM on the CPU, with compilation on, starts faster from the kernel cache."""

import json
import re

import pytest

from tests.real_engines.conftest import submit, vllm_recipe  # noqa: F401

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]


def test_the_second_start_finds_its_compiled_graph(vllm_recipe, submit):  # noqa: F811
    args = {"dtype": "bfloat16", "max-model-len": 256, "max-num-seqs": 2}
    # vLLM 0.32 cannot load its own ahead-of-time artifact on the CPU, so PyTorch's cache of graphs is the one in use.
    logs = "torch._functorch._aot_autograd.autograd_cache,torch._inductor.codecache"
    recipe = vllm_recipe | {
        "environment": vllm_recipe["environment"] | {"VLLM_USE_AOT_COMPILE": 0, "TORCH_LOGS": logs},
        "roles": {"agg": {"workers": 1, "gpus": 1, "args": args}},
        "frontend": {"type": "vllm"},
        "benchmark": {"type": "custom", "command": "true"},
        "repeat": 2,
    }
    run, process = submit(recipe)
    assert process.returncode == 0, process.stderr
    starts = {}
    for point in run.glob("points/*"):
        worker = json.loads((point / "state.json").read_text())["steps"]["agg-0"]
        starts[worker["started"]] = (worker["ready"] - worker["started"], (point / "logs/agg-0.log").read_text())
    (cold_s, cold_log), (warm_s, warm_log) = (starts[time] for time in sorted(starts))
    print(f"vLLM was ready after {cold_s:.0f} s, and then after {warm_s:.0f} s")
    hit = r"(AOTAutograd|fx graph) cache hit"
    assert re.search(hit, warm_log) and not re.search(hit, cold_log)
    assert warm_s < cold_s

"""Reviewed plans of the flagship and of a recipe for each engine. `make golden` rewrites them, for review."""

import json
import os
import shlex
from pathlib import Path

import pytest

from tests.conftest import ROOT

RECIPES = {
    "flagship": "configs/gb300-fp4-glm5-8k1k.yaml",
    "sglang": "configs/mi355x-fp8-dsr1-disagg.yaml",
    "trtllm": "configs/gb200-fp4-glm5-trtllm-8k1k.yaml",
    "vllm": "configs/mi325x-fp8-glm5.2-verify.yaml",
}


def describe_step(step, earlier):
    """Only what differs from the step before, since the workers of a role have nearly everything in common."""
    yield f"  {step['name']}: {step['role']} on nodes {step['nodes']}, GPUs {step['gpus']}, after {step['after']}"
    if step["image"] != earlier["image"]:
        yield f"    image {step['image']}"
    if len(step["argv"]) == len(earlier["argv"]) and step["role"] == earlier["role"]:
        changes = [f"{old} -> {new}" for old, new in zip(earlier["argv"], step["argv"], strict=True) if old != new]
        yield f"    the same command, with {changes}"
    else:
        yield f"    {shlex.join(step['argv'])}"
    for name, value in step["env"].items():
        if earlier["env"].get(name) != value:
            yield f"    {name}={value}"
    if dropped := [name for name in earlier["env"] if name not in step["env"]]:
        yield f"    without {' '.join(dropped)}"
    for name, text in step["files"].items():
        if text not in earlier["files"].values():
            yield f"    {name}: {text!r}"


def describe_point(point):
    yield f"{point['name']}: {point['topology']} on {point['nodes']} nodes, concurrencies {point['concurrencies']}"
    earlier = {"role": "", "image": None, "argv": [], "env": {}, "files": {}}
    for step in point["steps"]:
        yield from describe_step(step, earlier)
        earlier = step


@pytest.mark.parametrize("name", RECIPES)
def test_the_plan_is_the_reviewed_one(cli, name):
    printed = cli("dry-run", ROOT / RECIPES[name], "--json", cwd="/").stdout  # a plan holds the working folder
    points = [json.loads(line) for line in printed.splitlines()]
    if name != "flagship":
        points = points[:1]
    text = "".join(f"{line}\n" for point in points for line in describe_point(point))
    golden = Path(__file__).with_name("golden") / f"{name}.txt"
    if os.environ.get("REWRITE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()

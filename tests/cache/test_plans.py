"""What a plan does to start fast, and what it leaves to the recipe."""

import pytest

from srtslurm.runtime.packing import handed_on
from tests.planning.recipes import Planner

HUB = {"path": "hf:org/model"}


@pytest.fixture
def plan(tmp_path):
    return Planner(tmp_path)


def test_nothing_is_still_reading_or_publishing_during_a_measurement(plan):
    steps = plan.steps()
    side = {"read-ahead", "keep-kernels-prefill", "keep-kernels-decode"}
    assert side <= set(steps["ready"].after) and not any(steps[name].critical for name in side)
    assert steps["read-ahead"].after == () and steps["read-ahead"].nodes == (0, 1, 2)
    assert not side & plan.steps(site={"simulate": True}).keys()
    assert not side & plan.steps(startup={"read_ahead": False, "kernel_cache": False}).keys()


def test_every_worker_sees_its_own_kernels_at_one_path(plan):
    first, second = (plan.steps()[name] for name in ("decode-0", "decode-1"))
    assert first.wrapper == second.wrapper and first.container.mounts[-1] != second.container.mounts[-1]


def test_an_engines_own_prefetch_replaces_ours(plan):
    steps = plan.steps(roles={"decode": {"args": {"weight-loader-prefetch-checkpoints": True}}})
    assert steps["read-ahead"].nodes == steps["prefill-0"].nodes


def test_a_recipes_own_kernel_folders_win(plan):
    script = plan.steps(environment={"SGLANG_DG_CACHE_DIR": "/own"})["decode-0"].wrapper[2]
    assert "TRITON_CACHE_DIR" in script and "DG_" not in script
    assert "keep-kernels-decode" not in plan.steps(environment={"SGLANG_CACHE_DIR": "/own"})


def test_a_hub_model_is_fetched_once_and_still_goes_by_its_name(plan):
    steps = plan.steps(model=HUB)
    assert len(steps["fetch-model"].nodes) == 1 and steps["fetch-model"].cache_entry.startswith("models/org-model-")
    for name in ("decode-1", "tokenizer"):
        assert "link-model" in steps[name].after and set(steps[name].nodes) <= set(steps["link-model"].nodes)
    assert "org/model" in steps["decode-1"].argv and steps["read-ahead"].after == ("fetch-model",)


@pytest.mark.parametrize(
    "own",
    [
        {"environment": {"HF_HOME": "/lustre/hub"}},
        {"extra_mount": ["/lustre/hub:/root/.cache/huggingface"]},
        {"extra_mount": ["/lustre:/lustre"], "site": {"environ": {"HF_HUB_CACHE": "/lustre/hub"}}},
        {"site": {"environ": {"HF_HUB_OFFLINE": "1"}}},
        {"roles": {role: {"args": {"revision": "v2"}} for role in ("prefill", "decode")}},
    ],
)
def test_a_hub_cache_of_ones_own_is_left_alone(plan, own):
    steps = plan.steps(model=HUB, **own)
    assert "fetch-model" not in steps and "HF_HUB_CACHE" not in steps["decode-0"].env


def test_packed_points_still_keep_their_workers(plan):
    first, second = (plan.point(model=HUB, benchmark={"concurrencies": [each]}).plan for each in (4, 8))
    assert {"prefill-0", "decode-0", "decode-1"} <= handed_on(first, second, {step.name for step in first.steps})

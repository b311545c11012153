"""The hardware table, as it reaches a plan."""

import json
import os
import subprocess

import pytest
import yaml

from srtslurm.planning.checks.examine import examine
from srtslurm.recipe import document
from srtslurm.recipe.expand import expand
from srtslurm.site.cluster import Cluster
from srtslurm.site.hardware import TABLE
from srtslurm.site.site import Site


def examined(gpu_type, engine, *, image="", role=None, cluster=None, **more):
    recipe = {
        "schema": 2,
        "name": "test",
        "model": {"path": "hf:org/model", "container": image},
        "resources": {"gpu_type": gpu_type},
        "engine": engine,
        "frontend": engine,
        "roles": {"agg": role or {}},
        **more,
    }
    (point,) = expand(document.parse(yaml.safe_dump(recipe), "test.yaml"))
    return examine(point, Site(Cluster.model_validate(cluster or {})))


def steps(*args, **options):
    verdict = examined(*args, **options)
    assert verdict.planned, verdict.problems
    return {step.name: step for step in verdict.planned.plan.steps}


def value(step, flag):
    return step.argv[step.argv.index(flag) + 1]


@pytest.mark.parametrize("gpu_type", TABLE)
def test_every_row_gives_a_pinned_image_and_its_vendors_devices(gpu_type):
    assert not examined(gpu_type, "vllm").problems
    planned, amd = steps(gpu_type, "vllm"), TABLE[gpu_type]["vendor"] == "amd"
    container = planned["agg-0"].container
    assert ("rocm" in container.image, "/dev/kfd" in container.devices, "image-target" in planned) == (amd,) * 3


@pytest.mark.parametrize("name", ["gfx1151", "Radeon 8060S"])
def test_vllm_on_gfx1151(name):
    worker = steps(name, "vllm")["agg-0"]
    assert worker.container.image == "vllm/vllm-openai-rocm:v0.23.0"
    assert [text for variable, text in worker.env.items() if "AITER" in variable] == ["0"] * 3
    assert {"HSA_OVERRIDE_GFX_VERSION", "HSA_NO_SCRATCH_RECLAIM"} <= set(worker.unset) - worker.env.keys()


def test_sglang_on_gfx1151():
    worker = steps("gfx1151", "sglang", image="mine")["agg-0"]
    assert value(worker, "--attention-backend") == "triton" and "--disable-cuda-graph" in worker.argv
    assert worker.env["SGLANG_USE_AITER"] == "0" and "SGLANG_AITER_MLA_PERSIST" not in worker.env


def test_sglang_on_gfx1151_needs_an_image_or_a_local_install():
    assert [problem.key for problem in examined("gfx1151", "sglang").problems] == ["model.container"]
    assert examined("gfx1151", "sglang", cluster={"container_runtime": "none"}).planned


def test_a_recipe_overrides_every_default():
    env = {"SGLANG_USE_AITER": 1, "HSA_NO_SCRATCH_RECLAIM": 1}
    role = {"env": env, "args": {"attention_backend": "aiter", "disable-cuda-graph": False}}
    worker = steps("gfx1151", "sglang", image="mine", role=role)["agg-0"]
    assert value(worker, "--attention-backend") == "aiter" and worker.argv.count("--attention-backend") == 1
    assert "--disable-cuda-graph" not in worker.argv
    assert all(worker.env[name] == "1" and name not in worker.unset for name in env)


def test_the_cluster_file_changes_a_row_and_adds_one():
    rows = {"MI355X": {"engines": {"vllm": {"image": "ours"}}}, "gfx1100": {"vendor": "amd", "arch": "gfx1100"}}
    worker = steps("mi355x", "vllm", cluster={"hardware": rows})["agg-0"]
    assert worker.container.image == "ours" and worker.env["VLLM_ROCM_USE_AITER"] == "1"
    assert steps("gfx1100", "vllm", image="mine", cluster={"hardware": rows})["image-target"].argv[-1] == "gfx1100"


@pytest.mark.parametrize(
    ("targets", "passes"),
    [
        ("gfx90a;gfx942;gfx950;gfx1100;gfx1101;gfx1200;gfx1201;gfx1150;gfx1151", True),
        ("gfx1151;gfx942", True),
        ("gfx1151", True),
        ("", True),
        (None, True),
        ("gfx11510", False),
        ("gfx942;xgfx1151", False),
        ("gfx115;gfx1150", False),
    ],
)
def test_the_images_build_targets_are_tested_and_left_alone(targets, passes):
    planned = steps("gfx1151", "vllm")
    assert not any("PYTORCH_ROCM_ARCH" in (*step.env, *step.unset) for step in planned.values())
    env = {"PATH": os.environ["PATH"]} | ({} if targets is None else {"PYTORCH_ROCM_ARCH": targets})
    result = subprocess.run(planned["image-target"].argv, env=env, capture_output=True, text=True)
    assert (result.returncode == 0) == passes
    assert passes or f"{targets}, which does not include gfx1151" in result.stderr


def pair(engine, frontend, args):
    roles = {"prefill": {"args": args}, "decode": {"args": args, "nodes": "colocate"}}
    return steps("mi355x", engine, frontend=frontend, topology="1p1d", roles=roles)


def test_vllm_workers_announce_themselves_to_the_router_over_mori():
    planned = pair({"type": "vllm", "connector": "moriio"}, "vllm-router", {"tensor-parallel-size": 4})
    router, listeners = planned["frontend-0"], []
    assert value(router, "--kv-connector") == "moriio" and "--prefill" not in router.argv
    for name, kv_role, mask in (("prefill-0", "kv_producer", "0,1,2,3"), ("decode-0", "kv_consumer", "4,5,6,7")):
        worker = planned[name]
        config = json.loads(value(worker, "--kv-transfer-config"))
        extra = config["kv_connector_extra_config"]
        assert (config["kv_connector"], config["kv_role"], extra["read_mode"]) == ("MoRIIOConnector", kv_role, True)
        assert f"{extra['proxy_ip']}:{extra['proxy_ping_port']}" == value(router, "--vllm-discovery-address")
        assert extra["http_port"] == value(worker, "--port") and name not in router.after
        # ROCr renumbers the GPUs that it leaves visible, and HIP chooses among those.
        assert (worker.env["ROCR_VISIBLE_DEVICES"], worker.env["HIP_VISIBLE_DEVICES"]) == (mask, "0,1,2,3")
        firsts = [int(extra[kind].strip("<port:>")) for kind in ("handshake_port", "notify_port")]
        listeners += [first + rank for first in firsts for rank in range(4)]
    assert len(set(listeners)) == 16


def test_sglang_workers_meet_at_the_bootstrap_port_over_mori():
    planned = pair("sglang", "sglang-router", {"tp-size": 4, "disaggregation-transfer-backend": "mori"})
    prefill, decode = planned["prefill-0"], planned["decode-0"]
    assert [value(worker, "--disaggregation-transfer-backend") for worker in (prefill, decode)] == ["mori"] * 2
    assert value(prefill, "--disaggregation-bootstrap-port") in planned["frontend-0"].argv
    assert decode.container.image.endswith("mi35x") and decode.env["SGLANG_USE_AITER"] == "1"

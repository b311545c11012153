"""What identifies a deployment, when a packed job may keep it, and that a plan's names and content are its own."""

from dataclasses import replace

import pytest

from srtslurm.planning.checks.review import Review
from srtslurm.planning.plan import plan_point
from srtslurm.runtime.packing import handed_on
from srtslurm.site.cluster import Cluster
from srtslurm.site.site import Site
from srtslurm.sweep import stream
from tests.conftest import ROOT

BASE = {
    "name": "data",
    "model": {"path": "small", "container": "engine"},
    "resources": {"gpu_type": "gb200"},
    "environment": {"MAX_BATCH": "${env:BATCH}", "HF_TOKEN": "${env:HF_TOKEN}"},
    "extra_mount": ["/data:/data"],
    "cluster": {"model_paths": {"small": "/models/a", "alias": "/models/a"}, "containers": {"engine": "org/engine:v1"}},
    "site": {"environ": {"BATCH": "1024", "HF_TOKEN": "first-token"}},
}
OTHER_SERVERS = {
    "the folder behind the alias": {"cluster": {"model_paths": {"small": "/models/b"}}},
    "the image behind the alias": {"cluster": {"containers": {"engine": "org/engine:v2"}}},
    "a role's image": {"roles": {"decode": {"container": "org/other:v1"}}},
    "the GPU type": {"resources": {"gpu_type": "gb300"}},
    "the cluster's GPU type": {"resources": {"gpu_type": None}, "cluster": {"default_gpu_type": "gb300"}},
    "a flag": {"roles": {"decode": {"args": {"max-running-requests": 8}}}},
    "an extra argument": {"roles": {"decode": {"extra_args": ["--disable-radix-cache"]}}},
    "a variable": {"roles": {"prefill": {"env": {"A": "1"}}}},
    "a variable from the shell": {"site": {"environ": {"BATCH": "512"}}},
    "a hardware variable": {"cluster": {"hardware": {"gb200": {"env": {"NCCL_MNNVL_ENABLE": "0"}}}}},
    "a hardware flag": {"cluster": {"hardware": {"gb200": {"engines": {"sglang": {"args": {"page-size": 8}}}}}}},
    "the preamble": {"cluster": {"default_bash_preamble": "ulimit -l 64"}},
    "a mount": {"container_mounts": {"/patched": "/sgl-workspace"}},
    "the cluster's mount": {"cluster": {"default_mounts": {"/patched": "/sgl-workspace"}}},
    "the CPUs": {"sbatch_directives": {"cpus-per-task": "4"}},
    "the topology": {"topology": "1p3d"},
    "the engine": {"engine": "vllm"},
    "the router's flag": {"frontend": {"args": {"router-mode": "kv"}}},
    "Dynamo's version": {"dynamo": {"source": {"pypi": "1.2.1"}}},
    "a set-up script": {"setup_script": "patch.sh"},
    "profiling": {"profiling": {"type": "torch", "decode": {"stop_step": 5}}},
    "simulation": {"site": {"simulate": True}},
    "a standing server": {"site": {"server": "http://127.0.0.1:8000"}},
}
SAME_SERVERS = {
    "the name": {"name": "other"},
    "another alias": {"model": {"path": "alias"}},
    "the folder in place of its alias": {"model": {"path": "/models/a"}},
    "a label": {"model": {"precision": "fp8"}},
    "the GPU type's spelling": {"resources": {"gpu_type": "GB-200"}},
    "the load": {"benchmark": {"isl": 512, "concurrencies": [64], "env": {"A": "1"}}},
    "an evaluation": {"evaluations": [{"type": "gsm8k"}]},
    "the queue": {"slurm": {"account": "a", "time_limit": "9:00:00"}, "sbatch_directives": {"qos": "high"}},
    "a new token": {"site": {"environ": {"HF_TOKEN": "second-token"}}},
    "the working folder": {"site": {"cwd": "/elsewhere", "configs": "/elsewhere/configs"}},
}


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_mappings else value
    return result


def deployment_id(plan, changes):
    return plan.point(**merged(BASE, changes)).facts.deployment_id


def test_whatever_decides_the_servers_gives_another_deployment(plan):
    ids = {name: deployment_id(plan, changes) for name, changes in OTHER_SERVERS.items()}
    assert [name for name, found in ids.items() if found == deployment_id(plan, {})] == []


def test_nothing_else_does(plan):
    expected = deployment_id(plan, {})
    assert [name for name, changes in SAME_SERVERS.items() if deployment_id(plan, changes) != expected] == []


def test_a_grid_parameter_does_not_pass_for_a_standing_server(plan):
    facts = plan.point(sweep={"server": ["http://a"]}, environment={"UPSTREAM": "{server}"}).facts
    assert facts.settings == {"server": "http://a"}
    assert facts.server == ""


def valid_points(*files):
    return list(stream(Review(Site(Cluster())), list(files)))


def test_planning_twice_gives_the_same_plan():
    points = valid_points(*(ROOT / "configs").glob("*-8k1k.yaml"), ROOT / "configs/mi325x-fp8-glm5.2-verify.yaml")
    assert {point.facts.backend for point in points} >= {"sglang", "trtllm", "vllm"}
    for point in points:
        assert plan_point(point.context, point.facts, point.resolved) == point.planned


def services(point):
    return {step.name: step for step in point.plan.steps if step.service}


def test_repeats_share_no_service(plan):
    plan.point()
    (point,) = valid_points(plan.file)
    first = services(point.planned)
    second = services(plan_point(point.context, replace(point.facts, repeat=1), point.resolved))
    assert {"etcd", "decode-0", "frontend-0"} <= first.keys()
    assert [name for name in first if first[name] == second[name]] == []


def test_workers_are_kept_only_for_a_load_whose_prompts_are_new(plan):
    assert services(plan.point(name="a")) == services(plan.point(name="b"))
    first, second = (services(plan.point(name=name, evaluations=[{"type": "gsm8k"}])) for name in "ab")
    assert first["decode-0"] != second["decode-0"]
    assert first["decode-0"].env == second["decode-0"].env
    assert first["etcd"] != second["etcd"]


def test_etcd_starts_again_with_other_workers(plan):
    first, same, other = (plan.point(roles={"decode": {"args": {"max-running-requests": n}}}).plan for n in (8, 8, 16))
    healthy = [step.name for step in first.steps]
    assert {"etcd", "nats", "prefill-0", "decode-0"} <= handed_on(first, same, healthy)
    assert handed_on(first, other, healthy).isdisjoint({"etcd", "nats", "prefill-0", "decode-0"})


def test_a_service_cannot_take_the_name_of_another_step(plan):
    options = {"evaluations": [{"type": "gsm8k"}], "setup_script": "a.sh", "host_setup": {"teardown": ["true"]}}
    point = plan.point(**options)
    ours = [step.name for step in (*point.plan.steps, *point.plan.teardown) if step.role != "service"]
    assert "gsm8k" in ours
    declared = [{"name": name, "command": ["mine"], "start": "before_workers"} for name in (*ours, "free")]
    steps = plan.point(services=declared, **options).plan.steps
    by_name = {step.name: step for step in steps}
    assert len(by_name) == len(steps)
    assert by_name["gsm8k"].role == "benchmark"
    assert [step.name for step in steps if step.argv == ("mine",)] == [*(f"service-{name}" for name in ours), "free"]
    assert {name for step in steps for name in step.after + step.go_after} <= by_name.keys()
    assert "service-gsm8k" in by_name["decode-0"].after


@pytest.mark.parametrize("order", [1, -1])
def test_a_service_cannot_take_the_name_of_another_ones_instance(plan, order):
    declared = [
        {"name": "probe", "command": ["each"], "placement": {"node": "decode"}},
        {"name": "probe-1", "command": ["one"]},
    ]
    steps = plan.point(services=declared[::order]).plan.steps
    assert sorted(step.name for step in steps if "probe" in step.name) == ["probe-0", "probe-1", "service-probe-1"]

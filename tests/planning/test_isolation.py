"""One role alone, in each engine's own way."""

import json

import pytest
import yaml

from tests.planning.recipes import flag

ENGINES = ["sglang", "vllm", "trtllm", "mocker"]


def alone(plan, engine, role, **changes):
    point = plan.point(engine=engine, isolate=role, **changes)
    return point, {step.name: step for step in point.plan.steps}


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("engine", ENGINES)
def test_one_worker_runs_on_the_fewest_nodes(plan, engine, role, simulate):
    spacious = {
        "frontend": {"placement": {"node": "dedicated"}},
        "services": [{"name": "etcd", "type": "etcd", "placement": {"node": "dedicated"}}],
        "resources": {"het_jobs": True},
    }
    point, steps = alone(plan, engine, role, site={"simulate": simulate}, **spacious)
    facts = point.facts
    assert (facts.isolated, facts.topology, facts.nodes, getattr(facts, role).workers) == (role, f"1{role[0]}", 1, 1)
    assert [name for name, step in steps.items() if step.worker is not None] == [f"{role}-0"]
    assert ("--alone" in steps[f"{role}-0"].argv) == simulate


@pytest.mark.parametrize("engine", ENGINES)
def test_prefill_alone_transfers_nothing(plan, engine):
    _, steps = alone(plan, engine, "prefill")
    assert not [word for word in steps["prefill-0"].argv if word.startswith(("--disagg", "--kv-transfer", "--boot"))]


def test_sglang_decodes_with_its_fake_backend_and_is_asked_accordingly(plan):
    args = {"disaggregation-transfer-backend": "nixl", "dyn-tool-call-parser": "glm47"}
    _, steps = alone(plan, "sglang", "decode", roles={"decode": {"args": args}})
    worker = steps["decode-0"]
    assert worker.argv[2] == "sglang.launch_server"
    assert (flag(worker, "--disaggregation-mode"), flag(worker, "--disaggregation-transfer-backend")) == (
        "decode",
        "fake",
    )
    assert "--dyn-tool-call-parser" not in worker.argv
    assert steps["serving"].probes[-1].body["bootstrap_host"] == "2.2.2.2"


def test_vllm_decodes_with_its_bench_connector(plan):
    roles = {"decode": {"args": {"kv-transfer-config": {"kv_connector": "NixlConnector"}}}}
    _, steps = alone(plan, {"type": "vllm", "connector": "moriio"}, "decode", roles=roles)
    assert json.loads(flag(steps["decode-0"], "--kv-transfer-config"))["kv_connector"] == "DecodeBenchConnector"


def test_trtllm_decodes_behind_a_server_that_has_no_context_workers(plan):
    _, steps = alone(plan, "trtllm", "decode")
    for name in ("decode-0", "frontend-0"):
        assert steps[name].env["TRTLLM_DISAGG_BENCHMARK_GEN_ONLY"] == "1"
    assert yaml.safe_load(steps["frontend-0"].files["trtllm_serve.yaml"])["context_servers"]["num_instances"] == 0


def test_the_two_roles_alone_are_different_deployments(plan):
    assert alone(plan, "vllm", "prefill")[0].facts.deployment_id != alone(plan, "vllm", "decode")[0].facts.deployment_id


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engine": "atom", "frontend": {"type": "atomesh"}}, "atom has no way to run one role alone"),
        ({"evaluations": [{"type": "gsm8k"}]}, "gives no real answers"),
        ({"roles": {"decode": None}}, "has no decode role"),
    ],
)
def test_what_cannot_run_alone_is_an_error(plan, changes, message):
    assert message in plan.findings(isolate="decode", **changes)[0]

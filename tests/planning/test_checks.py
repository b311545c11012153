"""Everyday mistakes are caught with their line, and everyday spellings just work."""

import re

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from srtslurm.recipe.edits import apply, leaves
from tests.planning.recipes import QUIET_SCHEMA_1, RECIPE, SCHEMA_1


def changed(old, new):
    """The schema 1 recipe with its last `old` replaced, and the line where that happened."""
    head, found, tail = QUIET_SCHEMA_1.rpartition(old)
    assert found
    return head + new + tail, head.count("\n") + 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("type: dynamo", "type: dinamo", "did you mean dynamo"),
        ("type: sa-bench", "type: sabench", "did you mean sa-bench"),
        ('time_limit: "4:00:00"', "time_limit: 4h", "not a Slurm time"),
        ("tensor-parallel-size: 4", "tensor-parallel-size: 8", "needs 8 GPUs, but a worker has 4"),
        ("tensor-parallel-size: 4", "tensor_parallel_size: four", "not a whole number"),
        ("decode_nodes: 2", "decode_nodes: 1\n  gpus_per_decode: 4", "need 2 nodes, not 1"),
        ("decode_workers: 2", "decode_workers: 3", "do not divide"),
        ("decode_nodes: 2", "decode_nodes: -2", "not a number of nodes"),
        ("decode_nodes: 2", "decode_node: 2", "did you mean decode_nodes"),
        ("context-length: 4096", "context-length: 2000", r"shorter than isl \+ osl"),
        ("max-running-requests: 64", "max-running-requests: '{batch}'", "not a parameter"),
        ("page-size: 64", "page-size: 32", "64 for prefill but 32 for decode"),
        ("page-size: 64", "disaggregation-mode: prefill", "decode role is given the mode prefill"),
        ("page-size: 64", "api-key: abcdefgh", "holds a secret"),
        ("concurrencies: [4, 8]", "concurrencies: 8,192", "one number or two"),
        ("concurrencies: [4, 8]", "concurrencies: [4, 0]", "positive whole numbers"),
        ("osl: 1024", "ols: 1024", "did you mean osl"),
        ("osl: 1024", "osl: yes", "not a number"),
        ("decode_environment", "decode_enviroment", "did you mean decode_environment"),
        ("    decode:", "    decoder:", "did you mean decode"),
        ("slurm:", "slrum:", "did you mean slurm"),
    ],
)
def test_a_mistake_is_an_error_on_its_line(plan, old, new, message):
    text, line = changed(old, new)
    (error,) = plan.findings(text)
    assert re.search(rf"recipe.yaml:{line}: error: old: .*{message}", error)
    assert "abcdefgh" not in error


def test_no_isl_is_an_error(plan):
    assert "sa-bench needs isl" in plan.findings(changed("  isl: 1024\n", "")[0])[0]


def test_settings_for_another_engine_are_an_error(plan):
    assert "vllm_config would be ignored" in plan.findings(changed("sglang_config", "vllm_config")[0])[0]


def test_all_mistakes_show_at_once(plan):
    text = changed("type: dynamo", "type: dinamo")[0].replace('"4:00:00"', "4h").replace("size: 4", "size: 8")
    assert len(plan.findings(text)) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cuda-graph-max-bs: 64", "cuda-graph-max-bs: 2", "4 requests on a rank, past its largest CUDA graph of 2"),
        ("concurrencies: [4, 8]", "concurrencies: 257", "far beyond the 128 requests"),
        ("decode_nodes: 2", "decode_nodes: 3\n  gpus_per_decode: 4", "1 of 4 nodes would stand idle"),
        ("page-size: 64", "page-size: 1\n      page-size: 64", "on lines 23 and 24, and the last wins"),
        ("engine:v1.2", "engine:nightly-0123abcd", "per-commit nightly"),
        ("engine:v1.2", "engine:latest", "latest moves"),
        ("  type: sa-bench\n", "", "measure nothing"),
    ],
)
def test_warnings(plan, old, new, message):
    points, (warning,) = plan.review(changed(old, new)[0])
    assert points
    assert warning.level == "warning"
    assert message in warning.message


def test_speculation_without_a_chat_template_is_a_warning(plan):
    roles = {"decode": {"args": {"speculative-algorithm": "EAGLE"}}}
    assert not plan.findings(roles=roles, level="warning")
    assert "chat template" in plan.findings(roles=roles, benchmark={"use_chat_template": False}, level="warning")[0]


def test_it_is_quiet_about_what_is_deliberate(plan):
    prefill = {"gpus": 2, "args": {"tensor_parallel_size": 2, "max_seq_len": 130}}
    decode = {"args": {"tensor_parallel_size": 4, "max_batch_size": 64, "cuda_graph_config": {"max_batch_size": 4}}}
    assert plan.review(engine="trtllm", roles={"prefill": prefill, "decode": decode})[1] == []
    assert plan.review(changed("[4, 8]", "256")[0])[1] == []
    shared = changed("decode_nodes: 2", "decode_nodes: 0")[0].replace("size: 4", "size: 1")
    assert plan.review(shared.replace("prefill_workers: 1", "prefill_workers: 2\n  gpus_per_prefill: 1"))[1] == []


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text.replace("[4, 8]", '"4x8"'),
        lambda text: text.replace("[4, 8]", "4, 8"),
        lambda text: text.replace("[4, 8]", '"4,8"'),
        lambda text: text.replace("[4, 8]", '["4", "8"]'),
        lambda text: text.replace('"4:00:00"', "4:00:00"),
        lambda text: text.replace('"4:00:00"', "240"),
        lambda text: text.replace('"4:00:00"', "0-04:00"),
        lambda text: text.replace('"1"', "1"),
        lambda text: text + 'schema: "1"',
        lambda text: text.replace("isl: 1024", 'isl: "1024"'),
        lambda text: text.replace("tensor-parallel-size", "tensor_parallel_size"),
        lambda text: text.replace("page-size", "--page-size"),
        lambda text: "common: &c {page-size: 64}\n" + text.replace("page-size: 64", "<<: *c"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"---\n{text}...\n".encode("utf-16"),
        lambda text: text + "environment:\nprofiling:\n---\n",
    ],
)
def test_spellings_give_the_same_plan(plan, spell):
    clean, spelt = plan.point(SCHEMA_1), plan.point(spell(SCHEMA_1))
    assert (spelt.plan, spelt.allocation) == (clean.plan, clean.allocation)


def test_a_grid_skips_and_counts_what_a_zip_group_refuses(plan):
    roles = {"decode": {"args": {"tp-size": "{tp}"}}}
    points, (*_, note) = plan.review(sweep={"tp": [2, 4, 8]}, roles=roles)
    assert [point.facts.settings for point in points] == [{"tp": 2}, {"tp": 4}]
    assert "skipped 1 of 3" in note.message
    assert len(plan.findings(sweep={"tp": [4, 8]}, roles=roles, slrum={})) == 1
    assert plan.findings(sweep={"tp": [8, 16]}, roles=roles)
    zipped = {"base": RECIPE, "zip_override_z": {"roles": {"decode": {"args": {"tp-size": [4, 8]}}}}}
    assert "demo_z_1: decode's parallelism" in plan.findings(yaml.safe_dump(zipped))[0]


def test_a_misspelt_placeholder_inside_text_is_an_error(plan):
    assert "did you mean batch" in plan.findings(sweep={"batch": [1]}, environment={"A": "/tmp/{bacth}"})[0]


@pytest.mark.parametrize(
    ("changes", "feature"),
    [
        ({"engine": "tokenspeed"}, "TokenSpeed"),
        ({"roles": {"decode": {"engine": "tilert"}}}, "TileRT"),
        ({"frontend": {"type": "llm-d"}}, "llm-d"),
        ({"engine": {"type": "vllm", "failover": {}}}, "failover"),
        ({"services": [{"name": "a", "command": ["x"], "nodes": 2}]}, "pools"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(plan, changes, feature):
    assert re.search(f"{feature}: not supported", plan.findings(**changes)[0])


def test_reporting_keys_get_one_note(plan):
    points, (note,) = plan.review(
        QUIET_SCHEMA_1 + "reporting: {s3: {secret_access_key: hush-hush}}\nobservability: {enabled: true}"
    )
    assert note.level == "note"
    assert "hush" not in repr(points)


_JUNK = st.sampled_from(
    [None, True, 0, -1, 2.5, 10**9, "", "x", "{a}", [], [1], ["a"], [{}], {}, {"a": None}, {"type": []}]
)
_RICH = {
    "engine": {"type": "vllm", "connector": "nixl"},
    "frontend": {"type": "dynamo", "placement": {"node": "head"}},
    "dynamo": {"source": {"pypi": "1.1.0"}},
    "services": [{"name": "etcd", "type": "etcd"}],
    "extra_mount": ["/a:/b"],
    "sweep": {"a": [1]},
    "infra": {"nats_max_payload_mb": 8},
    "backend": {"kv_events_config": True, "mooncake_kv_store": {"env": {"A": "b"}}},
}


@settings(derandomize=True, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_junk_anywhere_gives_a_plan_or_a_finding(plan, data):
    recipe = data.draw(st.sampled_from([yaml.safe_load(SCHEMA_1), RECIPE | _RICH]))
    keys = sorted({key[:depth] for key, _ in leaves(recipe) for depth in range(1, len(key) + 1)})
    points, findings = plan.review(yaml.safe_dump(apply(recipe, data.draw(st.sampled_from(keys)), data.draw(_JUNK))))
    assert points or any(finding.level == "error" for finding in findings)


def test_a_group_that_cannot_be_zipped_does_not_hide_other_mistakes(plan):
    uneven = {"topology": ["1p1d", "1p2d", "1p3d"], "benchmark": {"isl": [64, 128]}}
    text = yaml.safe_dump({"base": RECIPE, "zip_override_z": uneven, "override_a": {"benchmak": {}}, "override_b": {}})
    points, findings = plan.review(text)
    errors = [str(finding) for finding in findings if finding.level == "error"]
    assert not points and len(errors) == 2
    assert "values but" in errors[0] and "did you mean benchmark?" in errors[1]

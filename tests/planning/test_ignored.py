"""Nothing that a user writes is ignored without a word, and a misplaced key is shown its place."""

import re

import pytest
import yaml

from srtslurm.recipe.edits import merge
from tests.planning.recipes import QUIET_SCHEMA_1, RECIPE, SCHEMA_1, flag


def decode(**settings):
    return {"roles": {"decode": settings}}


def bundle(base=None, **variants):
    return yaml.safe_dump({"schema": 2, "base": merge(RECIPE, base or {}), **variants})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"isl": [1, 2]}}, "nothing uses the parameter isl"),
        ({"sweep": {"a": [1]}, "environment": {"A": "{node}"}}, "nothing uses the parameter a"),
        ({"roles": {"agg": {"args": {"x": 1}}}}, "no agg workers"),
        ({"profiling": {"decode": {"start_step": 1}}}, "set profiling.type"),
        ({"telemetry": {"required": True}}, "set telemetry.enabled"),
        (decode(restart={"max_restarts": 1}), "set roles.decode.restart.policy"),
        ({"model": {"path": "hf:a/b", "stage_dir": "/raid"}}, "not staged"),
        ({"dynamo": {"version": "1.1.0", "hash": "abc"}}, "version is not used"),
        ({"resources": {"gpu_type": "h10o", "gpus_per_node": None}}, "4 GPUs.*did you mean h100"),
        (decode(args={"page-size": 1, "page_size": 2}), "page_size is given twice"),
        (decode(args={"max-runing-requests": 8}), "did you mean max-running-requests"),
        (decode(args={"max-num-seqs": 8}), "did you mean max-running-requests"),
        (decode(args={"enable-dp-attention": "false"}), "remove the quotes"),
    ],
)
def test_what_would_have_no_effect_is_a_warning(plan, changes, message):
    (warning,) = plan.findings(level="warning", **changes)
    assert re.search(message, warning)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sweep": {"a": [1]}, "environment": {"B_{a}": "{a}"}}, "is in a key"),
        (decode(args={"env": {"A": 1}}), "env is not a flag"),
        (decode(args={"--page-size 1": True}), "write flag: value"),
        (decode(args={"mem-fraction-static": [0.8, 0.9]}), "zip_override_NAME"),
        ({"benchmark": {"isl": [1, 2]}}, "zip_override_NAME"),
        ({"environment": {"A": {"a": 1}}}, "in quotes"),
        (decode(**{"page-size": 1}), "indent flags beneath args"),
        (decode(NCCL_DEBUG="INFO"), "indent variables beneath env"),
        ({"time_limit": 60}, "did you mean slurm.time_limit"),
        ({"env": {"A": 1}}, "did you mean environment"),
        ({"benchmark": {"concurrency": 1}}, "did you mean concurrencies"),
        ({"benchmark": {"num_shots": 1}}, "belongs to another type"),
        ({"roles": {"aggregated": {"x": 1}}}, "unknown key roles.aggregated; did you mean agg"),
        ({"extends": "other.yaml"}, "inheritance: not supported"),
    ],
)
def test_a_slip_is_one_error_with_its_fix(plan, changes, message):
    (error,) = plan.findings(**changes)
    assert message in error


@pytest.mark.parametrize(
    "key",
    [
        "profiling.nsys_library_paths",
        "profiling.detailed_trace_annotation",
        "dynamo.sidecar_port",
        "frontend.ctx_router",
    ],
)
def test_srt_slurms_other_keys_get_a_note(plan, key):
    points, (note,) = plan.review(QUIET_SCHEMA_1, sets=[f"{key}=1"])
    assert (len(points), note.level) == (1, "note")


def test_a_feature_that_is_switched_off_is_no_finding(plan):
    text = yaml.safe_dump(
        yaml.safe_load(QUIET_SCHEMA_1)
        | {"frontend": {"epp_config": None}, "dynamo": {"sidecar": False, "request_plane": "tcp"}}
    )
    assert plan.review(text)[1] == []
    assert plan.review(QUIET_SCHEMA_1, sets=["backend.mooncake_kv_store.store_config=[]"])[1] == []


def test_an_unused_parameter_labels_no_result(plan):
    assert [point.facts.settings for point in plan.points(sweep={"isl": [1, 2]})] == [{}, {}]


def test_a_sweep_over_layouts_may_keep_settings_for_every_role(plan):
    base = {"roles": {"agg": {"args": {"tp-size": 4}}, "decode": {"args": {"tp-size": 4}}}}
    assert not plan.findings(bundle(base, zip_override_a={"topology": ["1a", "1p1d"]}), level="warning")
    assert plan.findings(bundle(base, zip_override_a={"topology": ["1p2d", "1p1d"]}), level="warning")


def test_a_variant_keeps_the_type_that_the_base_gave_alone(plan):
    base = {"engine": "vllm", "frontend": "vllm-router"}
    variant = {"engine": {"connector": "lmcache"}, "frontend": {"args": {"policy": "random"}}}
    facts = plan.point(bundle(base, override_a=variant)).facts
    assert (facts.backend, facts.frontend) == ("vllm", "vllm-router")


def test_edits_act_in_either_schemas_spelling(plan):
    steps = plan.steps(sets=["backend.sglang_config.decode.page-size=2"], **decode(args={"page-size": 1}))
    assert flag(steps["decode-0"], "--page-size") == "2"
    assert (
        "--context-length" not in plan.steps(SCHEMA_1, sets=["roles.decode.args.context-length=null"])["decode-0"].argv
    )


def test_a_schema_2_edit_leaves_a_schema_1_file_its_router(plan):
    old = "name: a\nmodel: {path: /m, container: a/b:1}\nresources: {agg_nodes: 1, agg_workers: 1}\n"
    old += "frontend: {type: sglang}\nbackend: {type: sglang}\n"
    assert plan.point(old, sets=["roles.agg.args.tp-size=4"]).facts.frontend == "sglang-router"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("benchmark.isl=abc", "--set benchmark.isl: error"),
        ("isl=1", "--set isl: error: demo_a: unknown key isl; did you mean benchmark.isl"),
        ("benchmark.ils=null", "--unset benchmark.ils removes nothing"),
        ("base.name=a", "leave out base."),
        ("roles.decode.args.a={b}", "{b} is not a parameter"),
    ],
)
def test_a_faulty_edit_is_blamed_rather_than_the_file(plan, edit, message):
    (finding,) = (found for found in plan.review(bundle(override_a={}), sets=[edit])[1] if found.level != "note")
    assert message in str(finding)


def test_every_uneven_zip_group_shows_at_once(plan):
    uneven = {"benchmark": {"isl": [1, 2], "osl": [1, 2, 3]}}
    assert len(plan.findings(bundle(zip_override_a=uneven, zip_override_b=uneven))) == 2

"""The GPUs that figures are divided by are those that the engine will use, however its flags are spelt."""

import re

import pytest

from srtslurm.engines import ENGINES

DIRECT = {"sglang": "sglang", "vllm": "vllm", "trtllm": "trtllm_serve"}


def recipe(engine, args, extra_args=(), **role):
    agg = {"gpus": 8, "args": args, "extra_args": list(extra_args), **role}
    return {
        "engine": engine,
        "frontend": {"type": DIRECT[engine]},
        "resources": {"gpus_per_node": 8},
        "topology": "1a",
        "roles": {"prefill": None, "decode": None, "agg": agg},
    }


@pytest.mark.parametrize(
    ("engine", "args", "extra_args", "gpus"),
    [
        ("vllm", {"-tp": 4, "data-parallel-size": 2}, [], 8),
        ("vllm", {"-tp": 2, "-dp": 2, "-pp": 2}, [], 8),
        ("vllm", {"tensor-parallel": 4, "-dp": 1}, [], 4),
        ("vllm", {"--tensor_parallel_size": "2", "-pcp": 2}, [], 4),
        ("vllm", {"-dp": 2}, ["-tp=4"], 8),
        ("vllm", {"-tp": 1}, ["--tensor_parallel_size", "2", "--trust-remote-code", "--tensor-p=4"], 4),
        ("vllm", {"-tp": 4, "-dcp": 4}, [], 4),
        ("vllm", {"config": "/c.yaml", "-tp": 2, "-pp": 1, "-dp": 2, "-pcp": 1}, [], 4),
        ("sglang", {"dp-size": 1}, ["--tp-size", "8"], 8),
        ("sglang", {"tp": 2, "pp": 2, "dp": 2}, [], 8),
        ("sglang", {"tensor-parallel-size": 2}, ["--tp=4"], 4),
        ("sglang", {"tp-size": 4, "data-par": 2}, [], 8),
        ("sglang", {"tp-size": 4, "dp-size": 4, "enable-dp-att": True}, [], 4),
        ("sglang", {"tp-size": 4, "dp-size": 4}, ["--enable-dp-attention"], 4),
        ("sglang", {"tp-size": 4, "attention-data-parallel-size": 4}, [], 4),
        ("trtllm", {"tensor-parallel-size": 2, "pipeline_parallel_size": 2}, ["--tool_parser", "glm47"], 4),
    ],
)
def test_every_spelling_gives_the_gpus_that_work(plan, engine, args, extra_args, gpus):
    point = plan.point(**recipe(engine, args, extra_args))
    assert (point.facts.total_gpus, point.facts.agg.working_gpus) == (gpus, gpus)


def test_a_worker_is_sized_and_launched_by_any_spelling(plan):
    steps = plan.steps(**recipe("sglang", {}, ["--tp", "16"], gpus=None))
    assert {"agg-0.0", "agg-0.1"} <= steps.keys()
    assert steps["agg-0.1"].argv[-2:] == ("--tp", "16")


def test_other_labels_follow_every_spelling_too(plan):
    extra_args = ["--max-num-s=16", "-ep", "-sc.method", "mtp"]
    facts = plan.point(**recipe("vllm", {"-dp": 8, "max-num-seqs": 4}, extra_args)).facts
    assert (facts.agg.max_batch, facts.agg.ep, facts.agg.dp_attention, facts.spec_decoding) == (128, 8, True, "mtp")
    turned_off = recipe("vllm", {"-dp": 8, "enable-expert-parallel": True}, ["--no-enable-expert-parallel"])
    assert plan.point(**turned_off).facts.agg.ep == 1


@pytest.mark.parametrize(
    ("engine", "args", "extra_args", "env"),
    [
        ("vllm", {"config": "/c.yaml", "-dp": 2}, [], {}),
        ("vllm", {"-tp": 2}, ["--config", "/c.yaml"], {}),
        ("vllm", {"-tp": 2}, [], {"VLLM_DP_SIZE": "4"}),
        ("sglang", {"config": "/c.yaml"}, [], {}),
        ("sglang", {"config": "/c.yaml", "tp": 2, "pp": 1, "dp": 2}, [], {}),  # the file may turn on DP attention
        ("trtllm", {"tensor_parallel_size": 2}, ["--extra_llm_api_options=/c.yaml"], {}),
    ],
)
def test_what_cannot_be_read_is_not_guessed(plan, engine, args, extra_args, env):
    point = plan.point(**recipe(engine, args, extra_args, env=env))
    assert (point.facts.total_gpus, point.facts.agg.working_gpus, point.facts.agg.held_gpus) == (0, 0, 8)
    assert not any(step.expected_facts for step in point.plan.steps)


@pytest.mark.parametrize(
    ("engine", "args", "extra_args", "message"),
    [
        ("vllm", {"-tp": 2, "tensor-parallel-size": 4}, [], "one setting, with two values"),
        ("sglang", {"tp": 2, "tp-size": 4}, [], "one setting, with two values"),
        ("sglang", {"tp-size=8": True, "dp": 1}, [], "run together with its value"),
        ("sglang", {"dp": 1, "lora-paths": ["a", "--tp", 8]}, [], "holds the flag tp"),
        ("sglang", {}, ["--tp", "$TP"], "not a whole number"),
        ("sglang", {"tp": 8}, ["--model", "/other"], "another model"),
        ("sglang", {"tp": 2}, ["--tp", "16"], "needs 16 GPUs"),
        ("trtllm", {"tensor_parallel_size": 2}, ["--tp_size", "8"], "set it in args instead"),
    ],
)
def test_what_would_mislead_is_an_error(plan, engine, args, extra_args, message):
    assert message in "\n".join(plan.findings(**recipe(engine, args, extra_args)))


def test_a_roles_flag_replaces_the_hardwares_in_another_spelling(plan):
    cluster = {"default_gpu_type": "x", "hardware": {"x": {"engines": {"sglang": {"args": {"tp-size": 2}}}}}}
    point = plan.point(**recipe("sglang", {"tensor-parallel-size": 4}), cluster=cluster)
    assert point.facts.total_gpus == 4


def logged(step, text):
    found = {name: re.search(step.log_facts[name], text, re.M) for name in step.expected_facts}
    return {name: int(match[1]) for name, match in found.items() if match}


def test_vllms_own_log_is_held_against_the_plan(plan, shared):
    log = (shared / "corpus/results/engine-output/vllm-mi355x-start.log").read_text()
    step = plan.steps(**recipe("vllm", {"-tp": 4}))["agg-0"]
    assert logged(step, log) == {"logged_tp": 4, "logged_pp": 1}
    assert step.expected_facts == {"logged_tp": 4, "logged_pp": 1, "logged_dp": 1}


@pytest.mark.parametrize("form", ["ServerArgs({})", "{{{}}}"], ids=["before 1.0", "since"])
def test_sglangs_log_is_held_against_the_plan(plan, form):
    def line(**settings):
        pair = "{}={}" if form.startswith("Server") else "'{}': {}"
        return "[2026-05-01] server_args=" + form.format(", ".join(pair.format(*item) for item in settings.items()))

    step = plan.steps(**recipe("sglang", {"tp": 4, "dp": 4, "enable-dp-attention": True}))["agg-0"]
    assert step.expected_facts == {"logged_tp": 4, "logged_pp": 1, "logged_replicas": 1}
    sizes = {"model": "m", "moe_dense_tp_size": 1, "tp_size": 4, "pp_size": 1, "moe_dp_size": 1, "dp_size": 4}
    assert logged(step, line(**sizes, enable_dp_attention=True)) == {"logged_tp": 4, "logged_pp": 1}
    assert logged(step, line(**sizes, enable_dp_attention=False))["logged_replicas"] == 4


@pytest.mark.parametrize("batch", [1, 7, 64, 1000])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("sglang", {"tp": 8, "dp": 8, "enable-dp-attention": True, "max_running_req": 2, "cuda-graph-bs": [1, 2]}),
        ("sglang", {"tp": 2, "dp": 2, "cuda-graph-max-bs-decode": 2}),
        ("vllm", {"-dp": 4, "max_num_seqs": 2, "speculative-config": {"method": "mtp", "num_speculative_tokens": 3}}),
        ("vllm", {"compilation_config": '{"mode": 3, "cudagraph_capture_sizes": [1]}'}),
        ("trtllm", {"tensor_parallel_size": 8, "enable_attention_dp": True, "max-batch-size": 2, "max_num_tokens": 2}),
        ("mocker", {"data_parallel_size": 2}),
    ],
)
def test_a_worker_can_be_set_to_run_a_batch(name, args, batch):
    engine = ENGINES[name].default()
    changed = engine.with_batch(args, batch)
    shape = engine.shape(engine.effective(engine.settings(changed), ()))
    assert batch <= shape.max_batch < batch + shape.dp
    assert engine.simulated or shape.graph_max * shape.dp >= batch
    assert "cudagraph_capture_sizes" not in str(changed)

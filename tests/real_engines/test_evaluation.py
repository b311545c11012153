"""Real lm-eval, aiperf and SGLang's benchmark, and `verify`, one after another against real vLLM."""

import json
from pathlib import Path

import pytest

import srtslurm

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
TASK = """\
task: capitals
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}}}
test_split: test
output_type: generate_until
doc_to_text: "The capital of {{{{country}}}} is"
doc_to_target: city
filter_list: [{{name: name, filter: [{{function: regex, regex_pattern: "([A-Z]\\\\w+)"}}, {{function: take_first}}]}}]
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def run(vllm_recipe, submit, tool, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    capitals = write_lines(data / "capitals.jsonl", [{"country": key, "city": city} for key, city in CAPITALS.items()])
    (data / "capitals.yaml").write_text(TASK.format(data=capitals))
    questions = [
        {"question": f"Capital of {key}?", "choices": [*CAPITALS.values()], "answer": index}
        for index, key in enumerate(CAPITALS)
    ]
    requests = [{"timestamp": 500 * n, "input_length": 24, "output_length": 4, "hash_ids": [n]} for n in range(12)]
    trace = write_lines(data / "trace.jsonl", requests)
    (programs := tmp_path_factory.mktemp("programs")).joinpath("lm_eval").symlink_to(tool("lm-eval") / "bin/lm_eval")
    (programs / "aiperf").symlink_to(tool("aiperf") / "bin/aiperf")
    args = {"dtype": "float32", "max-model-len": 512, "max-num-seqs": 4, "enforce-eager": True}
    recipe = vllm_recipe | {
        "roles": {"agg": {"workers": 1, "gpus": 1, "args": args}},
        "frontend": {"type": "vllm"},
        "benchmark": {
            "type": "trace-replay",
            "trace_file": trace,
            "concurrencies": 2,
            "aiperf_args": {"workers-max": 1},
        },
        "evaluations": [
            {"type": "mooncake-router", "trace_file": trace, "aiperf_args": {"workers-max": 1}},
            {
                "type": "sglang-bench",
                "isl": 16,
                "osl": 4,
                "concurrencies": 3,
                "num_requests": 3,
                "dataset_name": "random-ids",
            },
            {
                "type": "lm-eval",
                "tasks": "capitals",
                "include_path": str(data),
                "use_chat_template": False,
                "max_tokens": 4,
                "min_score": 0.5,
            },
            {
                "type": "mmlu",
                "dataset_path": write_lines(data / "mmlu.jsonl", questions),
                "num_examples": 2,
                "max_tokens": 8,
                "repeat": 2,
            },
            {"type": "verify", "max_tokens": 24},
        ],
    }
    path, process = submit(recipe, programs, tool("sglang") / "bin")
    assert process.returncode == 1 and "checks failed" in process.stdout + process.stderr, process.stderr
    return path


def report(run, kind):
    return json.loads((run / "points/smol/logs" / kind / "accuracy_report.json").read_text())


def test_other_clients_measurements_join_the_frame(run):
    frame = srtslurm.load_results(run).reset_index()
    rows = {Path(row.result_file).parent.parent.name: row for row in frame.itertuples()}
    assert len(frame) == 3 and (frame["status"] == "ok").all() and (frame["output_throughput"] > 0).all()
    assert (rows["trace-replay"].concurrency, rows["trace-replay"].completed) == (2, 12)
    assert (rows["sglang-bench"].concurrency, rows["sglang-bench"].completed) == (3, 3)
    assert rows["mooncake-router"].completed == 12


def test_lm_eval_scores_join_the_frame(run):
    capitals, mmlu = report(run, "lm-eval"), report(run, "mmlu")
    assert (capitals["status"], capitals["task"], capitals["samples"]) == ("COMPLETED", "capitals", 4)
    assert (mmlu["status"], mmlu["metric"], mmlu["samples"], len(mmlu["scores"])) == ("COMPLETED", "acc,none", 2, 2)
    frame = srtslurm.load_results(run)
    assert capitals["score"] >= 0.5 and (frame["accuracy.capitals"] == capitals["score"]).all()
    assert (frame["accuracy.mmlu_letter"] == mmlu["score"]).all()


def test_checks_that_a_small_model_cannot_pass_are_failed(run):
    tasks, text = report(run, "verify")["tasks"], (run / "points/smol/logs/verify/verify.md").read_text()
    print(text)
    assert list(tasks) == ["long_context", "reasoning", "no_thinking", "tool_call", "kv_cache"]
    assert "| reasoning | **failed** |" in text and "| tool_call | **failed** |" in text
    assert 0.85 * 512 < tasks["long_context"]["metrics"]["prompt_tokens"] < 512
    assert tasks["kv_cache"]["metrics"]["passed"] and tasks["kv_cache"]["metrics"]["max_concurrency"] > 1
    row = srtslurm.load_results(run).iloc[0]
    assert (row["accuracy.reasoning"], row["accuracy.kv_cache"]) == (0, 1)

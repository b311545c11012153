"""What is done with lm-eval's results. tests/real_engines runs the real program."""

import json
from pathlib import Path

import pytest

from srtslurm.engines.base import Shape
from srtslurm.evals import questions

MAGPIE = {"schema_version", "provider", "status", "task", "metric", "score", "samples", "source_result", "tasks"}
# Asks the endpoint once, as lm-eval would, and scores a tenth more on each pass.
LM_EVAL = """
import json, pathlib, sys, urllib.request
option = lambda name: sys.argv[sys.argv.index(name) + 1]
model, task = json.loads(option("--model_args")), option("--tasks")
if task == "absent":
    sys.exit("ValueError: Tasks not found: absent")
try:
    urllib.request.urlopen(model["base_url"], json.dumps({"argv": sys.argv}).encode())
except OSError as error:
    sys.exit(f"ClientResponseError: {error}")
score = 0.5 + (model["seed"] - 1234) / 10
metrics = {"exact_match,flexible-extract": 0.9, "exact_match,strict-match": score, "x_stderr,none": "N/A"}
(folder := pathlib.Path(option("--output_path"), "served")).mkdir(parents=True)
results = {"results": {task: metrics}, "n-samples": {task: {"original": 1319, "effective": 40}}}
(folder / "results_1.json").write_text(json.dumps(results))
"""


@pytest.fixture(autouse=True)
def lm_eval(job):
    job.install("lm_eval", LM_EVAL)


def test_every_setting_reaches_lm_eval_and_passes_are_averaged(job, server):
    settings = {"num_examples": 40, "num_shots": 8, "num_threads": 7, "temperature": 0.6, "top_p": 0.95, "top_k": 20}
    assert job.run(job.steps({"type": "gsm8k", "repeat": 2, **settings}, shape=Shape(context=4096)))[0] is None

    report, (path, body) = job.report("gsm8k"), server.seen[0]
    assert report.keys() >= MAGPIE | {"error", "created_at"} and (report["status"], report["error"]) == (
        "COMPLETED",
        None,
    )
    assert (report["metric"], report["score"], report["samples"]) == ("exact_match,strict-match", 0.55, 40)
    assert (job.point.logs / "gsm8k" / report["source_result"]).exists()
    model, generation = (json.loads(word) for word in body["argv"] if word.startswith("{"))
    assert (path, model["num_concurrent"], model["tokenized_requests"]) == ("/v1/chat/completions", 7, False)
    assert generation == {"max_gen_toks": 2048, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "until": []}
    assert {"--limit=40", "--num_fewshot=8", "--apply_chat_template"} <= set(body["argv"])


@pytest.mark.parametrize(
    ("section", "said"),
    [({"tasks": "absent"}, "Tasks not found"), ({"metric": "exact_match,strict"}, "mean exact_match,strict-match?")],
)
def test_mistakes_show_before_the_server_is_needed(job, server, section, said):
    failed, output = job.run(job.steps({"type": "lm-eval", **section}))
    assert (failed, server.seen) == ("lm-eval-setup", []) and said in output
    assert job.report("lm-eval")["status"] == "ERROR" and said in job.report("lm-eval")["error"]


def test_a_failed_install_says_what_to_do(job, tmp_path):
    steps = job.steps(
        {"type": "gsm8k", "lm_eval_package": str(tmp_path / "absent.whl")}, env={"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
    )
    failed, output = job.run(steps)
    assert failed == "gsm8k-setup" and "put lm_eval on the PATH" in output and job.report("gsm8k")["status"] == "ERROR"


def test_a_server_that_refuses_gives_no_score(job, server):
    server.answer = lambda *_: (503, {})
    assert job.run(job.steps({"type": "gsm8k", "min_score": 0.8}))[0] == "gsm8k"
    assert (job.report("gsm8k")["status"], job.report("gsm8k")["score"]) == ("ERROR", None)
    (measured,) = job.measured
    assert measured.status == "failed" and "503" in measured.error


@pytest.mark.parametrize(("least", "status"), [(0.8, "check_failed"), (0.5, "ok")])
def test_a_score_is_held_against_its_minimum(job, least, status):
    assert job.run(job.steps({"type": "gsm8k", "min_score": least}))[0] is None
    (measured,) = job.measured
    assert (measured.status, measured.results) == (status, (str(job.point.logs / "gsm8k/accuracy_report.json"),))
    assert ("gsm8k scored 0.5" in measured.error) == (status == "check_failed")
    assert (job.report("gsm8k")["status"], job.report("gsm8k")["score"]) == ("COMPLETED", 0.5)


def test_two_evaluations_of_one_type_keep_their_own_questions(job, server):
    assert (
        job.run(
            job.steps(
                {"type": "mmlu", "num_examples": 3, "repeat": 1}, {"type": "mmlu", "num_examples": 7, "repeat": 1}
            )
        )[0]
        is None
    )
    folders = [word.partition("=")[2] for _, body in server.seen for word in body["argv"] if "include_p" in word]
    tasks = [Path(folder, "task.yaml").read_text() for folder in folders]
    assert '"count": 3' in tasks[0] and '"count": 7' in tasks[1]
    assert job.report("mmlu")["status"] == job.report("mmlu-2")["status"] == "COMPLETED"


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        *((reply, 1) for reply in ("Answer: C", "**Answer:** (C)", "The answer is C.", r"answer: $\boxed{C}$")),
        ("Answer: A. No, wait.\nAnswer: C", 1),
        ("<think>Answer: A</think>Answer: C\nThis answer does it.", 1),
        *((reply, 0) for reply in ("", "C is wrong. Answer: B", "Answer: Cats", "<think>The answer is C, or")),
    ],
)
def test_the_last_answer_given_is_scored(reply, right):
    assert questions.score({"letter": "C"}, [reply]) == {"acc": right}


def test_gpqa_spreads_the_right_answer_over_the_letters():
    row = {"Question": "Q", "Correct Answer": "right", **{f"Incorrect Answer {n}": "wrong" for n in (1, 2, 3)}}
    chosen = questions.choose("gpqa", [row] * 60, 40, {})
    assert len(chosen) == 40 and {one["letter"] for one in chosen} == set("ABCD")
    assert all(f"{one['letter']}) right" in one["prompt"] for one in chosen)

import json
import re

import pytest

from srtslurm.engines import ENGINES
from srtslurm.engines.base import Shape
from srtslurm.rundir import records
from srtslurm.rundir.state import State, StepState
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Scrape

CONTEXT = 524288
CALL = {"function": {"name": "get_weather", "arguments": json.dumps({"city": "Paris"})}}


class Model:
    """Passes every check, with a word for a token. `spoil` changes its messages."""

    def __init__(self, spoil=lambda message, body: message):
        self.spoil, self.drafts = spoil, 1000

    def __call__(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"max_model_len": CONTEXT}]}
        if path == "/metrics":  # each draft since the first sample brought 3 tokens
            page = "vllm:spec_decode_num_drafts_total {}\nvllm:spec_decode_num_accepted_tokens_total {}\n"
            return 200, page.format(self.drafts, 3 * (self.drafts - 1000))
        question, self.drafts = body["messages"][0]["content"], self.drafts + 10
        if len(question.split()) + body["max_tokens"] > CONTEXT:
            return 400, "too long"
        message = {
            "content": " ".join(re.findall(r"\d{6}", question)) or "391",
            "tool_calls": [CALL] * ("tools" in body),
        }
        if body.get("chat_template_kwargs", {}).get("enable_thinking"):
            message["reasoning"] = "17 x 23"
        if (message := self.spoil(message, body)) is None:
            return 400, "no | tool\nparser `here`"
        return 200, {"choices": [{"message": message}], "usage": {"prompt_tokens": len(question.split())}}


@pytest.fixture
def steps(job):
    workers = {"prefill": 10, "decode": 3 * CONTEXT}
    states = {role: StepState(role, log_facts={"kv_cache_tokens": size}) for role, size in workers.items()}
    records.write(job.point.state, State(Status.RUNNING, steps=states))
    scrapes = [Scrape(f"{job.url}/metrics", ENGINES["vllm"].sums)]
    return job.steps({"type": "verify"}, shape=Shape(spec_decoding="mtp"), scrapes=scrapes)


def test_a_sound_deployment_passes_and_its_figures_are_in_the_markdown(job, server, steps):
    server.answer = Model()
    failed, output = job.run(steps)
    text, report = (job.point.logs / "verify/verify.md").read_text(), job.report("verify")
    assert failed is None and text in output and "6 of 6 checks passed" in text and report["score"] == 1
    assert "1,572,864 tokens; maximum concurrency 3.00x" in text and "4.00 tokens a step" in text
    assert report["tasks"]["long_context"]["metrics"]["prompt_tokens"] > 0.97 * CONTEXT


@pytest.mark.parametrize(
    ("failing", "spoil"),
    [
        ("long_context", lambda message, _: {**message, "content": "391"}),
        ("reasoning", lambda message, _: {"content": "<think>x</think>391"} if "reasoning" in message else message),
        ("no_thinking", lambda message, _: {**message, "reasoning_content": "still thinking"}),
        ("tool_call", lambda message, _: {**message, "tool_calls": None}),
        ("tool_call", lambda message, body: None if "tools" in body else message),
    ],
)
def test_each_fault_fails_its_own_check_and_the_point(job, server, steps, failing, spoil):
    server.answer = Model(spoil)
    job.run(steps)
    assert [each.status for each in job.measured] == ["check_failed"]
    report, text = job.report("verify"), (job.point.logs / "verify/verify.md").read_text()
    assert (report["status"], report["error"], len(report["tasks"])) == ("COMPLETED", f"checks failed: {failing}", 6)
    assert all(line.count("|") == 4 and line.count("`") % 2 == 0 for line in text.splitlines()[-8:])


def test_figures_that_cannot_be_found_are_failures(job, server):
    server.answer = Model()
    job.run(job.steps({"type": "verify", "checks": "kv_cache, acceptance_length"}))
    assert job.report("verify")["error"] == "checks failed: kv_cache, acceptance_length"


def test_a_dead_server_is_an_error_and_no_verdict_on_the_model(job, server, steps):
    server.shutdown()
    server.server_close()
    assert job.run(steps)[0] == "verify"
    assert (job.report("verify")["status"], job.report("verify")["score"]) == ("ERROR", None)

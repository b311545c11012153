"""The patterns that end a job, held against lines from the engines' logs and sources."""

import json
import re

import pytest

# With these the process stays up, so nothing but the line would end the job.
HANGS = re.compile(r"stays? up|hang|hung|for ever|process up|only the child")


@pytest.fixture
def lines(plan, shared):
    """Each line of the corpus, with the steps that could print it."""
    steps = {engine: [plan.steps(engine=engine)["decode-0"]] for engine in ("sglang", "vllm", "trtllm")}
    steps["frontend"] = [plan.steps()["frontend-0"], *(step for (step,) in steps.values())]
    entries = map(json.loads, (shared / "corpus/engine-log-lines.jsonl").read_text().splitlines())
    return [(entry, step) for entry in entries for step in steps[entry["engine"]]]


def matches(patterns, entry):
    return any(re.search(pattern, entry["line"]) for pattern in patterns)


def test_no_healthy_line_ends_a_job(lines):
    healthy = [(entry, step) for entry, step in lines if entry["verdict"] == "healthy"]
    assert len(healthy) > 40
    assert [entry["line"] for entry, step in healthy if matches(step.fatal, entry)] == []


def test_each_line_that_means_a_hang_ends_the_job(lines):
    fatal = [(entry, step) for entry, step in lines if entry["verdict"] == "fatal"]
    hangs = [(entry, step) for entry, step in fatal if HANGS.search(entry.get("note", ""))]
    assert len(hangs) > 10
    assert [entry["line"] for entry, step in hangs if not matches(step.fatal, entry)] == []


def test_every_other_fatal_line_at_least_explains_the_failure(lines):
    fatal = [(entry, step) for entry, step in lines if entry["verdict"] == "fatal"]
    assert [entry["line"] for entry, step in fatal if not matches(step.fatal | step.suspect, entry)] == []


def test_the_durations_of_a_start_are_found(plan, shared):
    log = (shared / "corpus/results/engine-output/vllm-mi355x-start.log").read_text()
    patterns = plan.steps(engine="vllm")["decode-0"].log_facts
    assert all(re.search(patterns[name], log) for name in ("weights_s", "compile_s", "capture_s"))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("weights_s", "[TP0] Load weight end. elapsed=12.50 s, type=DeepseekV3ForCausalLM, avail mem=90.1 GB"),
        ("capture_s", "[TP0] Capture cuda graph end. Time elapsed: 12.50 s. mem usage=2.10 GB."),
        ("capture_s", "[TP0] Capture target decode CUDA graph end. elapsed=12.50 s, mem usage=2.10 GB"),
    ],
)
def test_sglangs_durations_are_found(plan, name, line):
    assert re.search(plan.steps()["decode-0"].log_facts[name], line)[1] == "12.50"

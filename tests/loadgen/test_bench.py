"""The command."""

import pytest

from srtslurm.rundir.files import read_json


@pytest.fixture
def bench(cli, server, tokenizer_dir):
    usual = ["bench", "--url", server.url, "--model", "m", "--tokenizer", tokenizer_dir, "--isl", 64, "--osl", 4]
    return lambda *options, status: cli(*usual, "--output", "out", *options, status=status)


def test_counts_are_saved_and_failures_set_the_exit_status(bench, server, tmp_path):
    server.fault = lambda number: "cut" if number % 10 else None
    done = bench("--concurrency", "2,4", "--num-prompts", 40, "--warmup", 0, "--skip-length-check", status=1)
    assert "36 of 40 requests failed (36 cut_stream" in done.stderr
    assert read_json(tmp_path / "out/results_concurrency_2.json")["failed"] == 36
    assert server.requests[0]["prompt"].startswith("<s><user>")


def test_limits_that_nothing_meets_are_said(bench, server, tmp_path):
    server.ttft_s = 0.01
    done = bench("--concurrency", 8, "--slo", "p99_ttft_ms=1", "--num-prompts", 2, "--skip-length-check", status=1)
    assert "no concurrency meets p99_ttft_ms <= 1" in done.stdout
    assert read_json(tmp_path / "out/results_concurrency_1.json")["slo_met"] is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--concurrency four", "whole numbers"),
        ("--concurrency 0", "positive whole numbers"),
        ("--concurrency 1,024", "one number or two"),
        ("--concurrency 4 --slo p99_ttft=1", "did you mean p99_ttft_ms"),
        ("--concurrency 4,8 --slo p99_ttft_ms=1", "upper bound"),
        ("--concurrency 4 --steady 5", "between 0 and 1"),
    ],
)
def test_wrong_usage_is_explained(bench, server, options, message):
    assert message in bench(*options.split(), status=2).stderr
    assert not server.requests

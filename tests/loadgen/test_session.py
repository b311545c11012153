"""Whole measurements over real sockets."""

import dataclasses
import json
import os
import signal
import socket
import ssl
import struct
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import uvloop

import srtslurm
from srtslurm.errors import UserError
from srtslurm.loadgen import pool, progress, sampling, session, tcp, verdict
from srtslurm.loadgen.table import Counts
from srtslurm.loadgen.totals import Histogram
from srtslurm.rundir import control
from srtslurm.rundir.files import read_json, write_json


def test_figures_can_be_recomputed_from_the_records(server, measure, tmp_path):
    server.ttft_s, server.itl_s = 0.02, 0.002
    result = measure(file_suffix="_gpus_8", length_check=False)[4]
    assert result == read_json(tmp_path / "out/results_concurrency_4_gpus_8.json")
    assert (result["status"], result["completed"], result["failed"], result["errors"]) == ("ok", 20, 0, {})
    assert result["total_output_tokens"] == sum(request["max_tokens"] for request in server.requests)
    assert result["total_input_tokens"] == sum(len(request["prompt"].split()) for request in server.requests)
    assert result["end_time"] - result["start_time"] == pytest.approx(result["duration"], abs=1e-4)
    rows = pq.read_table(tmp_path / "out/requests_concurrency_4_gpus_8.parquet").to_pydict()
    assert rows["error"] == [None] * 20 and min(rows["start_s"]) == 0 and min(rows["ttft_ms"]) >= 20
    for name in ("ttft_ms", "tpot_ms", "e2el_ms"):
        assert result[f"p99_{name}"] == pytest.approx(np.percentile(rows[name], 99))
        assert result[f"std_{name}"] == pytest.approx(np.std(rows[name]))
    steps = np.array(rows["output_tokens"]) - 1
    assert rows["tpot_ms"] == pytest.approx((np.array(rows["e2el_ms"]) - rows["ttft_ms"]) / steps)
    assert result["mean_itl_ms"] == pytest.approx(np.average(rows["tpot_ms"], weights=steps))


def test_results_have_the_keys_of_published_ones(measure, shared):
    published = read_json(next((shared / "corpus/results/sa-bench").rglob("*.json")))
    assert {key.rstrip(":") for key in published} <= set(measure()[4])


@pytest.mark.parametrize("requests", [4, 100])  # too few for any sample of the loop's lag, and enough
def test_a_result_has_no_key_that_inferencex_cannot_convert(server, measure, requests):
    server.itl_s = 0.001
    result = measure(num_prompts=requests)[4]
    assert all(isinstance(value, float) for key, value in result.items() if key.endswith("ms"))
    assert all(value > 0 for key, value in result.items() if "tpot" in key)


def test_chat_waits_for_a_real_token_and_counts_by_usage(server, measure):
    server.ttft_s, server.tokens_per_chunk = 0.03, 4
    result = measure(endpoint="/v1/chat/completions", range_ratio=1, url=server.url + "/v1/")[4]
    assert (result["status"], result["total_output_tokens"]) == ("ok", 160)
    assert result["median_ttft_ms"] >= 30
    assert {path for path, _ in server.log} == {"/v1/chat/completions"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    {
        "http": "http_503",
        "error": "error_event",
        "cut": "cut_stream",
        "empty": "no_tokens",
        "short": "too_few_tokens",
        "garbage": "bad_response",
        "stall": "stalled",
    }.items(),
)
@pytest.mark.parametrize("timed", [True, False])
def test_each_kind_of_failure_is_counted_and_saved(server, measure, tmp_path, monkeypatch, fault, reason, timed):
    monkeypatch.setattr(sampling, "choose_timed", lambda lengths, *_: np.full(len(lengths), timed))
    server.fault = lambda number: fault if number in (3, 9) else None
    measure(stall_s=1.5)
    result = read_json(tmp_path / "out/results_concurrency_4.json")
    assert (result["status"], result["completed"], result["errors"]) == ("failed_requests", 18, {reason: 2})
    assert timed or result["timed_requests"] <= 2  # a refusal does not say that it closes
    assert pq.read_table(tmp_path / "out/requests_concurrency_4.parquet")["error"].to_pylist().count(reason) == 2


def test_one_failure_in_a_hundred_is_allowed(server, measure):
    server.fault, server.ttft_s = lambda number: "http" if number == 50 else None, 0.02
    result = measure(num_prompts=100)[4]
    assert (result["status"], result["failed"]) == ("ok", 1)


def test_one_hung_stream_spoils_a_measurement_by_holding_a_slot(server, measure):
    server.fault = lambda number: "stall" if number == 2 else None
    result = measure(num_prompts=200, stall_s=1.5)[4]
    assert (result["status"], result["failed"]) == ("failed_requests", 1)
    assert result["achieved_concurrency"] < 3.2


def test_a_response_left_open_after_done_is_whole(server, measure):
    server.fault = lambda number: "linger"
    assert measure(num_prompts=4)[4]["status"] == "ok"


def test_a_dead_server_ends_the_load_and_an_overloaded_one_does_not(server, measure):
    server.fault = lambda number: "http" if 5 < number < 15 else None
    assert [r["status"] for r in measure(concurrencies=[4, 2]).values()] == ["failed_requests", "ok"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        results = measure(url=url, concurrencies=[4, 2], num_prompts=100_000)
    assert list(results) == [4] and list(results[4]["errors"]) == ["no_connection"]
    assert results[4]["failed"] < 100_000 and "not sent" in results[4]["reason"]


def test_a_wrong_tokenizer_is_caught_by_one_request(server, measure):
    server.count = lambda prompt: 5 * len(prompt.split())
    results = measure(concurrencies=[4, 8], num_warmup=8)
    assert [result["status"] for result in results.values()] == ["length_mismatch"]
    assert len(server.requests) == 1
    assert measure(length_check=False)[4]["status"] == "ok"


def test_prompts_repeat_only_for_the_same_seed_and_salt(server, measure):
    def sent(**changes):
        server.requests.clear()
        seed = measure(concurrencies=[2, 4], num_warmup=4, **changes)[4]["seed"]
        starts = [request["prompt"][:16] for request in server.requests]
        assert len(set(starts)) == len(starts) == 49
        return seed, set(starts)

    seed, first = sent()
    assert sent(seed=seed)[1] == first
    assert not first & sent()[1]
    assert not sent(seed=1, prompt_salt="a")[1] & sent(seed=1, prompt_salt="b")[1]


def test_processes_share_one_limit(server, measure):
    server.ttft_s = 0.05
    result = measure(concurrencies=[7], processes=3, num_prompts=50, length_check=False)[7]
    assert (result["completed"], result["client_processes"]) == (50, 3)
    assert len({request["prompt"] for request in server.requests}) == len(server.requests) == 50
    assert 3 < server.peak <= result["peak_concurrency"] <= 7


def test_a_rate_spaces_requests_and_a_pause_is_no_stall(measure):
    result = measure(request_rate=0.9, concurrencies=[2], num_prompts=2, seed=11, stall_s=1)[2]  # a gap above 1.2 s
    assert result["status"] == "ok" and result["duration"] > 1 and result["request_rate"] == 0.9


def test_a_rate_that_was_not_reached_is_named(server, measure):
    server.ttft_s = 0.1
    result = measure(request_rate=500, concurrencies=[2], num_prompts=6)[2]
    assert result["status"] == "ok" and result["achieved_request_rate"] < 25
    assert result["caveat"].startswith("the request rate of 500 a second was not reached")
    assert measure(concurrencies=[2], num_prompts=2)[2]["caveat"] is None
    by_chance = {"achieved_request_rate": 39.5, "scheduled_request_rate": 40, "first_chunk_tokens": 1}
    assert verdict.caveat(by_chance, 50) is None


def test_too_few_requests_for_the_concurrency_are_not_ok(measure):
    results = measure(concurrencies=[8, 4], num_prompts=4)
    assert [result["status"] for result in results.values()] == ["too_few_requests", "ok"]


@pytest.fixture
def patient(monkeypatch):
    """A busy test machine does not make the client count as limited."""
    monkeypatch.setattr(verdict, "client_limited", lambda result: None)


def test_an_answer_that_comes_all_at_once_is_not_ok_and_meets_no_limit(server, measure, patient):
    server.ttft_s, server.tokens_per_chunk = 0.05, 8
    results = measure(simulated=False, slo={"median_tpot_ms": 20}, num_prompts=4)
    assert {(result["status"], result["slo_met"]) for result in results.values()} == {("unreliable_tpot", False)}


def test_one_token_is_ok_and_has_no_tpot(server, measure, patient):
    server.ttft_s = 0.01
    result = measure(simulated=False, osl=1, fake_prefill=True, length_check=False)[4]
    assert (result["status"], result["total_output_tokens"], result["median_tpot_ms"]) == ("ok", 20, None)
    assert len({request["bootstrap_room"] for request in server.requests}) == 20


def test_a_kernel_that_gives_a_short_tcp_info_is_done_without(measure, monkeypatch):
    monkeypatch.setattr(tcp, "_TCP_INFO", struct.Struct("B51xI12xI4000xI"))  # more than any kernel gives
    assert measure()[4]["completed"] == 20


def test_the_first_warm_up_may_compile_for_far_longer_than_a_stall(server, measure, patient):
    server.fault = lambda number: time.sleep(0.2 * session.WARMUP_PATIENCE + 0.5) if number == 1 else None
    result = measure(simulated=False, concurrencies=[1], num_warmup=1, num_prompts=1, stall_s=0.2)[1]
    assert len(server.requests) == 3 and "warm-up" not in (result["reason"] or "")


def test_progress_gives_tokens_a_second_and_the_time_left(monkeypatch):
    clock = iter([0, 1, 2])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    meter, counts = progress.ProgressMeter(np.full(10, 100)), Counts(limit=10, chunks=5)
    assert meter.read(counts) == control.Progress(0, 0, 10)
    counts = Counts(limit=10, ended=2, failed=1, chunks=30, completed_chunks=10, completed_tokens=100)
    assert meter.read(counts) == control.Progress(2, 1, 10, tokens_per_s=150, left_s=4)


@pytest.mark.parametrize("drops_idle", [False, True])
def test_connections_can_be_reused(server, measure, drops_idle):
    server.drops_idle = drops_idle
    assert measure(reuse_connections=True, length_check=False)[4]["completed"] == 20
    assert drops_idle or server.connections <= 4


def test_https_checks_the_certificate_and_the_key_stays_secret(server, measure, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    new = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x -addext subjectAltName=DNS:localhost"
    )
    subprocess.run(["openssl", *new.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    accept = server.get_request
    server.get_request = lambda: (context.wrap_socket(accept()[0], True, False), None)
    url = f"https://localhost:{server.server_port}"
    assert "CERTIFICATE_VERIFY_FAILED" in measure(url=url, num_prompts=1)[4]["reason"]
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    server.fault = lambda number: "http" if number == 5 else None
    result = measure(url=url)[4]
    assert result["completed"] == 19 and server.requests[0]["authorization"] == "Bearer sk-secret"
    assert "Bearer ***" in result["reason"] and "sk-secret" not in json.dumps(result)


def test_hooks_surround_the_measurement(server, measure):
    def hook(name, delay_s=0):
        return {"url": f"{server.url}/{name}", "body": {}, "delay_s": delay_s}

    measure(num_warmup=2, num_prompts=3, before=[hook("start"), hook("undo", 500)])
    paths = [path.split("/")[-1] for path, _ in server.log]
    assert paths == [*["completions"] * 3, "start", *["completions"] * 3, "undo"]
    assert measure(before=[hook("broken")])[4]["status"] == "hook_failed"
    assert measure(before=[{"url": "not a URL"}])[4]["status"] == "hook_failed"


def test_limits_are_checked_before_anything_is_sent(measure, server, monkeypatch):
    with pytest.raises(UserError, match="ports"):
        measure(concurrencies=[4, 70_000], num_prompts=None)
    monkeypatch.setattr(pool, "_raise_file_limit", lambda: 512)
    assert pool.count_processes(1500) >= 7
    with pytest.raises(UserError, match="ulimit"):
        measure(concurrencies=[4, 20_000], num_prompts=None)
    assert not server.requests


@pytest.mark.parametrize(
    ("lag_ms", "busy", "ttft_ms", "limited"),
    [(2, 0.5, 5, False), (2, 0.95, 5, True), (2, 0.95, 200, False), (15, 0.5, 200, True), (15, 0.5, 9000, False)],
)
def test_lag_counts_where_it_would_show(lag_ms, busy, ttft_ms, limited):
    result = {"completed": 1, "duration": 5, "client_busy": busy, "mean_itl_ms": 20}
    result |= {"start_lag_mean_ms": 100, "mean_e2el_ms": 10_000}
    result |= {"loop_lag_mean_ms": lag_ms, "loop_lag_p99_ms": lag_ms, "mean_ttft_ms": ttft_ms, "p99_ttft_ms": ttft_ms}
    assert bool(verdict.client_limited(result)) is limited
    assert verdict.client_limited(result | {"start_lag_mean_ms": 3000})  # the slots were never filled


def test_the_histogram_agrees_with_numpy():
    values, histogram = np.random.default_rng(0).lognormal(-4, 1, 5000), Histogram()
    histogram.add(values)
    assert [histogram.percentile(p) for p in (50, 99.9)] == pytest.approx(np.percentile(values, [50, 99.9]), rel=1e-3)
    assert (histogram.mean, histogram.std) == pytest.approx((values.mean(), values.std()))


@pytest.fixture
def step(load, tmp_path):
    """Starts the job's step from a zip, as a job does."""
    root, archive = Path(srtslurm.__file__).parent.parent, tmp_path / "step.zip"
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in root.glob("srtslurm/**/*.py"):
            zipped.write(path, path.relative_to(root))
    started = []

    def start(assignment=None, **changes):
        (tmp_path / "spec.json").write_text(json.dumps(dataclasses.asdict(load(**changes))))
        argv = [sys.executable, "-m", "srtslurm.loadgen", "spec.json"]
        env = os.environ | {"PYTHONPATH": str(archive)}
        if assignment:
            write_json(tmp_path / "assignment.json", vars(assignment))
            env[control.ASSIGNMENT] = str(tmp_path / "assignment.json")
        started.append(subprocess.Popen(argv, cwd=tmp_path, env=env, stdin=-1, stdout=-1, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def test_the_step_waits_for_go_and_reports_what_it_was_assigned(server, step, tmp_path):
    process = step(wait_for_go=True)
    assert process.communicate("") == ("", None) and process.returncode == 0 and not server.requests
    process = step(control.Assignment((2,)), concurrencies=[4, 2], processes=2, wait_for_go=True)
    lines = process.communicate("go\n")[0].splitlines()
    messages = [control.parse(line.removeprefix(control.MARK)) for line in lines if line.startswith(control.MARK)]
    result, requests = tmp_path / "out/results_concurrency_2.json", tmp_path / "out/requests_concurrency_2.parquet"
    assert [message for message in messages if not isinstance(message, control.Progress)] == [
        control.PhaseChange("warmup", 2),
        control.PhaseChange("measure", 2),
        control.Measured(2, "ok", (str(result),), (str(requests),), requests=21, cached_share=4 / 32),
        control.PhaseChange("idle", 2),
    ]
    assert any(isinstance(message, control.Progress) for message in messages)
    assert process.returncode == 0 and set(tmp_path.glob("out/*")) == {result, requests}


def test_the_step_does_not_bring_back_a_run_that_is_gone(server, step, tmp_path):
    logs = tmp_path / "run/logs"
    assert step(control.Assignment((4,)), output=str(logs / "sa-bench")).wait() == 1
    assert not (tmp_path / "run").exists() and not server.requests
    logs.mkdir(parents=True)
    process = step(control.Assignment((4,)), output=str(logs / "sa-bench"), wait_for_go=True)
    until((logs / "sa-bench").exists)
    (tmp_path / "run").rename(tmp_path / "moved")
    process.communicate("go\n")
    assert process.returncode == 1 and not (tmp_path / "run").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_finished_results_and_no_child(server, step, tmp_path, number):
    server.fault = lambda number: "stall" if number > 20 else None
    process = step(concurrencies=[2, 4], processes=2)
    until(lambda: len(server.requests) == 25)
    assert len(children(process)) == 2
    process.send_signal(number)
    process.communicate(timeout=30)  # the children hold its output open for as long as they live
    assert {path.name for path in tmp_path.glob("out/*.json")} == {"results_concurrency_2.json"}


def test_a_client_that_was_held_up_is_not_ok(server, step, tmp_path):
    server.ttft_s = 0.2
    process = step(simulated=False, length_check=False)
    until(lambda: server.requests)
    (child,) = children(process)
    os.kill(child, signal.SIGSTOP)
    time.sleep(1)
    os.kill(child, signal.SIGCONT)
    assert process.wait() == 1
    assert read_json(tmp_path / "out/results_concurrency_4.json")["status"] == "client_limited"


def test_lag_is_how_long_a_ready_socket_waits_and_not_a_timer(measure, monkeypatch):
    """With over 1,024 ready at each poll, the loop goes on reading them and lets its timers wait for 48 polls."""
    new_loop = uvloop.new_event_loop

    def crowded_loop():
        loop, (reader, writer) = new_loop(), os.pipe()
        os.write(writer, b".")
        loop.add_reader(reader, time.sleep, 0.005)
        for _ in range(1100):
            loop.add_reader(os.dup(reader), int)
        return loop

    monkeypatch.setattr(uvloop, "new_event_loop", crowded_loop)
    result = measure(concurrencies=[1], num_prompts=1, num_warmup=0, length_check=False, simulated=True)[1]
    assert result["completed"] == 1 and 0 < result["loop_lag_mean_ms"] < result["start_lag_mean_ms"] / 8

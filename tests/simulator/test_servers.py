"""Workers and router as real processes on loopback."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from srtslurm.simulator.__main__ import main

ROOT = Path(__file__).parents[2]
COMPLETION = {"model": "m", "prompt": "one two three", "max_tokens": 7}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(OSError):
            if condition():
                return
        assert time.monotonic() < deadline, "still not true after a minute"
        time.sleep(0.02)


class Process:
    def __init__(self, *argv):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        argv = [*map(str, argv), "--host", "127.0.0.1", "--port", str(self.port)]
        self.child = subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True)

    def send(self, path, body=None, timeout=30):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
        return connection

    def ask(self, path, body=None, timeout=30):
        with contextlib.closing(self.send(path, body, timeout)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def complete(self, **settings):
        return self.ask("/v1/completions", COMPLETION | settings)

    def metric(self, name):
        return float(dict(line.split() for line in self.ask("/metrics")[1].splitlines() if line[0] != "#")[name])

    def workers(self):
        return [(w["worker_type"], w["is_healthy"]) for w in json.loads(self.ask("/workers")[1])["workers"]]

    def ready(self):
        until(lambda: self.ask("/health")[0] == 200)
        return self


class Stack(contextlib.ExitStack):
    def start(self, *argv):
        process = Process(*argv)
        self.enter_context(process.child)
        self.callback(process.child.kill)
        return process

    def worker(self, role, *more):
        return self.start(sys.executable, "-m", "srtslurm.simulator", "worker", "--model", "m", "--role", role, *more)

    def router(self, *more):
        return self.start(sys.executable, "-m", "srtslurm.simulator", "router", "--model", "m", *more)


@pytest.fixture
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def deployment():
    with Stack() as stack:
        options = ("--speed", 10, "--stream-interval", 4, "--context-length", 1_000_000)
        prefill, first, second, agg = (stack.worker(role, *options) for role in ("prefill", "decode", "decode", "agg"))
        router = stack.router("--prefill", prefill.url, "--decode", first.url, "--decode", second.url)
        until(lambda: router.workers() == [("prefill", True), ("decode", True), ("decode", True)])
        yield {"router": router, "agg": agg.ready(), "prefill": prefill, "decodes": [first, second]}


@pytest.fixture(params=["router", "agg"])
def server(request, deployment):
    return deployment[request.param]


WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def events(text):
    *lines, done = (line.removeprefix("data: ") for line in text.strip().split("\n\n"))
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("prompt", ["one two  three", [5, 6, 7], ["a b c"], [[5, 6, 7]]])
def test_a_completion_counts_words_or_ids(server, prompt):
    reply = json.loads(server.complete(prompt=prompt)[1])
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 7, "total_tokens": 10}
    assert len(reply["choices"][0]["text"].split()) == 7


def test_a_stream_follows_the_interval_and_ends_with_usage(server):
    *chunks, last = events(server.complete(**WITH_USAGE)[1])
    assert [len(chunk["choices"][0]["text"].split()) for chunk in chunks] == [1, 4, 2]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "length"]
    assert last["usage"]["completion_tokens"] == 7


@pytest.mark.parametrize("options", [None, {"include_usage": False}])
def test_usage_is_streamed_only_when_asked_for(server, options):
    chunks = events(server.complete(stream=True, stream_options=options)[1])
    assert [len(chunk["choices"][0]["text"].split()) for chunk in chunks] == [1, 4, 2]


def test_chat_streamed_and_whole(server):
    messages = [{"role": "system", "content": "a b"}, {"role": "user", "content": [{"type": "text", "text": "c d"}]}]
    body = {"messages": messages, "max_completion_tokens": 3}
    whole = json.loads(server.ask("/v1/chat/completions", body)[1])
    *chunks, last = events(server.ask("/v1/chat/completions", body | WITH_USAGE)[1])
    assert "".join(c["choices"][0]["delta"]["content"] for c in chunks) == whole["choices"][0]["message"]["content"]
    assert last["usage"] == whole["usage"] == {"prompt_tokens": 4, "completion_tokens": 3, "total_tokens": 7}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("not json", "malformed"),
        ({}, "give a prompt"),
        ({"prompt": ["a", "b"]}, "one prompt"),
        (COMPLETION | {"max_tokens": 0}, "at least 1"),
        (COMPLETION | {"max_tokens": 1_000_000}, "context length"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, body, cause):
    status, text = server.ask("/v1/completions", body)
    assert status == 400
    assert cause in text


def test_the_other_routes_on_one_kept_connection(server):
    with contextlib.closing(server.send("/v1/models")) as connection:
        assert json.load(connection.getresponse())["data"][0]["id"] == "m"
        for path, status in {"/flush_cache": 200, "/start_profile": 200, "/stop_profile?x=1": 200, "/no": 404}.items():
            connection.request("POST", path)
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (status, True)


def test_every_worker_serves_and_the_counters_add_up(deployment):
    workers = [deployment["prefill"], *deployment["decodes"]]
    before = [worker.metric("sim_generation_tokens_total") for worker in workers]
    with ThreadPoolExecutor(8) as pool:
        assert {status for status, _ in pool.map(lambda _: deployment["router"].complete(), range(24))} == {200}
    prefill, *decodes = (w.metric("sim_generation_tokens_total") - n for w, n in zip(workers, before, strict=True))
    assert (prefill, sum(decodes)) == (24, 24 * 7)
    assert all(decodes)


@pytest.mark.parametrize("routed", [False, True])
def test_a_client_that_leaves_frees_its_slot(stack, routed):
    worker = stack.worker("agg", "--max-batch", 1).ready()
    front = stack.router("--agg", worker.url).ready() if routed else worker
    clients = [front.send("/v1/completions", COMPLETION | {"max_tokens": 10**6}) for _ in range(3)]
    until(lambda: (worker.metric("sim_running_requests"), worker.metric("sim_queued_requests")) == (1, 2))
    for client in clients:
        client.close()
    assert front.complete()[0] == 200
    assert worker.metric("sim_kv_usage") == 0


def test_nothing_is_healthy_while_loading(stack):
    worker = stack.worker("agg", "--load-time-s", 600)
    router = stack.router("--agg", worker.url)
    for process in (worker, router):
        until(lambda process=process: process.ask("/health")[0] == 503)
        assert process.complete()[0] == 503
    assert router.workers() == [("regular", False)]


def test_it_logs_its_cache_binds_one_address_and_stops_on_request(stack):
    worker = stack.worker("agg", "--gpus", 2).ready()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", worker.port))
    worker.child.terminate()
    assert "KV cache: 800000 tokens\n" in worker.child.communicate()[0]
    assert worker.child.returncode == 0


def test_a_crash_cuts_streams_and_shows_in_the_router(stack):
    worker = stack.worker("agg", "--fault", "crash:2")
    router = stack.router("--agg", worker.url).ready()
    with contextlib.closing(router.send("/v1/completions", COMPLETION | {"stream": True, "max_tokens": 10**6})) as c:
        stream = c.getresponse()
        assert router.complete()[0] == 502
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            stream.read()
    assert worker.child.wait() == -signal.SIGKILL
    assert router.workers() == [("regular", False)]


def test_a_fault_with_a_marker_fires_once(stack, tmp_path):
    options = ("--fault", "exit0", "--fault-once", tmp_path / "marker")
    assert stack.worker("agg", *options).child.wait() == 0
    assert stack.worker("agg", *options).ready().complete()[0] == 200


def test_several_faults_in_one_worker(stack, tmp_path):
    faults = ("--fault", "ignore-term", "--fault", "oom:1", "--fault", "hang:2", "--fault-once", tmp_path / "marker")
    worker = stack.worker("agg", *faults).ready()
    worker.child.terminate()
    assert worker.complete()[0] == 200
    for request in (("/v1/completions", COMPLETION), ("/health",)):
        with pytest.raises(TimeoutError):
            worker.ask(*request, timeout=0.5)
    worker.child.kill()
    assert "CUDA out of memory" in worker.child.communicate()[0]


def test_an_unavailable_router_looks_healthy(stack, deployment):
    router = stack.router("--agg", deployment["agg"].url, "--fault", "unavailable").ready()
    assert router.workers() == [("regular", True)]
    assert router.complete()[0] == 503


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("worker --role agg --fault crsh", "did you mean crash?"),
        ("worker --role agg --fault crash:soon", "count of requests"),
        ("worker --role agg --fault unavailable", "only the router"),
        ("worker --role agg --speed 0", "above 0"),
        ("router --prefill http://127.0.0.1:1", "both --prefill and --decode"),
        ("router --agg localhost", "http://HOST:PORT"),
    ],
)
def test_wrong_usage_names_the_cause(argv, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*argv.split(), "--port", "1", "--model", "m"])
    assert cause in capsys.readouterr().err


def test_a_taken_port_is_named(deployment):
    argv = f"-m srtslurm.simulator worker --role agg --model m --port {deployment['agg'].port}".split()
    result = subprocess.run([sys.executable, *argv], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("Address already in use\n")


@pytest.mark.engines
@pytest.mark.parametrize(
    ("module", "mode"),
    [("sglang_router.launch_router", "--pd-disaggregation"), ("vllm_router.launch_router", "--vllm-pd-disaggregation")],
)
def test_workers_serve_behind_a_real_router(stack, tool, module, mode):
    python = tool("routers") / "bin/python"
    prefill, decode = stack.worker("prefill").ready(), stack.worker("decode").ready()
    router = stack.start(
        *(python, "-m", module, mode, "--prefill", prefill.url, "--decode", decode.url, "--log-level", "error"),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--worker-startup-check-interval", 1),
    )
    until(lambda: router.complete()[0] == 200)
    assert events(router.complete(**WITH_USAGE)[1])[-1]["usage"]["completion_tokens"] == 7
    chat = {"model": "m", "messages": [{"role": "user", "content": "a b"}], "max_tokens": 3}
    assert json.loads(router.ask("/v1/chat/completions", chat)[1])["usage"]["total_tokens"] == 5
    assert prefill.metric("sim_requests_total") == decode.metric("sim_requests_total") == 3

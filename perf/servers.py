"""Servers to point the load generator at, for benchmarks and tests."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
DYNAMO = TOOLS / "dynamo/bin/python"
TOKENIZER = TOOLS / "tokenizer"
MODEL = "smol"
# Dynamo's event plane listens on every interface, so it is only ever run behind this, where loopback is the only one.
OWN_NETWORK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && OWN_NETWORK=1 exec "$@"', "sh")


def in_own_network():
    return "OWN_NETWORK" in os.environ


@contextlib.contextmanager
def serving(commands, **env):
    """Run `commands(port)`, and yield the URL once it completes a request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    body = json.dumps({"model": MODEL, "prompt": "a", "max_tokens": 2}).encode()
    request = urllib.request.Request(url + "/v1/completions", body, {"Content-Type": "application/json"})
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        for argv in commands(str(port)):
            process = stack.enter_context(subprocess.Popen(argv, env=os.environ | env, stdout=log, stderr=log))
            stack.callback(process.kill)
        for _ in range(600):
            with contextlib.suppress(OSError):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).close()
                break
            time.sleep(0.2)
        else:
            log.seek(0)
            raise RuntimeError(f"the server did not start:\n{log.read().decode()[-3000:]}")
        yield url


def simulator(*options):
    worker = [sys.executable, "-m", "srtslurm.simulator", "worker", "--role", "agg", "--model", MODEL, "--gpus", "4"]
    return serving(lambda port: [[*worker, "--host", "127.0.0.1", "--port", port, "--load-time-s", "0", *options]])


@contextlib.contextmanager
def dynamo(*options):
    """The real frontend, with a mocker behind it."""
    assert in_own_network()
    planes = ["--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq"]
    hosts = ("DYN_TCP_RPC_HOST", "DYN_SYSTEM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_TCP_RESPONSE_STREAM_HOST")

    def commands(port):
        yield [DYNAMO, "-m", "dynamo.frontend", "--http-host", "127.0.0.1", "--http-port", port, *planes]
        yield [DYNAMO, "-m", "dynamo.mocker", "--model-path", TOKENIZER, "--model-name", MODEL, *planes, *options]

    env = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "DYN_LOG": "warn", **dict.fromkeys(hosts, "127.0.0.1")}
    with tempfile.TemporaryDirectory() as store, serving(commands, DYN_FILE_KV=store, **env) as url:
        yield url


@contextlib.contextmanager
def nginx(upstream, buffering):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        paths = "".join(
            f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )

        def commands(port):
            proxy = f"proxy_pass {upstream}; proxy_http_version 1.1; proxy_buffering {buffering};"
            Path(folder, "conf").write_text(
                f"daemon off; master_process off; pid {folder}/pid; error_log stderr;"
                "events { worker_connections 4096; }"
                f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; location / {{ {proxy} }} }} }}"
            )
            return [["nginx", "-e", "stderr", "-c", f"{folder}/conf"]]

        with serving(commands) as url:
            yield url


def uvicorn():
    """A token every 50 ms, from the HTTP server that vLLM and SGLang use. The routers bring it."""
    argv = [TOOLS / "routers/bin/python", "-m", "uvicorn", "--app-dir", Path(__file__).parent, "asgi_server:app"]
    return serving(
        lambda port: [[*argv, "--host", "127.0.0.1", "--port", port, "--lifespan", "off", "--no-access-log"]]
    )

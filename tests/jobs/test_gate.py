"""The key check before a standing server."""

import asyncio
import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from srtslurm.runtime.gate import Visitor
from tests.jobs.builders import until

KEY = "made-up-key"


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def gate():
    """The gate's port, and the paths that the server behind it was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        argv = [sys.executable, "-m", "srtslurm.runtime.gate", f"--listen=127.0.0.1:{port}", "--open=/health"]
        argv.append(f"--to=127.0.0.1:{server.server_port}")
        with subprocess.Popen(argv, env=os.environ | {"OPENAI_API_KEY": KEY}, start_new_session=True) as process:
            try:
                until(lambda: is_open(port))
                yield port, server.seen
            finally:
                os.killpg(process.pid, signal.SIGKILL)
        server.shutdown()


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def post(connection, headers, body=b"{}"):
    connection.request("POST", "/v1/completions", body, headers)
    answer = connection.getresponse()
    return answer.status, answer.read()


@pytest.mark.parametrize("headers", [{"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}])
def test_with_the_key_large_requests_pass_unchanged_on_one_connection(gate, headers):
    connection = http.client.HTTPConnection("127.0.0.1", gate[0])
    for body in (os.urandom(8 << 20), b"again"):
        assert post(connection, headers, body) == (200, body)
    connection.close()


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer "}])
def test_without_the_key_nothing_reaches_the_server(gate, headers):
    port, seen = gate
    seen.clear()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    assert post(connection, headers, bytes(1 << 20))[0] == 401
    connection.close()
    assert not seen


def test_an_open_path_opens_nothing_else_on_its_connection(gate):
    port, seen = gate
    seen.clear()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\nPOST /v1/completions HTTP/1.1\r\n\r\n")
        assert connection.makefile("rb").read().count(b"200 OK") == 1
    assert seen == ["/health"]


def test_small_writes_to_a_client_are_not_held_back():
    async def no_delay(accepted):
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: Visitor(b"key", ("127.0.0.1", 1), []), accepted
        )
        with contextlib.closing(transport):
            return accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        assert asyncio.run(no_delay(listener.accept()[0]))

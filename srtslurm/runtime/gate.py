"""Lets through to a server only the connections that bring its API key.

    python3 RUN/srtslurm.pyz runtime.gate --listen HOST:PORT --to HOST:PORT [--open PATH]...

Dynamo's frontend has no key of its own, and other routers take theirs as an argument, which every user can read.
Only a connection's first request is read. From then on bytes are copied as they come, so streams keep their timing.
"""

from __future__ import annotations

import argparse
import asyncio
import hmac
import os
import re
import socket
import time
from collections.abc import Sequence
from typing import cast

from srtslurm.rundir.steps import API_KEY

MOST_PROCESSES = 8
LONGEST_HEAD = 1 << 16
HEAD_TIMEOUT_S = 600  # clients open connections ahead of their first request
_REFUSED_BODY = b'{"error": {"message": "this server needs its API key; set OPENAI_API_KEY", "code": 401}}'
REFUSED = (
    b"HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Bearer\r\nContent-Type: application/json\r\n"
    b"Connection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(_REFUSED_BODY), _REFUSED_BODY)
)
# OpenAI's clients send the first header, and Anthropic's the second.
_KEY = re.compile(rb"\r\n(?:authorization:[ \t]*bearer[ \t]|x-api-key:)[ \t]*([^\r]*)", re.IGNORECASE)


class Side(asyncio.Protocol):
    """One end of a relayed connection, which writes what it reads to the other."""

    transport: asyncio.Transport

    def __init__(self, peer: asyncio.Transport | None = None) -> None:
        self.peer = peer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # asyncio does this only for listeners of its own making. Without it, tokens wait 40 ms for an acknowledgement.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data: bytes) -> None:
        if self.peer:
            self.peer.write(data)

    def pause_writing(self) -> None:
        if self.peer:
            self.peer.pause_reading()

    def resume_writing(self) -> None:
        if self.peer:
            self.peer.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self.peer:
            self.peer.close()


class Visitor(Side):
    """The client's end. Nothing reaches the server until its first request has been judged."""

    def __init__(self, key: bytes, server: tuple[str, int], open_paths: Sequence[bytes]) -> None:
        super().__init__()
        self._key = key
        self._server = server
        self._open_paths = open_paths
        self._received = b""
        self._judged = False
        self._trusted = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._timer = asyncio.get_running_loop().call_later(HEAD_TIMEOUT_S, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        if self._trusted:
            super().data_received(data)
        elif not self._judged:
            self._received += data
            head, blank_line, _ = self._received.partition(b"\r\n\r\n")
            if blank_line or len(head) > LONGEST_HEAD:
                self._judge(head)

    def _judge(self, head: bytes) -> None:
        self._judged = True
        given = _KEY.search(head)
        method, _, rest = head.partition(b" ")
        path = rest.partition(b" ")[0]
        if given and hmac.compare_digest(given[1].strip(), self._key):
            self._trusted = True
            self._relay(self._received)
        elif method == b"GET" and path in self._open_paths:
            # A request of our own making, so that nothing else can ride on this connection.
            self._relay(b"GET %s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n" % path)
        else:
            self.transport.write(REFUSED)
            self.transport.write_eof()  # closing with its body unread would reset the connection, and lose the answer
        self._received = b""

    def _relay(self, first: bytes) -> None:
        self._timer.cancel()
        self.transport.pause_reading()
        self._connecting = asyncio.ensure_future(self._connect(first))

    async def _connect(self, first: bytes) -> None:
        loop = asyncio.get_running_loop()
        try:
            self.peer, _ = await loop.create_connection(lambda: Side(self.transport), *self._server)
        except OSError:
            self.transport.close()
            return
        if self.transport.is_closing():
            self.peer.close()
            return
        self.transport.resume_reading()
        self.peer.write(first)


async def serve(listener: socket.socket, key: bytes, server: tuple[str, int], open_paths: Sequence[bytes]) -> None:
    loop = asyncio.get_running_loop()
    gate = await loop.create_server(lambda: Visitor(key, server, open_paths), sock=listener, backlog=65535)
    await gate.serve_forever()


def wait_for(server: tuple[str, int]) -> None:
    """Those who wait for the public port take it to mean that the server is there."""
    while True:
        try:
            socket.create_connection(server, timeout=5).close()
            return
        except OSError:
            time.sleep(0.1)


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host, int(port)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", type=address, required=True)
    parser.add_argument("--to", type=address, required=True)
    parser.add_argument("--open", type=os.fsencode, action="append", default=[], help="a path to GET without the key")
    options = parser.parse_args()
    key = os.environ.get(API_KEY, "").strip().encode()
    if not key:
        parser.error(f"{API_KEY} is empty")
    wait_for(options.to)
    listener = socket.create_server(options.listen, backlog=65535)
    # A large deployment streams more chunks than one core can copy.
    for _ in range(min(MOST_PROCESSES, os.cpu_count() or 1) - 1):
        if os.fork() == 0:
            break
    asyncio.run(serve(listener, key, options.to, options.open))


if __name__ == "__main__":
    main()

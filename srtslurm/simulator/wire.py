"""The two kinds of connection: HTTP for clients, and the link between our router and a worker.

A link carries all of a worker's requests as short rows, so a request costs one socket and one parse in all.
"""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

import httptools

LINK_OPENING = b"\0"  # no HTTP request starts with this, so both kinds can share a worker's port
MAX_BODY_BYTES = 64 << 20


class Connection(asyncio.Protocol):
    """One HTTP client, with one request at a time."""

    def __init__(self, handle: Callable[["Connection", str, bytes], None], link: Callable[[], "Link"] | None) -> None:
        self.handle = handle
        self.link = link
        self.parser: Any = httptools.HttpRequestParser(self)
        self.url = b""
        self.body = bytearray()
        self.keep_alive = False
        self.on_lost: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost:
            self.on_lost()
        self.parser = self.on_lost = None  # both refer back to this object

    def data_received(self, data: bytes) -> None:
        if self.link and data == LINK_OPENING:
            link = self.link()
            self.transport.set_protocol(link)
            link.connection_made(self.transport)
            return
        self.link = None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keep_alive = False
            self.refuse(400, "this is not plain HTTP/1.1")
        if len(self.body) > MAX_BODY_BYTES:
            self.keep_alive = False
            self.refuse(413, f"the body is over {MAX_BODY_BYTES} bytes")

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        route = (self.parser.get_method() + b" " + self.url.partition(b"?")[0]).decode("latin-1")
        body = bytes(self.body)
        self.url = b""
        self.body = bytearray()
        self.keep_alive = self.parser.should_keep_alive()
        self.handle(self, route, body)

    @property
    def end_of_head(self) -> bytes:
        return b"\r\n" if self.keep_alive else b"Connection: close\r\n\r\n"

    def write(self, data: bytes, last: bool) -> None:
        if self.transport.is_closing():
            return
        self.transport.write(data)
        if last:
            self.on_lost = None
            if not self.keep_alive:
                self.transport.close()

    def respond(self, content: object, status: int = 200) -> None:
        """Send a whole reply: a string as plain text, anything else as JSON."""
        if isinstance(content, str):
            kind = "text/plain; version=0.0.4"
            body = content.encode()
        else:
            kind = "application/json"
            body = json.dumps(content).encode()
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}"
        self.write(head.encode() + b"\r\n" + self.end_of_head + body, last=True)

    def refuse(self, status: int, message: str) -> None:
        self.respond({"error": {"message": message, "code": status}}, status)


class Link(asyncio.Protocol, ABC):
    """Rows of numbers, sent in batches as lines of JSON."""

    def __init__(self, delay_s: float) -> None:
        self.delay_s = delay_s
        self.outgoing: list[tuple[float, ...]] = []
        self.partial = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *lines, self.partial = (self.partial + data).split(b"\n")
        for line in lines:
            for row in json.loads(line):
                self.receive(row)

    @abstractmethod
    def receive(self, row: list[Any]) -> None: ...

    def send(self, *row: float) -> None:
        if not self.outgoing:
            asyncio.get_running_loop().call_later(self.delay_s, self._flush)
        self.outgoing.append(row)

    def _flush(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(json.dumps(self.outgoing).encode() + b"\n")
        self.outgoing.clear()

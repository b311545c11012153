"""One connection: reads a streamed completion, times its chunks, and says whether it was whole."""

import asyncio
import contextlib
import re
import socket
import struct
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, cast

import httptools
import msgspec

MAX_EVENT_BYTES = 16 << 20
DETAIL_BYTES = 400
CLOSE_GRACE_S = 0.25  # for the response to end after [DONE]

# Closing with a reset leaves no TIME_WAIT, which would use up the ports at about 470 requests a second.
_NO_LINGER = struct.pack("ii", 1, 0)
_TCP_INFO = struct.Struct("68xI28xI")  # tcpi_rtt and tcpi_total_retrans
_NO_TAIL = b"\0no event ends like this\0"
_AFTER_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"(?:[^"\\]|\\.)+(".*)')


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Stream(asyncio.Protocol):
    """Calls `on_end` once for each `begin`, with `error` empty if the answer was whole."""

    __slots__ = (
        *("_gaps", "_body", "_complete", "_done", "_finished", "_on_end", "_parser", "_pending", "_tail"),
        *("answered", "chunks", "detail", "error", "first", "index", "last", "output_tokens", "prompt_tokens"),
        *("reusable", "start", "transport", "wanted", "_request", "_status", "_unread"),
    )

    def __init__(self, gaps: list[float], on_end: Callable[["Stream"], None]) -> None:
        self._gaps = gaps
        self._on_end = on_end
        self._pending = False
        self._tail = _NO_TAIL
        self.transport: asyncio.Transport | None = None

    def begin(self, index: int, request: Callable[[int], bytes], wanted: int) -> None:
        """Start the clock, and send the request now or as soon as there is a connection."""
        self.index, self.wanted = index, wanted
        self.error = self.detail = ""
        self.first = self.last = 0.0
        self.chunks = self.prompt_tokens = self._status = 0
        self.output_tokens: int | None = None
        self.answered = self.reusable = self._complete = self._done = self._finished = False
        self._pending = True
        self._request = request
        self._body: list[bytes] = []
        self._unread = bytearray()
        self._parser: Any = httptools.HttpResponseParser(self)
        self.start = monotonic()
        if self.transport:
            self._write(self.transport)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        connection = transport.get_extra_info("socket")
        with contextlib.suppress(OSError):  # already reset, which connection_lost will say
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            if sys.platform == "linux" and not transport.get_extra_info("sslcontext"):
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                round_trip_us, retries = _TCP_INFO.unpack(info)
                if not retries:  # count the handshake as the kernel timed it, without our own wait to hear of it
                    self.start = max(self.start, monotonic() - round_trip_us / 1e6)
        self._write(self.transport)

    def _write(self, transport: asyncio.Transport) -> None:
        transport.write(self._request(self.index))  # made only now, as thousands may be waiting to connect

    def data_received(self, data: bytes) -> None:
        now = monotonic()
        # Nearly every read is one HTTP chunk holding one line that ends as the last token's did: no finish reason,
        # no usage. That is a token too. Passing over a whole chunk leaves the HTTP parser in the right state.
        # These two tests take half the time of endswith and find, which parse their arguments slowly.
        if (head := data.removesuffix(self._tail)) is not data:
            if 10 not in head[8:]:
                self._gaps.append(now - self.last)
                self.last = now
                self.chunks += 1
                return
            count = data.count(self._tail)
            if data.count(10) == 4 * count:  # several such chunks, and nothing else
                self._gaps += [now - self.last] + [0.0] * (count - 1)
                self.last = now
                self.chunks += count
                return
        if self._pending:
            self._parse(data, now)

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        if self._pending:
            # A response of unstated length ends this way, so what it held decides.
            self._end(whole=self._done or (self._finished and self.output_tokens is not None), cause=exc)

    def fail(self, reason: str, detail: object) -> None:
        if not self._pending:
            return
        if isinstance(detail, bytes | bytearray):
            detail = detail.decode(errors="replace")
        self.error, self.detail = reason, str(detail)
        self._release()

    # httptools calls these three.

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        self._complete = self._status >= 200
        self.reusable = self._complete and self._parser.should_keep_alive()

    def _parse(self, data: bytes, now: float) -> None:
        self.answered = True
        self._tail = _NO_TAIL
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail("bad_response", error)
            return
        body = b"".join(self._body)
        self._body.clear()
        self._unread += body
        if self._status == 200 and (b"\n" in body or self._complete):
            tail = self._read_lines(now)
            if tail and body.endswith(b"\n\n") and data.endswith(b"\n\n\r\n"):  # so this read ended with its chunk
                self._tail = tail
        if not self._pending:
            return
        if self._complete or len(self._unread) > MAX_EVENT_BYTES:
            concluded = self._done or self._finished or self.output_tokens is not None
            self._end(whole=self._complete and (concluded or not self.chunks))
        elif self._done:
            asyncio.get_running_loop().call_later(CLOSE_GRACE_S, self._end_if_still, self.index)

    def _read_lines(self, now: float) -> bytes | None:
        """Handle each whole line. If the last event was an ordinary token, return how it ended."""
        lines = self._unread.split(b"\n")
        self._unread = bytearray() if self._complete else lines.pop()
        ordinary = None
        for line in lines:
            if line.startswith(b"data:"):
                ordinary = line if self._read_event(line[5:], now) else None
            elif line.startswith(b"event:") and line[6:].strip() == b"error":
                self.fail("error_event", b" ".join(lines[lines.index(line) :]))
            if not self._pending:
                return None
        found = _AFTER_TEXT.search(ordinary) if ordinary and not self._done else None
        return bytes(found[1]) + b"\n\n\r\n" if found else None

    def _read_event(self, payload: bytearray, now: float) -> bool:
        """Return whether it was a token and nothing more."""
        try:
            event = _decode(payload)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if payload.strip() == b"[DONE]":
                self._done = True
            elif payload.strip():
                self.fail("bad_response", payload)
            return False
        choice = event.choices[0] if event.choices else None
        if event.error or event.object == "error" or (choice and choice.finish_reason in ("error", "abort")):
            self.fail("error_event", payload)
            return False
        if event.usage:
            self.prompt_tokens = event.usage.prompt_tokens or 0
            self.output_tokens = event.usage.completion_tokens
        if not choice:
            return False
        self._finished = self._finished or bool(choice.finish_reason)
        delta = choice.delta
        if self.chunks:
            self._gaps.append(now - self.last)
        elif delta and not (delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls):
            return False  # a chat may open with the role alone, before any token exists
        else:
            self.first = now
        self.last = now
        self.chunks += 1
        return not (event.usage or self._finished)

    def _end_if_still(self, index: int) -> None:
        if self._pending and self.index == index:
            self._end(whole=True)

    def _end(self, whole: bool, cause: Exception | None = None) -> None:
        got = self.output_tokens
        if self._status >= 201:
            self.fail(f"http_{self._status}", self._unread)
        elif not whole:
            self.fail("cut_stream", cause or f"the stream ended after {self.chunks} chunks")
        elif not self.chunks or got == 0:
            self.fail("no_tokens", "the answer held no streamed token")
        elif got is None and self.chunks < self.wanted:
            self.fail("too_few_tokens", f"{self.chunks} chunks for {self.wanted} tokens, and no usage to count by")
        elif got is not None and got < self.wanted:
            self.fail("too_few_tokens", f"{got} of {self.wanted} tokens; the server must honour ignore_eos")
        elif got is not None and got > 2 * self.wanted + 64:  # speculative decoding may overshoot a little
            self.fail("too_many_tokens", f"{got} tokens where max_tokens was {self.wanted}")
        else:
            self.output_tokens = got or self.wanted
            self._release()

    def _release(self) -> None:
        self._pending = False
        self._tail = _NO_TAIL
        self._parser = None  # it refers back to this object
        self._on_end(self)

"""One connection: it sends a request, and reads the response into an Answer."""

import asyncio
import random
import re
import socket
import zlib
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol, cast

import httptools

from srtslurm.loadgen import tcp
from srtslurm.loadgen.answer import Answer, RequestFailedError
from srtslurm.loadgen.events import EventSplitter
from srtslurm.loadgen.stamps import StampedReader, read_with_stamps

MAX_EVENT_BYTES = 16 << 20
CLOSE_GRACE_S = 0.25  # for the response to end after [DONE], and then for the server to close
NOTICEABLE_IDLE_S = 0.2  # a shorter wait may be our own lag, which timed streams have too

_NO_TAIL = b"\0no event ends like this\0"
_AFTER_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"(?:[^"\\]|\\.)+(".*)')


class StreamOwner(Protocol):
    def stream_ended(self, stream: "Stream") -> None:
        """This is called once for each `begin`. The stream has no failure if the answer was whole."""

    def stream_closed(self, stream: "Stream") -> None:
        """The connection has gone, while no request was under way."""


class Stream(asyncio.Protocol):
    __slots__ = (
        *("answer", "answered", "failure", "index", "keeps_alive", "on_body", "start", "transport"),
        *("_body", "_complete", "_encoding", "_gather_bytes", "_inflater", "_owner", "_parser", "_pending"),
        *("_request", "_socket", "_splitter", "_stamped", "_status", "_tail", "_waited_s", "_wake_bytes"),
    )

    def __init__(self, owner: StreamOwner, gather_bytes: int = 0) -> None:
        """An untimed answer is left with the kernel until there are `gather_bytes` of it, or the server closes."""
        self.transport: asyncio.Transport | None = None
        self._owner = owner
        self._gather_bytes = gather_bytes
        self._wake_bytes = 0  # 0 until the kernel has been asked to gather
        self._socket: socket.socket | None = None  # only of a connection without TLS
        self._stamped: StampedReader | None = None
        self._waited_s = 0.0  # how long the last chunk had waited to be read
        self._pending = False
        self._tail = _NO_TAIL
        self._body: list[bytes] = []
        self.on_body = self._body.append  # httptools calls this for each HTTP chunk

    def begin(self, index: int, request: Callable[[int], bytes], answer: Answer) -> None:
        """Start the clock, and send the request now or as soon as there is a connection."""
        self.index = index
        self.answer = answer
        self.failure: RequestFailedError | None = None
        self.answered = False
        self.keeps_alive = False
        self._request = request
        self._pending = True
        self._complete = False
        self._status = 0
        self._encoding = b""
        self._inflater: Any = None
        self._splitter = EventSplitter()
        self._parser: Any = httptools.HttpResponseParser(self)
        self.start = monotonic()
        if self.transport:
            self.transport.write(request(index))

    def fail(self, kind: str, detail: object) -> None:
        if self._pending:
            self._release(RequestFailedError(kind, detail))

    def take_gaps_from_stamps(self) -> None:
        """Leave our own delays out of the gaps between chunks. Each read then costs a little more."""
        if self.transport and self._socket and self._pending:
            self._stamped = read_with_stamps(self.transport, self._read_stamped)

    def wake(self) -> None:
        """Read what the kernel has gathered so far, or else the next bytes that come."""
        if self._wake_bytes > 1:
            self._wake_at(1)

    @property
    def reusable(self) -> bool:
        return bool(self.transport) and self._complete and self.keeps_alive and not self.failure

    @property
    def closed_by_server(self) -> bool:
        if not self.transport:
            return True
        info = self._tcp_info()
        return info is not None and not info.open

    # The event loop calls these three.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        connection = transport.get_extra_info("socket")
        tcp.reset_on_close(connection)
        if not transport.get_extra_info("sslcontext"):
            self._socket = connection
        info = self._tcp_info()
        if info and not info.retransmissions:
            # Count the handshake as the kernel timed it, without our own wait to hear of it.
            self.start = max(self.start, monotonic() - info.round_trip_s)
        self.transport.write(self._request(self.index))  # made only now, as thousands may be waiting to connect

    def data_received(self, data: bytes) -> None:
        now = monotonic()
        # Nearly every read of a timed stream is one HTTP chunk holding one line that ends as the last token's did: no
        # finish reason, no usage. That is a token too. Passing over a whole chunk leaves the parsers in the right
        # state. These two tests take half the time of endswith and find, which parse their arguments slowly.
        if (head := data.removesuffix(self._tail)) is not data and 10 not in head[8:]:
            answer = self.answer
            answer.log.gaps.append(now - answer.last)
            answer.last = now
            answer.chunks += 1
        elif head is not data and data.count(10) == 4 * (chunks := data.count(self._tail)):
            self.answer.count(chunks, now)  # several such chunks, and nothing else
        elif self._pending:
            try:
                self._read(data, now)
            except RequestFailedError as failure:
                self._release(failure)

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._socket = None
        if self._stamped:
            self._stamped.close()
            self._stamped = None
        if not self._pending:
            self._owner.stream_closed(self)
            return
        # A response of unstated length ends this way, so what it held decides.
        answer = self.answer
        self._end(whole=answer.done or (answer.finished and answer.output_tokens is not None), cause=exc)

    # httptools calls these three.

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-encoding":
            self._encoding = value.strip().lower()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self.keeps_alive = self._parser.should_keep_alive()
        if self.keeps_alive and self._status >= 200:
            self.answer.timed = True  # no close would say that it has ended

    def on_message_complete(self) -> None:
        self._complete = self._status >= 200

    def _read_stamped(self, data: bytes, waited_s: float) -> None:
        """Only the gaps are corrected. The first and last tokens keep our delay, as those of untimed streams do."""
        answer = self.answer
        gaps = answer.log.gaps
        new_gap = len(gaps)
        chunks = answer.chunks
        self.data_received(data)
        if answer.chunks == chunks:
            return
        if chunks and len(gaps) > new_gap:
            gaps[new_gap] = max(gaps[new_gap] - waited_s + self._waited_s, 0)
        self._waited_s = waited_s

    def _read(self, data: bytes, now: float) -> None:
        self.answered = True
        self._tail = _NO_TAIL
        answer = self.answer
        body = self._take_body(data)
        if self._wake_bytes and (self._wake_bytes == 1 or len(data) < self._wake_bytes):
            now = max(self._arrival_time(now), answer.last)
        if self._status != 200:
            self._splitter.unread += body  # it says what went wrong
        elif (block := self._splitter.feed(body, final=self._complete)) and answer.read(block, now):
            self._learn_tail(block, body, data)
        if self._complete or len(self._splitter.unread) > MAX_EVENT_BYTES:
            concluded = answer.done or answer.finished or answer.output_tokens is not None
            self._end(whole=self._complete and (concluded or not answer.chunks))
        elif answer.done:
            self.wake()
            asyncio.get_running_loop().call_later(CLOSE_GRACE_S, self._end_if_still, self.index)
        elif not answer.timed and answer.under_way:
            self._gather()

    def _take_body(self, data: bytes) -> bytes:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise RequestFailedError("bad_response", error) from None
        body = b"".join(self._body)
        self._body.clear()
        if not body or self._encoding in (b"", b"identity"):
            return body
        self._inflater = self._inflater or zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes gzip and deflate
        try:
            inflated: bytes = self._inflater.decompress(body, MAX_EVENT_BYTES)
        except zlib.error:
            raise RequestFailedError("bad_response", b"cannot read the content encoding " + self._encoding) from None
        if self._inflater.unconsumed_tail:
            raise RequestFailedError("bad_response", f"one read expands to over {MAX_EVENT_BYTES} bytes")
        return inflated

    def _learn_tail(self, event: bytes, body: bytes, data: bytes) -> None:
        """Note how an ordinary chunk ended, if its event and its HTTP chunk both ended with this read."""
        answer = self.answer
        aligned = body.endswith(b"\n\n") and data.endswith(b"\n\n\r\n") and not self._inflater
        if aligned and answer.timed and answer.past_opening and not answer.done and b"\n" not in event:
            found = _AFTER_TEXT.search(event)
            self._tail = found[1] + b"\n\n\r\n" if found else _NO_TAIL

    def _gather(self) -> None:
        if not self._wake_bytes:
            # Streams that began together would otherwise fill up together, and keep the timed ones waiting.
            self._wake_at(random.randint(2, self._gather_bytes))
        elif self._wake_bytes != self._gather_bytes:
            self._wake_at(self._gather_bytes)

    def _wake_at(self, size: int) -> None:
        self._wake_bytes = size
        if self._socket:
            tcp.wake_at(self._socket, size)

    def _arrival_time(self, now: float) -> float:
        """When gathered bytes came, if it was not their coming that woke us."""
        info = self._tcp_info()
        if info and info.idle_s > NOTICEABLE_IDLE_S:
            return now - info.idle_s
        return now

    def _tcp_info(self) -> tcp.TcpInfo | None:
        return tcp.info(self._socket) if self._socket else None

    def _end_if_still(self, index: int) -> None:
        if self._pending and self.index == index:
            self._end(whole=True)

    def _end(self, whole: bool, cause: Exception | None = None) -> None:
        if self._status > 200:
            self.fail(f"http_{self._status}", self._splitter.unread)
        elif not whole:
            self.fail("cut_stream", cause or f"the stream ended after {self.answer.chunks} chunks")
        else:
            try:
                self.answer.conclude()
            except RequestFailedError as failure:
                self._release(failure)
            else:
                self._release(None)

    def _release(self, failure: RequestFailedError | None) -> None:
        self.failure = failure and failure.with_traceback(None)
        self._pending = False
        self._tail = _NO_TAIL
        self._parser = None  # it refers back to this object
        self._owner.stream_ended(self)

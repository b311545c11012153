"""One process's share of a phase: a fixed number of slots, each taking the next request as it comes free."""

import asyncio
import gc
import heapq
import os
import signal
from dataclasses import dataclass
from time import monotonic, process_time

import numpy as np
import uvloop
from numpy.typing import NDArray

from srtslurm.loadgen import sampling
from srtslurm.loadgen.answer import Answer, ChunkLog
from srtslurm.loadgen.endpoint import CompletionsEndpoint
from srtslurm.loadgen.prompts import PromptBatch
from srtslurm.loadgen.stream import CLOSE_GRACE_S, Stream
from srtslurm.loadgen.table import RequestTable
from srtslurm.loadgen.totals import Totals
from srtslurm.web import api_key

TICK_S = 0.05
# Opening thousands of connections in one turn of the loop would keep it from timing the streams that are open.
LAUNCHES_PER_TURN = 16
LAUNCHES_PER_S = 4000  # but while turns are long, at least this many
LONGEST_UNREAD_S = 5  # an untimed stream is read at least this often, in case it has failed without closing
MOST_CLOSING = 64  # connections kept open after their answers, to see when the server closes them
DETAIL_LENGTH = 400


@dataclass(frozen=True)
class Traffic:
    """The requests of one phase, and how to send them."""

    endpoint: CompletionsEndpoint
    batch: PromptBatch
    concurrency: int
    arrivals: NDArray[np.float64]  # the earliest start of each request, from the start of the phase
    timed: NDArray[np.bool_]  # whether each request is timed token by token
    reuse_connections: bool
    stall_s: float

    def request(self, index: int) -> bytes:
        return self.endpoint.request(self.batch.text(index), self.batch.output_lens[index], index)


class Sender:
    def __init__(self, traffic: Traffic, table: RequestTable, origin: float, parent: int) -> None:
        self._traffic = traffic
        self._table = table
        self._origin = origin
        self._parent = parent
        self._loop = uvloop.new_event_loop()
        self._totals = Totals()
        self._chunks = ChunkLog()
        self._gaps_seen = 0
        self._completed_chunks = 0  # this and the next are since the last tick
        self._completed_tokens = 0
        self._sampled = not traffic.timed.all()
        self._gather_bytes = sampling.gather_bytes(traffic.concurrency)
        self._close_lags: list[float] = []
        self._closing: dict[Stream, float] = {}  # to when it ended
        self._lags: list[float] = []
        self._waiting: list[tuple[int, float]] = []  # a heap of claimed requests, and when each may start
        self._launched = 0.0
        self._next_tick = 0.0
        self._next_wake = 0.0
        self._active: dict[Stream, float] = {}  # to when it was due
        self._idle: list[Stream] = []
        self._reused: set[Stream] = set()
        self._connecting: dict[Stream, asyncio.Task[None]] = {}
        self._launcher: asyncio.Handle | None = None
        self._crash: BaseException | None = None

    def run(self, first_requests: range) -> Totals:
        gc.freeze()
        gc.set_threshold(200_000)  # a collection pauses every stream, and little here makes cycles
        cpu = process_time()
        self._waiting = [(index, self._due(index)) for index in first_requests]
        self._loop.set_exception_handler(self._on_crash)
        self._loop.call_soon(self._launch)
        self._start_ticking()
        self._loop.run_forever()
        signal.setitimer(signal.ITIMER_REAL, 0)
        if self._crash:
            raise self._crash
        self._publish_progress()
        self._fold()
        self._totals.cpu_s = self._totals.busiest_cpu_s = process_time() - cpu
        return self._totals

    def _start_ticking(self) -> None:
        """Ticks arrive through a pipe, and so wait their turn as tokens do. The loop's own timers would overstate
        the lag: while 1,024 sockets are ready at each poll, libuv polls up to 48 times before it looks at them."""
        reader, writer = os.pipe()
        signal.signal(signal.SIGALRM, lambda *_: os.write(writer, b"."))
        self._loop.add_reader(reader, self._tick, reader)
        self._next_tick = monotonic() + TICK_S
        signal.setitimer(signal.ITIMER_REAL, TICK_S, TICK_S)

    def _on_crash(self, _: object, context: dict[str, BaseException]) -> None:
        """The loop would log a bug and carry on, a request short."""
        error = context.get("exception")
        if error and not isinstance(error, OSError):
            self._crash = error
            self._loop.stop()

    def _due(self, index: int) -> float:
        return self._origin + float(self._traffic.arrivals[index])

    def _launch(self, backlog: bool = False) -> None:
        self._launcher = None
        turn_s = min(monotonic() - self._launched, 0.05) if backlog else 0
        for _ in range(max(LAUNCHES_PER_TURN, int(turn_s * LAUNCHES_PER_S))):
            if not self._waiting:
                return
            early = self._waiting[0][1] - monotonic()
            if early > 0.0005:  # the loop's timers count in milliseconds
                self._launcher = self._loop.call_later(max(early, 0.001), self._launch)
                return
            self._send(*heapq.heappop(self._waiting))
        self._launched = monotonic()
        self._launcher = self._loop.call_soon(self._launch, True)

    def _send(self, index: int, due: float, fresh: bool = False) -> None:
        while self._idle and not self._idle[-1].transport:
            self._idle.pop()
        stream = self._idle.pop() if self._idle and not fresh else Stream(self, self._gather_bytes)
        if stream.transport:
            self._reused.add(stream)
        else:
            self._connecting[stream] = self._loop.create_task(self._connect(stream))
        if not self._active:
            self._table.counts.last_token_time = monotonic()  # a pause between arrivals is no stall
        self._active[stream] = due
        traffic = self._traffic
        answer = Answer(self._chunks, int(traffic.batch.output_lens[index]), bool(traffic.timed[index]))
        stream.begin(index, traffic.request, answer)

    async def _connect(self, stream: Stream) -> None:
        endpoint = self._traffic.endpoint
        name = endpoint.host if endpoint.tls else None
        try:
            await self._loop.create_connection(
                lambda: stream, endpoint.address, endpoint.port, ssl=endpoint.tls, server_hostname=name
            )
        except (OSError, UnicodeError) as error:
            stream.fail("no_connection", str(error) or type(error).__name__)
        else:
            if self._sampled and self._traffic.timed[stream.index]:
                stream.take_gaps_from_stamps()
        finally:
            del self._connecting[stream]

    def stream_ended(self, stream: Stream) -> None:
        now = monotonic()
        due = self._active.pop(stream)
        was_reused = stream in self._reused
        self._reused.discard(stream)
        failure = stream.failure
        if self._traffic.reuse_connections and stream.reusable:
            self._idle.append(stream)
        elif self._sampled and stream.answer.timed and not stream.keeps_alive and not failure:
            self._await_close(stream, now)
        else:
            self._hang_up(stream)
        if was_reused and failure and failure.kind == "cut_stream" and not stream.answered:
            self._send(stream.index, due, fresh=True)  # the server closed an idle connection just as it was taken
            return
        self._record(stream, now)
        self._totals.late_starts_s += max(stream.start - due, 0)
        index = self._table.claim(after_failure=bool(failure))
        if index is not None:
            heapq.heappush(self._waiting, (index, max(self._due(index), now)))
            self._launcher = self._launcher or self._loop.call_soon(self._launch)
        self._stop_if_done()

    def stream_closed(self, stream: Stream) -> None:
        if self._closing.pop(stream, None):
            self._close_lags.append(monotonic() - stream.answer.last)
            self._stop_if_done()

    def _await_close(self, stream: Stream, now: float) -> None:
        if stream.closed_by_server:
            self._close_lags.append(now - stream.answer.last)
            self._hang_up(stream)
        elif len(self._closing) < MOST_CLOSING:
            self._closing[stream] = now
        else:
            self._hang_up(stream)

    def _hang_up(self, stream: Stream) -> None:
        if stream.transport:
            stream.transport.abort()
        elif stream.failure and stream.failure.kind == "stalled" and stream in self._connecting:
            self._connecting[stream].cancel()

    def _stop_if_done(self) -> None:
        if not (self._active or self._waiting or self._closing):
            self._loop.stop()

    def _record(self, stream: Stream, now: float) -> None:
        answer = stream.answer
        times = (stream.start, answer.first, answer.last, 0)
        records = self._table.records
        if failure := stream.failure:
            records[stream.index] = (*times, 0, 0, failure.kind, 1, 0, answer.timed)
            if failure.kind not in self._totals.examples:
                self._totals.examples[failure.kind] = _printable(failure.detail)
        else:
            tokens = answer.output_tokens or 0
            timing = (answer.first_tokens(tokens), answer.tpot_error(tokens, stream.start), answer.timed)
            records[stream.index] = (*times, answer.prompt_tokens, tokens, "", *timing)
            self._completed_chunks += answer.chunks
            self._completed_tokens += tokens
            self._table.counts.last_token_time = now
        records["end"][stream.index] = now  # last, since it tells other processes that the row is complete

    def _tick(self, pipe: int) -> None:
        os.read(pipe, 4096)
        now = monotonic()
        lag = now - self._next_tick
        while self._next_tick <= now:  # a long pause stands for all the ticks that it swallowed
            self._lags.append(now - self._next_tick)
            self._next_tick += TICK_S
        if os.getppid() != self._parent:
            os._exit(1)
        counts = self._table.counts
        if self._publish_progress() or lag > 1:  # after a pause of our own, tokens may be waiting unread
            counts.last_token_time = now
        if len(self._chunks.gaps) > 4096 or len(self._lags) > 4096:
            self._fold()
        if self._sampled:
            self._attend_to_silent_streams(now)
        if self._active and now - counts.last_token_time > self._traffic.stall_s:
            # One stream may rightly wait for minutes in the server's queue, so only silence on all of them counts.
            self._table.close()
            for stream in list(self._active):
                stream.fail("stalled", f"no token on any stream for {self._traffic.stall_s:g} s")
        if counts.closed:
            self._waiting.clear()
        self._stop_if_done()

    def _publish_progress(self) -> int:
        """Return the number of chunks that have come since the last call."""
        chunks = len(self._chunks.gaps) - self._gaps_seen + self._chunks.untimed
        self._table.add_progress(chunks, self._completed_chunks, self._completed_tokens)
        self._gaps_seen = len(self._chunks.gaps)
        self._chunks.untimed = 0
        self._completed_chunks = 0
        self._completed_tokens = 0
        return chunks

    def _attend_to_silent_streams(self, now: float) -> None:
        for stream, ended in list(self._closing.items()):
            if now - ended > CLOSE_GRACE_S and not stream.closed_by_server:
                self._totals.never_closed += 1
                self.stream_closed(stream)
                self._hang_up(stream)
        if now < self._next_wake:
            return
        longest_s = min(LONGEST_UNREAD_S, self._traffic.stall_s / 4)
        self._next_wake = now + longest_s / 4
        for stream in self._active:
            if now - stream.answer.last > longest_s:
                stream.wake()

    def _fold(self) -> None:
        """Move the durations that have been noted into the histograms."""
        totals = self._totals
        pairs = ((self._chunks.gaps, totals.gaps), (self._lags, totals.lag), (self._close_lags, totals.close_lags))
        for values, histogram in pairs:
            histogram.add(np.fromiter(values, float, len(values)))
            values.clear()
        self._gaps_seen = 0


def _printable(detail: str) -> str:
    if key := api_key():
        detail = detail.replace(key, "***")  # servers echo it
    text = "".join(letter if letter.isprintable() else " " for letter in detail[:DETAIL_LENGTH])
    return " ".join(text.split())

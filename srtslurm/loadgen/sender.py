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

from srtslurm.loadgen.endpoint import CompletionsEndpoint
from srtslurm.loadgen.prompts import PromptBatch
from srtslurm.loadgen.stream import DETAIL_BYTES, Stream
from srtslurm.loadgen.table import RequestTable
from srtslurm.loadgen.totals import Totals
from srtslurm.web import api_key

TICK_S = 0.05
# Opening thousands of connections in one turn of the loop would keep it from timing the streams that are open.
LAUNCHES_PER_TURN = 16
LAUNCHES_PER_S = 4000  # but while turns are long, at least this many


@dataclass(frozen=True)
class Traffic:
    """The requests of one phase, and how to send them."""

    endpoint: CompletionsEndpoint
    batch: PromptBatch
    concurrency: int
    arrivals: NDArray[np.float64]  # the earliest start of each request, from the start of the phase
    reuse_connections: bool
    stall_s: float

    def request(self, index: int) -> bytes:
        return self.endpoint.request(self.batch.text(index), self.batch.output_lens[index])


class Sender:
    def __init__(self, traffic: Traffic, table: RequestTable, origin: float, parent: int) -> None:
        self._traffic = traffic
        self._table = table
        self._origin = origin
        self._parent = parent
        self._loop = uvloop.new_event_loop()
        self._totals = Totals()
        self._gaps: list[float] = []
        self._gaps_seen = 0
        self._lags: list[float] = []
        self._waiting: list[tuple[int, float]] = []  # a heap of claimed requests, and when each may start
        self._launched = self._next_tick = 0.0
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
        stream = self._idle.pop() if self._idle and not fresh else Stream(self._gaps, self._on_end)
        if stream.transport:
            self._reused.add(stream)
        else:
            self._connecting[stream] = self._loop.create_task(self._connect(stream))
        if not self._active:
            self._table.counts.last_token_time = monotonic()  # a pause between arrivals is no stall
        self._active[stream] = due
        stream.begin(index, self._traffic.request, int(self._traffic.batch.output_lens[index]))

    async def _connect(self, stream: Stream) -> None:
        endpoint = self._traffic.endpoint
        name = endpoint.host if endpoint.tls else None
        try:
            await self._loop.create_connection(
                lambda: stream, endpoint.address, endpoint.port, ssl=endpoint.tls, server_hostname=name
            )
        except (OSError, UnicodeError) as error:
            stream.fail("no_connection", str(error) or type(error).__name__)
        finally:
            del self._connecting[stream]

    def _on_end(self, stream: Stream) -> None:
        due = self._active.pop(stream)
        was_reused = stream in self._reused
        self._reused.discard(stream)
        if stream.transport and stream.reusable and self._traffic.reuse_connections and not stream.error:
            self._idle.append(stream)
        else:
            self._hang_up(stream)
        if was_reused and stream.error == "cut_stream" and not stream.answered:
            self._send(stream.index, due, fresh=True)  # the server closed an idle connection just as it was taken
            return
        self._record(stream)
        self._totals.late_starts_s += max(stream.start - due, 0)
        index = self._table.claim(after_failure=bool(stream.error))
        if index is not None:
            heapq.heappush(self._waiting, (index, max(self._due(index), monotonic())))
            self._launcher = self._launcher or self._loop.call_soon(self._launch)
        elif not self._active and not self._waiting:
            self._loop.stop()

    def _hang_up(self, stream: Stream) -> None:
        if stream.transport:
            stream.transport.abort()
        elif stream.error == "stalled" and stream in self._connecting:
            self._connecting[stream].cancel()

    def _record(self, stream: Stream) -> None:
        now = monotonic()
        records = self._table.records
        tokens = (0, 0) if stream.error else (stream.prompt_tokens, stream.output_tokens)
        records[stream.index] = (stream.start, stream.first, stream.last, 0, *tokens, stream.error)
        records["end"][stream.index] = now
        if not stream.error:
            self._table.counts.last_token_time = now
        elif stream.error not in self._totals.examples:
            detail = stream.detail.replace(key, "***") if (key := api_key()) else stream.detail  # servers echo it
            printable = "".join(c if c.isprintable() else " " for c in detail[:DETAIL_BYTES])
            self._totals.examples[stream.error] = " ".join(printable.split())

    def _tick(self, pipe: int) -> None:
        os.read(pipe, 4096)
        now = monotonic()
        lag = now - self._next_tick
        while self._next_tick <= now:  # a long pause stands for all the ticks that it swallowed
            self._lags.append(now - self._next_tick)
            self._next_tick += TICK_S
        if os.getppid() != self._parent:
            os._exit(1)
        if len(self._gaps) > self._gaps_seen or lag > 1:  # after a pause of our own, tokens may be waiting unread
            self._table.counts.last_token_time = now
        if len(self._gaps) > 4096 or len(self._lags) > 4096:
            self._fold()
        self._gaps_seen = len(self._gaps)
        if self._active and now - self._table.counts.last_token_time > self._traffic.stall_s:
            self._check_stall(now)
        if self._table.counts.closed:
            self._waiting.clear()
        if not (self._active or self._waiting):
            self._loop.stop()

    def _check_stall(self, now: float) -> None:
        """One stream may rightly wait for minutes in the server's queue, so only silence on all of them counts."""
        latest = max(stream.last for stream in self._active)  # first tokens leave no gap
        if now - latest < self._traffic.stall_s:
            self._table.counts.last_token_time = latest
            return
        self._table.close()
        for stream in list(self._active):
            stream.fail("stalled", f"no token on any stream for {self._traffic.stall_s:g} s")

    def _fold(self) -> None:
        for values, histogram in ((self._gaps, self._totals.gaps), (self._lags, self._totals.lag)):
            histogram.add(np.fromiter(values, float, len(values)))
            values.clear()

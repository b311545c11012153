"""A simulated router: sends each request to a prefill worker and then a decode worker, or to an aggregated one."""

import asyncio
import contextlib
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from srtslurm.simulator.api import ApiServer
from srtslurm.simulator.faults import Faults
from srtslurm.simulator.wire import LINK_OPENING, Connection, Link

if TYPE_CHECKING:
    from srtslurm.simulator.completion import Reply

RETRY_S = 0.05
BATCH_S = 0.01  # requests carry their model time, so holding them this long changes no figure


class RouterServer(ApiServer):
    def __init__(self, model: str, faults: Faults, urls: dict[str, list[str]]) -> None:
        super().__init__(model, faults)
        self.disaggregated = bool(urls["prefill"])
        # The healthy workers; aggregated ones count as decode.
        self.prefill: deque[WorkerLink] = deque()
        self.decode: deque[WorkerLink] = deque()
        self.links = [WorkerLink(self, url, kind) for kind in urls for url in urls[kind]]

    async def start(self) -> None:
        print(f"Routing to {len(self.links)} simulated workers", flush=True)
        self.faults.reach(0)
        await asyncio.gather(*(link.maintain() for link in self.links))

    def ready(self) -> bool:
        return bool(self.decode and (self.prefill or not self.disaggregated))

    def handle(self, connection: Connection, route: str, body: bytes) -> None:
        if route == "GET /workers":
            workers = [{"url": w.url, "worker_type": w.kind, "is_healthy": w in w.pool} for w in self.links]
            connection.respond({"workers": workers, "total": len(workers)})
        else:
            super().handle(connection, route, body)

    def generate(self, reply: "Reply") -> None:
        self.dispatch(self.prefill if self.disaggregated else self.decode, reply, reply.at)

    def dispatch(self, pool: deque["WorkerLink"], reply: "Reply", at: float) -> None:
        if not pool:
            reply.fail(503, "no worker is available")
            return
        # The least loaded, and among equals the one that has waited longest.
        link = min(pool, key=lambda link: len(link.replies))
        pool.remove(link)
        pool.append(link)
        link.submit(reply, at)

    def metrics(self) -> dict[str, float]:
        return {"running_requests": sum(len(link.replies) for link in self.links), "requests_total": self.requests}


class WorkerLink(Link):
    """The router's end of a link; `worker.RouterLink` describes the rows."""

    def __init__(self, router: RouterServer, url: str, kind: str) -> None:
        super().__init__(BATCH_S)
        self.router = router
        self.url = url
        self.kind = kind
        self.pool = router.prefill if kind == "prefill" else router.decode
        self.replies: dict[int, Reply] = {}
        self.lost = asyncio.Event()

    async def maintain(self) -> None:
        loop = asyncio.get_running_loop()
        address = urlsplit(self.url)
        while True:
            self.lost.clear()
            with contextlib.suppress(OSError):
                await loop.create_connection(lambda: self, address.hostname or "", address.port or 80)
                self.transport.write(LINK_OPENING)
                await self.lost.wait()
            await asyncio.sleep(RETRY_S)

    def connection_lost(self, exc: Exception | None) -> None:
        if self in self.pool:
            self.pool.remove(self)
            print(f"Lost the worker at {self.url}", flush=True)
        while self.replies:
            _, reply = self.replies.popitem()
            reply.fail(502, f"lost the worker at {self.url}")
        self.partial = b""
        self.lost.set()

    def submit(self, reply: "Reply", at: float) -> None:
        self.replies[reply.number] = reply
        reply.connection.on_lost = partial(self._cancel, reply.number)
        self.send(reply.number, reply.prompt_tokens, 1 if self.kind == "prefill" else reply.max_tokens, at)

    def _cancel(self, number: int) -> None:
        if self.replies.pop(number, None):
            self.send(number)

    def receive(self, row: list[Any]) -> None:
        if len(row) == 1:
            limits = [length for length in (self.router.context_length, row[0]) if length]
            self.router.context_length = min(limits, default=0)
            self.pool.append(self)
            return
        number, tokens, at = row
        if not (reply := self.replies.get(number)):
            return
        if self.kind == "prefill":
            self.router.dispatch(self.router.decode, self.replies.pop(number), at)
            return
        if tokens == reply.max_tokens:
            del self.replies[number]
        reply.emit(tokens, at)

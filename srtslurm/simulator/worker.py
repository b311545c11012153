"""A simulated worker: an engine that serves HTTP clients and our router."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from srtslurm.simulator.api import Server
from srtslurm.simulator.engine import KV_TOKENS_PER_GPU, DecodeEngine, Job, PrefillEngine, Shape
from srtslurm.simulator.faults import Faults
from srtslurm.simulator.wire import Connection, Link

if TYPE_CHECKING:
    from srtslurm.simulator.completion import Reply

MAX_LAG_S = 1.0  # a model time further back than this, or in the future, means that two nodes' clocks disagree


class Worker(Server):
    def __init__(self, model: str, faults: Faults, shape: Shape, load_time_s: float, context_length: int) -> None:
        super().__init__(model, faults)
        self.shape = shape
        self.load_time_s = load_time_s
        self.context_length = context_length
        self.engine = PrefillEngine(shape) if shape.role == "prefill" else DecodeEngine(shape)
        self.kv_capacity = KV_TOKENS_PER_GPU * shape.gpus
        self.loaded = False

    def connect(self) -> Connection:
        return Connection(self.handle, partial(RouterLink, self))

    async def start(self) -> None:
        print(f"Loading a simulated {self.model} for {self.shape.role} on {self.shape.gpus} GPUs", flush=True)
        self.faults.reach(0)
        await asyncio.sleep(self.load_time_s)
        self.loaded = True
        print(f"KV cache: {self.kv_capacity} tokens\nReady", flush=True)

    def ready(self) -> bool:
        return self.loaded

    def generate(self, reply: "Reply") -> None:
        if self.shape.role == "prefill":
            reply.max_tokens = 1  # sglang-router sends both roles the same request
        job = Job(reply.prompt_tokens, reply.max_tokens, reply.at, reply.emit)
        reply.connection.on_lost = partial(setattr, job, "cancelled", True)
        self.engine.submit(job)

    def metrics(self) -> dict[str, float]:
        return {
            "running_requests": self.engine.running,
            "queued_requests": len(self.engine.waiting),
            "kv_usage": min(1, self.engine.kv_tokens / self.kv_capacity),
            "requests_total": self.requests,
            "prompt_tokens_total": self.engine.prompt_tokens,
            "generation_tokens_total": self.engine.generation_tokens,
            "busy_seconds_total": self.engine.busy_s,
        }


class RouterLink(Link):
    """The worker's end of a link.

    It opens with (context length), takes (number, prompt tokens, max tokens, time) to start a request and (number) to
    cancel one, and sends (number, tokens so far, time).
    """

    def __init__(self, worker: Worker) -> None:
        super().__init__(delay_s=0)
        self.worker = worker
        self.jobs: dict[int, Job] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.worker.loaded:
            self.send(self.worker.context_length)
        else:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        for job in self.jobs.values():
            job.cancelled = True

    def receive(self, row: list[Any]) -> None:
        if len(row) == 1:
            if job := self.jobs.pop(row[0], None):
                job.cancelled = True
            return
        number, prompt_tokens, max_tokens, at = row
        self.worker.count_request()
        now = time.time()
        at = at if now - MAX_LAG_S <= at <= now else now
        self.jobs[number] = job = Job(prompt_tokens, max_tokens, at, partial(self._emit, number))
        self.worker.engine.submit(job)

    def _emit(self, number: int, tokens: int, at: float) -> None:
        if job := self.jobs.get(number):
            self.send(number, tokens, at)
            if tokens == job.max_tokens:
                del self.jobs[number]

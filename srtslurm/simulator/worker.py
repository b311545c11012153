"""A simulated worker: a scheduler that serves HTTP clients and our router."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from srtslurm.simulator.api import ApiServer
from srtslurm.simulator.faults import Faults
from srtslurm.simulator.scheduler import KV_TOKENS_PER_GPU, DecodeScheduler, Generation, PrefillScheduler, TimingModel
from srtslurm.simulator.wire import Connection, Link

if TYPE_CHECKING:
    from srtslurm.simulator.completion import Reply

MAX_LAG_S = 1.0  # a model time further back than this, or in the future, means that two nodes' clocks disagree


class WorkerServer(ApiServer):
    def __init__(
        self, model: str, faults: Faults, timing: TimingModel, load_time_s: float, context_length: int
    ) -> None:
        super().__init__(model, faults)
        self.timing = timing
        self.load_time_s = load_time_s
        self.context_length = context_length
        self.scheduler = PrefillScheduler(timing) if timing.role == "prefill" else DecodeScheduler(timing)
        self.kv_capacity = KV_TOKENS_PER_GPU * timing.gpus
        self.loaded = False

    def connect(self) -> Connection:
        return Connection(self.handle, partial(RouterLink, self))

    async def start(self) -> None:
        print(f"Loading a simulated {self.model} for {self.timing.role} on {self.timing.gpus} GPUs", flush=True)
        self.faults.reach(0)
        await asyncio.sleep(self.load_time_s)
        self.loaded = True
        print(f"KV cache: {self.kv_capacity} tokens\nReady", flush=True)

    def ready(self) -> bool:
        return self.loaded

    def generate(self, reply: "Reply") -> None:
        if self.timing.role == "prefill":
            reply.max_tokens = 1  # sglang-router sends both roles the same request
        generation = Generation(reply.prompt_tokens, reply.max_tokens, reply.at, reply.emit)
        reply.connection.on_lost = partial(setattr, generation, "cancelled", True)
        self.scheduler.submit(generation)

    def metrics(self) -> dict[str, float]:
        return {
            "running_requests": self.scheduler.running,
            "queued_requests": len(self.scheduler.waiting),
            "kv_usage": min(1, self.scheduler.kv_tokens / self.kv_capacity),
            "requests_total": self.requests,
            "prompt_tokens_total": self.scheduler.prompt_tokens,
            "generation_tokens_total": self.scheduler.generation_tokens,
            "busy_seconds_total": self.scheduler.busy_s,
        }


class RouterLink(Link):
    """The worker's end of a link.

    It opens with (context length), takes (number, prompt tokens, max tokens, time) to start a request and (number) to
    cancel one, and sends (number, tokens so far, time).
    """

    def __init__(self, worker: WorkerServer) -> None:
        super().__init__(delay_s=0)
        self.worker = worker
        self.generations: dict[int, Generation] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self.worker.loaded:
            self.send(self.worker.context_length)
        else:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        for generation in self.generations.values():
            generation.cancelled = True

    def receive(self, row: list[Any]) -> None:
        if len(row) == 1:
            if generation := self.generations.pop(row[0], None):
                generation.cancelled = True
            return
        number, prompt_tokens, max_tokens, at = row
        self.worker.count_request()
        now = time.time()
        at = at if now - MAX_LAG_S <= at <= now else now
        self.generations[number] = generation = Generation(prompt_tokens, max_tokens, at, partial(self._emit, number))
        self.worker.scheduler.submit(generation)

    def _emit(self, number: int, tokens: int, at: float) -> None:
        if generation := self.generations.get(number):
            self.send(number, tokens, at)
            if tokens == generation.max_tokens:
                del self.generations[number]

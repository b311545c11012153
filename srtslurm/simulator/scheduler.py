"""The timing model: when a worker produces each token.

A scheduler keeps its own clock, which moves by modelled durations alone, and a request carries its model time from one
process to the next. A process that wakes late catches up, so a busy machine delays tokens without the delays adding up.
"""

import asyncio
import heapq
import itertools
import math
import random
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

PREFILL_TOKENS_PER_GPU_S = 10_000
KV_TOKENS_PER_GPU = 400_000
HANDOFF_S = 0.15  # tokenizing, scheduling and KV transfer: delays the first token and occupies no GPU
SLACK_S = 0.02  # work may pass between processes this late, in batches, because the handoff hides it
CHUNK_S = 0.05  # an aggregated worker stops adding prompts to a step once they take this long
NOISE = 0.02


@dataclass(frozen=True)
class TimingModel:
    """A worker's settings, and how long its work takes."""

    role: str
    gpus: int
    max_batch: int
    graph_max: int
    stream_interval: int = 1
    speed: float = 1
    seed: int = 0
    handoff_s: float = HANDOFF_S

    def prefill_s(self, tokens: int) -> float:
        return tokens / (PREFILL_TOKENS_PER_GPU_S * self.gpus)

    def step_s(self, batch: int) -> float:
        per_gpu = batch / self.gpus
        weights_ms = 6 + 4 / self.gpus
        across_nodes_ms = 2.5 * math.log2(max(1, self.gpus / 4))
        step_ms = weights_ms + across_nodes_ms + 1.2 * math.sqrt(per_gpu) + 0.2 * per_gpu
        if batch > self.graph_max:
            step_ms *= 1.5
        return step_ms / 1000


@dataclass(slots=True, eq=False)
class Generation:
    """One request, as a scheduler sees it."""

    prompt_tokens: int
    max_tokens: int
    at: float  # the model time of its arrival, in seconds since the epoch
    emit: Callable[[int, float], None]  # takes the count of tokens so far, and their model time
    cancelled: bool = False


class Scheduler(ABC):
    """The clock and the counters that both kinds of scheduler share."""

    def __init__(self, timing: TimingModel) -> None:
        self.timing = timing
        self.random = random.Random(timing.seed)
        self.clock = 0.0  # when the work in hand ends
        self.active = False
        self.running = 0
        self.kv_tokens = 0
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.busy_s = 0.0
        self.waiting: deque[Generation] = deque()

    @abstractmethod
    def submit(self, generation: Generation) -> None: ...

    def _duration(self, seconds: float) -> float:
        return seconds * self.random.uniform(1 - NOISE, 1 + NOISE) / self.timing.speed


class PrefillScheduler(Scheduler):
    """Computes prompts in order of arrival, and gives the first token of each."""

    def __init__(self, timing: TimingModel) -> None:
        super().__init__(timing)
        self.current: Generation | None = None

    def submit(self, generation: Generation) -> None:
        self.waiting.append(generation)
        if not self.active:
            self._advance()

    def _advance(self) -> None:
        now = time.time()
        while self.clock <= now and (self.current or self.waiting):
            if self.current:
                self.prompt_tokens += self.current.prompt_tokens
                self.generation_tokens += 1
                self.current.emit(1, self.clock)
                self.current = None
            elif not (generation := self.waiting.popleft()).cancelled:
                duration = self._duration(self.timing.prefill_s(generation.prompt_tokens))
                self.clock = max(self.clock, generation.at) + duration
                self.busy_s += duration
                self.current = generation
        self.active = self.current is not None
        self.running = int(self.active)
        self.kv_tokens = self.current.prompt_tokens if self.current else 0
        if self.active:
            asyncio.get_running_loop().call_later(max(self.clock - now, SLACK_S / self.timing.speed), self._advance)


class DecodeScheduler(Scheduler):
    """Gives every request in the batch a token each step. An aggregated worker also computes prompts in its steps."""

    def __init__(self, timing: TimingModel) -> None:
        super().__init__(timing)
        self.arriving: list[tuple[float, int, Generation]] = []  # a heap, by the end of the handoff
        self.order = itertools.count()
        self.step = 0
        # By step, the generations that send a chunk then and their token counts: a step costs nothing for the others.
        self.due: defaultdict[int, list[tuple[Generation, int]]] = defaultdict(list)

    def submit(self, generation: Generation) -> None:
        heapq.heappush(
            self.arriving, (generation.at + self.timing.handoff_s / self.timing.speed, next(self.order), generation)
        )
        if not self.active:
            self._advance()

    def _advance(self) -> None:
        now = time.time()
        while self.clock <= now:
            self._end_step()
            if not self.running and not self.waiting:
                if not self.arriving:
                    self.active = False
                    return
                if self.arriving[0][0] > now:
                    break
                self.clock = max(self.clock, self.arriving[0][0])
            self._begin_step()
        self.active = True
        # While idle, look again soon: a request with an earlier model time may still be on its way.
        delay = self.clock - now if self.clock > now else min(self.arriving[0][0] - now, SLACK_S)
        asyncio.get_running_loop().call_later(max(delay, 0.001), self._advance)

    def _begin_step(self) -> None:
        self.step += 1
        while self.arriving and self.arriving[0][0] <= self.clock:
            self.waiting.append(heapq.heappop(self.arriving)[2])
        prefill_s = self._admit()
        if self.running:
            prefill_s = self._duration(prefill_s)
            decode_s = self._duration(self.timing.step_s(self.running))
            self.clock += prefill_s + decode_s
            # One request keeps a decode worker stepping, so its load is the share of the batch in use.
            self.busy_s += prefill_s + decode_s * self.running / self.timing.max_batch

    def _admit(self) -> float:
        """Fill the batch, and return the time that the new prompts add to this step."""
        prefill_s = 0.0
        while self.waiting and self.running < self.timing.max_batch and prefill_s < CHUNK_S:
            generation = self.waiting.popleft()
            if generation.cancelled:
                continue
            if self.timing.role == "agg":
                prefill_s += self.timing.prefill_s(generation.prompt_tokens)
            self.running += 1
            self.prompt_tokens += generation.prompt_tokens
            self.kv_tokens += generation.prompt_tokens + generation.max_tokens
            self.due[self.step].append((generation, 1))
        return prefill_s

    def _end_step(self) -> None:
        self.generation_tokens += self.running
        for generation, tokens in self.due.pop(self.step, ()):
            generation.emit(tokens, self.clock)
            if generation.cancelled or tokens == generation.max_tokens:
                self.running -= 1
                self.kv_tokens -= generation.prompt_tokens + generation.max_tokens
            else:
                steps = min(self.timing.stream_interval, generation.max_tokens - tokens)
                self.due[self.step + steps].append((generation, tokens + steps))

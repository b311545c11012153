"""Rate matching: a deployment serves as many requests a second as the slower of its two roles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class WorkerRate(NamedTuple):
    """What one worker of a role takes, and what it gives."""

    gpus: float
    requests_per_s: float


@dataclass(frozen=True)
class Match:
    prefill_workers: int
    decode_workers: int
    gpus: float
    requests_per_s: float

    @property
    def per_gpu(self) -> float:
        return self.requests_per_s / self.gpus


def match(prefill: WorkerRate, decode: WorkerRate, prefill_workers: int, decode_workers: int) -> Match:
    """What these numbers of workers would serve together."""
    gpus = prefill_workers * prefill.gpus + decode_workers * decode.gpus
    rate = min(prefill_workers * prefill.requests_per_s, decode_workers * decode.requests_per_s)
    return Match(prefill_workers, decode_workers, gpus, rate)


def matches(prefill: WorkerRate, decode: WorkerRate, max_gpus: int) -> Iterator[Match]:
    """The deployments within `max_gpus` that have no worker to spare."""
    for decode_workers in range(1, int((max_gpus - prefill.gpus) // decode.gpus) + 1):
        room = int((max_gpus - decode_workers * decode.gpus) // prefill.gpus)
        balanced = int(decode_workers * decode.requests_per_s / prefill.requests_per_s)
        for prefill_workers in sorted({min(max(balanced, 1), room), min(balanced + 1, room)}):
            yield match(prefill, decode, prefill_workers, decode_workers)

"""What the search is told, and what it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["prefill", "decode"]
FULL_WAVES = 10  # requests for each stream in a measurement that may be published


@dataclass(frozen=True, kw_only=True)
class Space:
    """The deployments to choose among, and what they must achieve."""

    isl: int
    osl: int
    max_gpus: int
    gpus_per_node: int
    prefill: Mapping[str, int]  # each shape's name, to the GPUs of one worker
    decode: Mapping[str, int]
    interactivity: Sequence[float] = ()  # tokens a second per user; if none, a spread over what proves possible
    max_median_ttft_ms: float
    max_batch: Mapping[str, int] = field(default_factory=dict)  # for the decode shapes whose batch must not exceed one

    def shapes(self, role: Role) -> Mapping[str, int]:
        return self.prefill if role == "prefill" else self.decode


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One job. It measures `concurrencies`, or else searches for the highest one that keeps `interactivity`."""

    prefill: str | None = None  # a shape's name, or None when the other role runs alone
    decode: str | None = None
    prefill_workers: int = 0
    decode_workers: int = 0
    waves: int = FULL_WAVES
    concurrencies: tuple[int, ...] = ()
    interactivity: float | None = None
    saturates_prefill: bool = False  # its concurrency is meant to overload its one prefill worker
    max_batch: int | None = field(default=None, compare=False)  # what to cap each decode worker's batch at
    expected_concurrency: int | None = field(default=None, compare=False)  # where a search should start

    @property
    def isolated(self) -> bool:
        return self.prefill is None or self.decode is None

    def shape(self, role: Role) -> str | None:
        return self.prefill if role == "prefill" else self.decode

    def gpus(self, space: Space) -> int:
        prefill = self.prefill_workers * space.prefill[self.prefill] if self.prefill else 0
        decode = self.decode_workers * space.decode[self.decode] if self.decode else 0
        return prefill + decode


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One measurement of a trial, or the fact that the trial gave none. A search's one outcome is its answer."""

    trial: Trial
    ok: bool
    concurrency: float = 0
    requests_per_s: float = 0
    median_tpot_ms: float = 0
    median_ttft_ms: float = 0

    @property
    def decoding(self) -> float:
        """The requests past their first token. By Little's law, the others are the rate times the wait for it."""
        waiting = self.requests_per_s * self.median_ttft_ms / 1000
        # A median wait is only roughly the mean, so a long queue must not leave nothing.
        return max(self.concurrency - waiting, 0.05 * self.concurrency)

    @property
    def batch(self) -> float:
        """The mean batch of one decode worker."""
        return self.decoding / self.trial.decode_workers

"""What to measure. The planner writes a Load as JSON, and `srtslurm bench` builds one from its options."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any

from srtslurm.errors import UserError, did_you_mean
from srtslurm.rundir.records import value_class

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9}
LATENCIES = ("ttft", "tpot", "itl", "e2el")
SLO_METRICS = (*(f"{stat}_{name}_ms" for name in LATENCIES for stat in ("mean", *PERCENTILES)), "interactivity")
# Gaps between chunks are not kept per request, so they have no interval.
STEADY_METRICS = tuple(name for name in SLO_METRICS if "_itl_" not in name)
MAX_REQUESTS = 10_000_000  # in one measurement
MAX_TOKENS = 16_000_000  # in one prompt or answer


@value_class
class Load:
    url: str
    model: str
    output: str  # the folder for results
    isl: int
    osl: int
    concurrencies: list[int]  # with `slo`, one value: the upper bound of the search
    tokenizer: str | None = None  # a folder or a hub name; None sends plain words, which the simulator counts
    file_suffix: str = ""  # results_concurrency_<C><suffix>.json
    endpoint: str = "/v1/completions"  # or /v1/chat/completions
    request_rate: float | None = None  # per second; None is unlimited
    range_ratio: float = 0.8
    num_prompts_mult: float = 10
    num_warmup_mult: float = 2
    num_prompts: int | None = None  # these two replace the multiples
    num_warmup: int | None = None
    warmup_rate: float | None = 250
    chat_template: bool = True
    length_check: bool = True
    reuse_connections: bool = False
    dataset_path: str | None = None
    prefix_ratio: float = 0  # the share of each prompt that all have in common
    fake_prefill: bool = False  # ask an SGLang decode worker to invent each prompt's KV cache
    seed: int | None = None  # None draws one; it is recorded either way
    prompt_salt: str = ""  # differs between loads that share a server, so that one seed gives each its own prompts
    wait_for_go: bool = False  # prepare, then wait for a line on standard input before the first request
    # Requests to make before each measurement: {"url", "body", "delay_s"}. They start profilers and empty caches.
    before: list[dict[str, Any]] = field(default_factory=list)
    slo: dict[str, float] = field(default_factory=dict)  # metric to limit: search for the highest concurrency within
    capacity: int | None = None  # the deployment's batch cap, where the curve is likely to bend
    first_probe: int | None = None  # where the search starts, if its answer can be predicted
    steady_tolerance: float | None = None  # stop once the figures are known within this share
    steady_metrics: list[str] = field(default_factory=list)  # latencies that must be known too
    simulated: bool = False  # the server shares the client's cores, so a slow client is recorded but fails nothing
    stall_s: float = 120  # give up when no stream has had a token for this long; longer in warm-up
    processes: int | None = None  # None sizes them to the load and the cores

    @property
    def chat(self) -> bool:
        return self.endpoint.rstrip("/").endswith("chat/completions")

    @property
    def checks_lengths(self) -> bool:
        return self.length_check and not self.dataset_path

    def measured_requests(self, concurrency: int) -> int:
        count = self.num_prompts
        if count is None:
            count = max(1, round(self.num_prompts_mult * concurrency))
        if self.slo:
            return max(count, concurrency)  # a probe that never fills its slots proves nothing
        return count

    def warmup_requests(self, concurrency: int) -> int:
        return round(self.num_warmup_mult * concurrency) if self.num_warmup is None else self.num_warmup


def check_slo(limits: Mapping[str, float]) -> None:
    """Raise UserError unless each key is a metric that can be limited and each limit is a positive number."""
    for name, limit in limits.items():
        if name not in SLO_METRICS:
            raise UserError(f"unknown SLO metric {name}; {did_you_mean(name, SLO_METRICS)}")
        if not 0 < limit < math.inf:
            raise UserError(f"the limit on {name} must be a positive number, not {limit}")


def check_steady(tolerance: float | None, metrics: Iterable[str]) -> None:
    """Raise UserError unless a measurement can stop on these terms."""
    if tolerance is not None and not 0 < tolerance < 1:
        raise UserError(f"the steady tolerance is a share between 0 and 1, such as 0.05, not {tolerance}")
    for name in metrics:
        if name not in STEADY_METRICS:
            raise UserError(f"cannot wait for {name} to be steady; {did_you_mean(name, STEADY_METRICS)}")
        if tolerance is None:
            raise UserError(f"waiting for {name} to be steady needs a tolerance, such as 0.05")


def check_load(load: Load) -> None:
    """Raise UserError for a load that cannot be measured as asked. Reads nothing but the load."""
    check_slo(load.slo)
    check_steady(load.steady_tolerance, load.steady_metrics)
    if not load.concurrencies or min(load.concurrencies) < 1:
        raise UserError("each concurrency must be 1 or more")
    if load.slo and len(load.concurrencies) > 1:
        raise UserError("an SLO search takes one concurrency, its upper bound")
    if not load.dataset_path and not (1 <= load.isl <= MAX_TOKENS and 1 <= load.osl <= MAX_TOKENS):
        raise UserError(f"isl and osl must be from 1 to {MAX_TOKENS:,}")
    if not 0 <= load.range_ratio <= 1:
        raise UserError("the range ratio must be from 0 to 1")
    if not 0 <= load.prefix_ratio < 1:
        raise UserError("the prefix ratio must be at least 0 and below 1")
    if load.prefix_ratio and load.dataset_path:
        raise UserError("a shared prefix needs random prompts, not a dataset")
    if not all(rate is None or rate > 0 for rate in (load.request_rate, load.warmup_rate)):
        raise UserError("a request rate must be above 0")
    if not 1 <= load.measured_requests(max(load.concurrencies)) <= MAX_REQUESTS:
        raise UserError(f"a measurement takes from 1 to {MAX_REQUESTS:,} requests")
    if not 0 <= load.warmup_requests(max(load.concurrencies)) <= MAX_REQUESTS:
        raise UserError(f"a warm-up takes from 0 to {MAX_REQUESTS:,} requests")
    if not load.stall_s > 0:
        raise UserError("the stall timeout must be above 0")
    if load.processes is not None and not 1 <= load.processes <= 256:
        raise UserError("the number of processes must be from 1 to 256")

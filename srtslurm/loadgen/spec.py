"""What to measure. The planner writes a Load as JSON, and `srtslurm bench` builds one from its options."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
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
    seed: int | None = None  # None draws one; it is recorded either way
    point: str | None = None  # a point's folder: what it has already measured is not repeated
    wait_for_go: bool = False  # prepare, then wait for a line on standard input before the first request
    # Requests to make around each measurement: {"url", "body", "delay_s"}. They start profilers and empty caches.
    before: list[dict[str, Any]] = field(default_factory=list)
    after: list[dict[str, Any]] = field(default_factory=list)
    slo: dict[str, float] = field(default_factory=dict)  # metric to limit: search for the highest concurrency within
    capacity: int | None = None  # the deployment's batch cap, where the curve is likely to bend
    steady_tolerance: float | None = None  # stop once the figures are known within this share
    steady_metrics: list[str] = field(default_factory=list)  # latencies that must be known too

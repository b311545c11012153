"""The result of one measurement, with the keys of its JSON file."""

from collections.abc import Mapping
from typing import TypedDict, cast

from srtslurm.rundir.status import Status


class Result(TypedDict, total=False):
    """A result also has each statistic of each latency, such as `p99.9_itl_ms`. `figure` reads any of them."""

    status: Status
    reason: str | None
    caveat: str | None  # what a reader should know of figures that are right

    # The load, with sa-bench's keys first.
    date: str
    backend: str
    model_id: str
    tokenizer_id: str | None
    best_of: int
    request_rate: float | str
    burstiness: float
    max_concurrency: int
    num_prompts: int
    isl: int
    osl: int
    range_ratio: float
    prefix_ratio: float
    dataset_path: str | None
    seed: int
    simulated: bool

    # The requests.
    start_time: float
    end_time: float
    benchmark_start_time_unix: float  # sa-bench's names for those two
    benchmark_end_time_unix: float
    duration: float
    completed: int
    failed: int
    errors: dict[str, int]
    error_examples: dict[str, str]
    failed_time_share: float
    achieved_concurrency: float
    peak_concurrency: int
    achieved_request_rate: float | None
    scheduled_request_rate: float | None  # of the arrivals that were drawn

    # How well the streams were timed. InferenceX reads every key that ends in "ms" as a number, and divides by every
    # one that has "tpot" in it.
    timed_requests: int  # token by token
    close_lag_mean_ms: float  # only where streams were sampled
    all_timed_because: str | None
    first_chunk_tokens: float
    held_back_share: float

    # The server.
    total_input_tokens: int
    total_output_tokens: int
    server_input_tokens: int
    request_throughput: float
    request_goodput: None
    output_throughput: float
    peak_output_tokens_per_s: float
    total_token_throughput: float
    mean_ttft_ms: float  # these three are None if no request was completed
    p99_ttft_ms: float
    mean_e2el_ms: float
    mean_itl_ms: float | None

    # The client.
    client_processes: int
    client_cpu_s: float
    client_busy: float
    client_limited: bool
    start_lag_mean_ms: float
    loop_lag_mean_ms: float
    loop_lag_p99_ms: float

    # Only in a search.
    search: bool
    slo: dict[str, float]
    slo_met: bool

    # Only where the measurement may stop once it is steady.
    steady: bool
    steady_tolerance: float
    steady_interval: float


def figure(result: Result, name: str) -> float | None:
    """A figure whose name is chosen at run time. It is None where there was no sample."""
    return cast(float | None, result.get(name))


def with_figures(result: Result, figures: Mapping[str, float | None]) -> Result:
    return cast(Result, {**result, **figures})

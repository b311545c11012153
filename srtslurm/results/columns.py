"""The columns of a frame of results, and their types."""

import re

import pandas as pd

from srtslurm.results.files import ROLES, as_text

INDEX = ["group", "zip_index", "concurrency"]

_LATENCIES = " ".join(
    f"{stat}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2el") for stat in ("mean", "median", "p99", "std")
)
# Present in every frame and in this order, so that a script written on a finished run works on a pending one.
_ALWAYS = (
    ("string", "group"),
    ("Int64", "zip_index concurrency"),
    ("string", "run name topology status error caveat"),
    ("bool", "simulated profiled client_limited packed search answer evaluation external unverified replaced"),
    ("float64", "tput_per_gpu output_tput_per_gpu input_tput_per_gpu interactivity"),
    ("float64", "output_throughput total_token_throughput request_throughput"),
    ("float64", _LATENCIES),
    ("float64", "request_goodput duration_s request_rate prefix_ratio loop_lag_mean_ms loop_lag_p99_ms"),
    ("float64", "mean_isl mean_osl start_time end_time"),
    ("Int64", "completed failed total_input_tokens total_output_tokens"),
    ("Int64", "isl osl sent_isl sent_osl nodes gpus_per_node total_gpus"),
    ("Int64", "prefill_workers prefill_gpus decode_workers decode_gpus agg_workers agg_gpus"),
    ("string", "model image precision gpu_type spec_decoding dataset backend frontend benchmark"),
    ("string", "bottleneck next_topology advice accuracy_error mismatches"),
    ("string", "point_status point_error fix job_id path result_file"),
    ("string", "point measurement_id deployment_id load_id"),
    ("Int64", "repeat batch"),
    ("string", "recipe tags submitted isolated slo traffic workload"),
)
COLUMNS = {name: dtype for dtype, names in _ALWAYS for name in names.split()}

# Present only where something reported them.
_SOMETIMES = {
    re.compile(r".*_ms|accuracy_score|accuracy\..*|power_w|.*_interactivity|.*_hit_rate"): "float64",
    re.compile(rf"({'|'.join(ROLES)})_(tp|pp|ep|dp|max_batch|kv_cache_tokens)"): "Int64",
    re.compile(r"num_prompts|seed|repeats|result_position|kv_capacity_tokens|predicted_cliff_concurrency"): "Int64",
    re.compile(r".*_dp_attention|slo_met|at_search_bound|steady|multinode|warm_start"): "boolean",
    re.compile(r"kv_offload"): "string",
    re.compile(r"agentic|submission_valid|workers_reused|local_traces"): "boolean",
}


def dtype_of(name: str) -> str | None:
    if name in COLUMNS:
        return COLUMNS[name]
    return next((dtype for pattern, dtype in _SOMETIMES.items() if pattern.fullmatch(name)), None)


def typed(values: pd.Series, name: str) -> pd.Series:
    """A column in the type that its name calls for. What does not fit that type becomes missing."""
    dtype = dtype_of(name)
    if dtype is None:
        return uniform(values)
    if dtype == "string":
        return values.astype("string")
    if dtype == "bool":
        return values.notna() & values.astype(bool)
    if dtype == "boolean":
        return values.astype(bool).astype("boolean").mask(values.isna())
    if values.dtype.kind not in "if":
        values = pd.to_numeric(values, errors="coerce")
    if dtype == "float64":
        return values.astype(float)
    if values.dtype.kind == "i":
        return values.astype("Int64")
    return values.where(values.abs() < 2**63).round().astype("Int64")


def uniform(values: pd.Series) -> pd.Series:
    """One type for a column of anything, so that every export can hold it: lists and mixtures become JSON text."""
    if values.dtype != object:
        return values
    if pd.api.types.infer_dtype(values) in ("string", "boolean", "integer", "floating", "mixed-integer-float"):
        return values.convert_dtypes()
    return values.map(as_text, "ignore").astype("string")


def positive(column: pd.Series) -> pd.Series:
    """A column to divide by: what is not above zero is missing."""
    values = column.astype(float)
    return values.where(values > 0)


def lower_is_better(metric: str) -> bool:
    return bool(re.search(r"(_ms|(?<!_per)_s|_w|queued_requests)$|^(joules|failed)", metric))


def limit_text(metric: str, limit: float) -> str:
    """Such as `p99_ttft_ms <= 2000`."""
    return f"{metric} {'<=' if lower_is_better(metric) else '>='} {limit:g}"

"""Repeats of one measurement, as their mean and spread."""

import numpy as np
import pandas as pd

from srtslurm.results.columns import INDEX
from srtslurm.results.load import Source, as_frame, flat

SPREAD_OF = (
    "tput_per_gpu",
    "interactivity",
    "p90_e2e_interactivity",
    "output_throughput",
    "median_ttft_ms",
    "median_tpot_ms",
)
_STATISTICS = ("std", "min", "max")
_SAME_MEASUREMENT = ["run", *INDEX, "deployment_id", "load_id", "replaced"]
_NOT_AVERAGED = ["start_time", "end_time"]
_COUNTS = ["completed", "failed", "total_input_tokens", "total_output_tokens"]


def is_valid(frame: pd.DataFrame) -> pd.Series:
    """Whose figures stand: from a whole deployment that answers rightly, and not slowed by a profiler."""
    return (frame["status"] == "ok") & ~frame["profiled"] & frame["accuracy_error"].isna() & frame["isolated"].isna()


def pool_repeats(source: Source) -> pd.DataFrame:
    """The rows, with the valid repeats of each measurement in a run made one row of their means.

    `repeats` counts them, and the main figures gain `_std`, `_min` and `_max`. Rows that are not valid stay apart.
    """
    frame = as_frame(source)
    if "repeats" in frame:
        return _pool_the_rest(frame)
    valid = is_valid(frame).to_numpy()
    metrics = [metric for metric in SPREAD_OF if metric in frame]
    if not (frame["repeat"].fillna(0) > 0).any():
        spreads = {
            f"{metric}_{statistic}": np.nan if statistic == "std" else frame[metric].to_numpy()
            for metric in metrics
            for statistic in _STATISTICS
        }
        return _with_columns(frame, {"repeats": valid.astype(int), **spreads})
    pool = _pools(frame, valid)
    averaged = [name for name in frame.select_dtypes("float") if name not in _NOT_AVERAGED] + _COUNTS
    by_pool = frame[averaged].astype(float).groupby(pool)
    pooled = frame[~pd.Series(pool).duplicated().to_numpy()].copy()
    for name, means in by_pool.mean().items():
        pooled[name] = means.round().astype("Int64").array if name in _COUNTS else means.to_numpy()
    sizes = by_pool.size().to_numpy()
    pooled["repeat"] = pooled["repeat"].mask(sizes > 1)
    pooled["answer"] = frame["answer"].groupby(pool).any().to_numpy()
    if "slo_met" in frame:
        pooled["slo_met"] = frame["slo_met"].groupby(pool).min().array
        pooled["answer"] &= pooled["slo_met"].fillna(False).astype(bool)  # one repeat's answer may be another's miss
    longest_caveat = frame["caveat"].str.len().fillna(0).reset_index(drop=True).groupby(pool).idxmax()
    pooled["caveat"] = frame["caveat"].array.take(longest_caveat.to_numpy())
    spreads = {
        f"{metric}_{statistic}": by_pool[metric].agg(statistic).to_numpy()
        for metric in metrics
        for statistic in _STATISTICS
    }
    return _with_columns(pooled, {"repeats": sizes * is_valid(pooled).to_numpy(), **spreads})


def _pool_the_rest(frame: pd.DataFrame) -> pd.DataFrame:
    """An export of winners holds means already, and may have been read together with runs that do not."""
    is_pooled = frame["repeats"].notna()
    if is_pooled.all():
        return frame
    spreads = [f"{metric}_{statistic}" for metric in SPREAD_OF for statistic in _STATISTICS]
    rest = pool_repeats(frame[~is_pooled].drop(columns=["repeats", *spreads], errors="ignore"))
    if not is_pooled.any():
        return rest
    joined = pd.concat([frame[is_pooled], rest]).sort_index(kind="stable")
    joined.attrs = frame.attrs
    return joined


def _pools(frame: pd.DataFrame, valid: np.ndarray) -> np.ndarray:
    """A number for each row, rising with first appearance, that only the valid repeats of a measurement share."""
    keys = flat(frame)[_SAME_MEASUREMENT]
    alone = ~valid | keys["deployment_id"].isna().to_numpy()
    # A user's command may measure one concurrency several times, and nothing says that those are alike.
    keys["occurrence"] = keys.assign(repeat=frame["repeat"].array).groupby([*keys, "repeat"], dropna=False).cumcount()
    keys["alone"] = np.where(alone, np.arange(len(keys)), -1)
    return keys.groupby(list(keys), dropna=False, sort=False).ngroup().to_numpy()


def _with_columns(frame: pd.DataFrame, columns: dict[str, object]) -> pd.DataFrame:
    joined = pd.concat([frame, pd.DataFrame(columns, index=frame.index)], axis=1)
    joined.attrs = frame.attrs
    return joined

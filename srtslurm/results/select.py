"""Choose among measurements: the frontier, and the best within limits."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from srtslurm.errors import UserError, did_you_mean
from srtslurm.results.load import Source, as_frame

Numbers = NDArray[np.float64]


def workloads(frame: pd.DataFrame, *also: str) -> NDArray[np.integer]:
    """A number for each row's workload. Rows compete only within one, so simulated ones never do with real ones."""
    keys = frame[["simulated", "model", "benchmark", "dataset", "isl", "osl", *also]].reset_index(drop=True)
    # A bare client file does not say what lengths were asked for. Its means, to the nearest power of two, do.
    bare = frame["isl"].isna() & frame["benchmark"].isna()
    keys["prefix_ratio"] = frame["prefix_ratio"].fillna(0).to_numpy()
    for name in ("mean_isl", "mean_osl"):
        keys[name] = np.log2(frame[name].where(bare).clip(lower=1).to_numpy()).round()
    return keys.groupby(list(keys), dropna=False).ngroup().to_numpy()


def lower_is_better(metric: str) -> bool:
    return bool(re.search(r"(_ms|(?<!_per)_s|_w|queued_requests)$|^(joules|failed)", metric))


def valid(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows whose figures stand: not slowed by a profiler, and not from a deployment that answers wrongly."""
    return frame[(frame["status"] == "ok") & ~frame["profiled"] & frame["accuracy_error"].isna()]


def check_metric(frame: pd.DataFrame, metric: str) -> None:
    numeric = list(map(str, frame.select_dtypes("number")))
    if metric not in numeric:
        raise UserError(f"these results have no metric {metric}; {did_you_mean(metric, numeric)}")


def _merit(frame: pd.DataFrame, metric: str) -> Numbers:
    """A metric's values, signed so that more is better."""
    check_metric(frame, metric)
    values: Numbers = frame[metric].to_numpy(dtype=float, na_value=np.nan)
    return -values if lower_is_better(metric) else values


def _best_first(rows: pd.DataFrame, by: str | None, **metrics: str) -> pd.DataFrame:
    """Each row's merits and its workload's number, indexed by its position and sorted with the best on top."""
    merits = pd.DataFrame({name: _merit(rows, metric) for name, metric in metrics.items()})
    merits["workload"] = workloads(rows, by) if by else workloads(rows)
    return merits.dropna().sort_values(list(metrics), ascending=False)


def pareto(source: Source, x: str = "interactivity", y: str = "tput_per_gpu", by: str | None = None) -> pd.DataFrame:
    """The valid rows that no other of their workload beats on both metrics. `by="run"` gives each run its own."""
    rows = valid(as_frame(source))
    merits = _best_first(rows, by, x=x, y=y)
    best_so_far = merits.groupby("workload")["y"].cummax().groupby(merits["workload"]).shift(fill_value=-np.inf)
    return rows.iloc[merits[merits["y"] > best_so_far].sort_values(["workload", "x"]).index]


def best_under_slo(
    source: Source, *, metric: str = "tput_per_gpu", by: str | None = None, **limits: float
) -> pd.DataFrame:
    """For each workload, the best valid row within the limits: `best_under_slo(frame, p99_ttft_ms=2000)`.

    A limit on a latency or on energy is a ceiling, and any other, such as `interactivity`, is a floor.
    """
    frame = as_frame(source)
    for name, limit in limits.items():
        frame = frame[_merit(frame, name) >= (-limit if lower_is_better(name) else limit)]
    rows = valid(frame)
    merits = _best_first(rows, by, merit=metric)
    return rows.iloc[merits.drop_duplicates("workload").sort_values("workload").index]

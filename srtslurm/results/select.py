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
    check_metric(frame, metric)
    values: Numbers = frame[metric].to_numpy(dtype=float, na_value=np.nan)
    return -values if lower_is_better(metric) else values


def _best_first(frame: pd.DataFrame, metrics: list[str], by: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The valid rows, and for each its position, its workload's number and its merits, sorted with the best on top."""
    rows = valid(frame)
    merits = pd.DataFrame({number: _merit(rows, metric) for number, metric in enumerate(metrics)})
    merits["workload"] = workloads(rows, *by)
    return rows, merits.dropna().sort_values(list(range(len(metrics))), ascending=False)  # type: ignore[arg-type]


def pareto(source: Source, x: str = "interactivity", y: str = "tput_per_gpu", by: str | None = None) -> pd.DataFrame:
    """The valid rows that no other of their workload beats on both metrics. `by="run"` gives each run its own."""
    rows, merits = _best_first(as_frame(source), [x, y], [by] if by else [])
    best_so_far = merits.groupby("workload")[1].cummax().groupby(merits["workload"]).shift(fill_value=-np.inf)
    return rows.iloc[merits[merits[1] > best_so_far].sort_values(["workload", 0]).index]  # type: ignore[list-item]


def best_under_slo(
    source: Source, *, metric: str = "tput_per_gpu", by: str | None = None, **limits: float
) -> pd.DataFrame:
    """For each workload, the best valid row within the limits: `best_under_slo(frame, p99_ttft_ms=2000)`.

    A limit on a latency or on energy is a ceiling, and any other, such as `interactivity`, is a floor.
    """
    frame = as_frame(source)
    for name, limit in limits.items():
        frame = frame[_merit(frame, name) >= (-limit if lower_is_better(name) else limit)]
    rows, merits = _best_first(frame, [metric], [by] if by else [])
    return rows.iloc[merits.drop_duplicates("workload").sort_values("workload").index]

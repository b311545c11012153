"""Choose among measurements: the frontier, and the best within limits."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from srtslurm.errors import UserError, did_you_mean
from srtslurm.results.columns import lower_is_better
from srtslurm.results.frame import WORKLOAD_LABELS
from srtslurm.results.load import Source, as_frame
from srtslurm.results.repeats import is_valid, pool_repeats

Numbers = NDArray[np.float64]


def workloads(frame: pd.DataFrame, *also: str) -> NDArray[np.integer]:
    """A number for each row's workload. Rows compete only within one, so simulated ones never do with real ones."""
    keys = frame[list(dict.fromkeys([*WORKLOAD_LABELS, "traffic", *also]))].reset_index(drop=True)
    keys["prefix_ratio"] = keys["prefix_ratio"].fillna(0)
    keys["agentic"] = is_agentic(frame).to_numpy()
    # Where nothing says what lengths were asked for, the means do, to the nearest power of two.
    undescribed = frame["isl"].isna() & frame["dataset"].isna() & ~is_agentic(frame) & ~_fixes_lengths(frame)
    for name in ("mean_isl", "mean_osl"):
        keys[name] = np.log2(frame[name].where(undescribed).clip(lower=1).to_numpy()).round()
    return keys.groupby(list(keys), dropna=False).ngroup().to_numpy()


def _fixes_lengths(frame: pd.DataFrame) -> pd.Series:
    """Whether aiperf's settings say what it sent. From a trace, the means then differ with the concurrency."""
    if "client" not in frame:
        return pd.Series(False, frame.index)
    return frame["client"].notna() & frame["traffic"].notna()


def is_agentic(frame: pd.DataFrame) -> pd.Series:
    if "agentic" not in frame:
        return pd.Series(False, frame.index)
    return frame["agentic"].fillna(False).astype(bool)


def axes(frame: pd.DataFrame) -> tuple[str, str]:
    """The speed for each user and the throughput, on which the rows of one workload compete."""
    x = "p90_e2e_interactivity" if is_agentic(frame).any() else "interactivity"
    y = "tput_per_gpu" if frame["tput_per_gpu"].notna().any() else "output_throughput"
    return x, y


def valid(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[is_valid(frame)]


def check_metric(frame: pd.DataFrame, metric: str) -> None:
    numeric = [str(name) for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"]
    if metric not in numeric:
        raise UserError(f"these results have no metric {metric}; {did_you_mean(metric, numeric)}")


def _merit(frame: pd.DataFrame, metric: str) -> Numbers:
    """A metric's values, signed so that more is better."""
    check_metric(frame, metric)
    values: Numbers = frame[metric].to_numpy(dtype=float, na_value=np.nan)
    return -values if lower_is_better(metric) else values


def _speed(frame: pd.DataFrame) -> Numbers:
    """Each row's speed for one user, as its own workload defines that."""
    agentic = is_agentic(frame).to_numpy()
    speed = _merit(frame, "interactivity")
    return np.where(agentic, _merit(frame, "p90_e2e_interactivity"), speed) if agentic.any() else speed


def _best_first(rows: pd.DataFrame, by: str | None, **merits: Numbers) -> pd.DataFrame:
    """The valid rows' merits and their workloads' numbers, indexed by position and sorted with the best on top."""
    table = pd.DataFrame(merits)
    table["workload"] = workloads(rows, by) if by else workloads(rows)
    return table[is_valid(rows).to_numpy()].dropna().sort_values(list(merits), ascending=False)


def pareto(source: Source, x: str | None = None, y: str = "tput_per_gpu", by: str | None = None) -> pd.DataFrame:
    """The valid rows that no other of their workload beats on both metrics. `by="run"` gives each run its own.

    `x` is by default `interactivity`, or `p90_e2e_interactivity` for agentic loads. Repeats compete by their mean.
    """
    rows = pool_repeats(as_frame(source))
    merits = _best_first(rows, by, x=_merit(rows, x) if x else _speed(rows), y=_merit(rows, y))
    best_so_far = merits.groupby("workload")["y"].cummax().groupby(merits["workload"]).shift(fill_value=-np.inf)
    return rows.iloc[merits[merits["y"] > best_so_far].sort_values(["workload", "x"]).index]


def best_under_slo(
    source: Source, *, metric: str = "tput_per_gpu", by: str | None = None, **limits: float
) -> pd.DataFrame:
    """For each workload, the best valid row within the limits: `best_under_slo(frame, p99_ttft_ms=2000)`.

    A limit on a latency or on energy is a ceiling, and any other, such as `interactivity`, is a floor.
    Repeats compete, and are held to the limits, by their mean.
    """
    rows = within_limits(pool_repeats(as_frame(source)), limits)
    merits = _best_first(rows, by, merit=_merit(rows, metric))
    return rows.iloc[merits.drop_duplicates("workload").sort_values("workload").index]


def winners(frame: pd.DataFrame, limits: Mapping[str, float], *, frontier: bool) -> pd.DataFrame:
    """Each workload's frontier, or its best row, within the limits. One with no GPU counts goes by its output."""

    def choose(rows: pd.DataFrame, throughput: str) -> pd.DataFrame:
        rows = within_limits(rows, limits)
        return pareto(rows, y=throughput) if frontier else best_under_slo(rows, metric=throughput)

    rows = pool_repeats(frame)
    has_gpus = rows["tput_per_gpu"].notna()
    if (has_gpus | ~is_valid(rows)).all():
        return choose(rows, "tput_per_gpu")
    per_gpu = has_gpus.groupby(workloads(rows)).transform("any")
    chosen = pd.concat([choose(rows[per_gpu], "tput_per_gpu"), choose(rows[~per_gpu], "output_throughput")])
    chosen.attrs = frame.attrs
    return chosen


def within_limits(frame: pd.DataFrame, limits: Mapping[str, float]) -> pd.DataFrame:
    within = np.ones(len(frame), bool)
    for name, limit in limits.items():
        within &= _merit(frame, name) >= (-limit if lower_is_better(name) else limit)
    return frame[within]

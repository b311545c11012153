"""The page's rows, and the workloads that they are drawn in."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from srtslurm.report import words
from srtslurm.report.points import Points
from srtslurm.results.files import Row
from srtslurm.results.load import flat, records
from srtslurm.results.repeats import SPREAD_OF, is_valid, pool_repeats
from srtslurm.results.runs import UNFINISHED
from srtslurm.results.select import axes, workloads

FIGURES = {
    "tput_per_gpu": "Tok/s per GPU",
    "output_throughput": "Output tok/s",
    "interactivity": "Tok/s per user",
    "p90_e2e_interactivity": "p90 tok/s per user, end to end",
    "median_ttft_ms": "TTFT ms",
    "p99_ttft_ms": "p99 TTFT ms",
    "median_tpot_ms": "TPOT ms",
    "p99_tpot_ms": "p99 TPOT ms",
    "request_goodput": "Goodput req/s",
    "accept_length": "Accept length",
    "prefix_hit_rate": "Prefix hit rate",
    "joules_per_token": "Joules per token",
    "accuracy_score": "Accuracy",
}
_AXIS_TITLES = {
    "interactivity": "Tokens per second per user",
    "p90_e2e_interactivity": "p90 tokens per second per user, end to end",
    "tput_per_gpu": "Total tokens per second per GPU",
    "output_throughput": "Output tokens per second",
}
_STATE_COLUMNS = [*words.MARK_COLUMNS, "profiled", "accuracy_error", "isolated", "has_figures"]
_LENGTH_COLUMNS = ["isl", "osl", "rounded_isl", "rounded_osl"]
_SAME_MEASUREMENT = ["run", "group", "zip_index", "concurrency", "deployment_id", "load_id"]


@dataclass(frozen=True)
class Workload:
    title: str
    simulated: bool
    x: str  # the columns of its frontier
    y: str
    x_title: str
    y_title: str


@dataclass(frozen=True)
class Measurements:
    rows: pd.DataFrame  # the repeats of a measurement are one row
    workloads: list[Workload]
    figures: dict[str, str]  # those of FIGURES that some row has


def measurements(frame: pd.DataFrame, points: Points) -> Measurements:
    repeated = "repeats" in frame or bool((frame["repeat"].fillna(0) > 0).any())  # pareto's rows are pooled already
    table = flat(pool_repeats(frame) if repeated else frame)
    table["has_figures"] = table["output_throughput"].notna()
    table["rounded_isl"] = table["mean_isl"].where(table["isl"].isna()).round()
    table["rounded_osl"] = table["mean_osl"].where(table["osl"].isna()).round()
    figures = {name: title for name, title in FIGURES.items() if name in table and table[name].notna().any()}
    numbers, found = _workloads(table)
    rows = table[["concurrency", "total_gpus", "slo", "error", "caveat", *figures]].assign(
        point=points.numbers(table),
        workload=numbers,
        repeats=table["repeats"] if repeated else 1,
        over_limits=_over_limits(table),
        status=words.describe_each(table, _STATE_COLUMNS, _status),
        tone=words.describe_each(table, _STATE_COLUMNS, _tone),
        left_out=words.describe_each(table, _STATE_COLUMNS, _why_left_out),
        lengths=words.describe_each(table, _LENGTH_COLUMNS, _lengths),
    )
    rows["lengths"] = rows["lengths"].where(rows["lengths"] != "")
    if repeated:
        spreads = [f"{name}_{end}" for name in SPREAD_OF if name in figures for end in ("std", "min", "max")]
        rows = rows.join(table[spreads])
    sources = _sources(table, flat(frame)) if repeated else table["result_file"]
    # A point's results share their folder, and points their files' names, so apart the two pack well.
    rows["source_folder"] = sources.str.replace(r"[^/]*$", "", regex=True)
    rows["source_file"] = sources.str.replace(r"(?s)^.*/", "", regex=True)
    return Measurements(rows.sort_values("point", kind="stable"), found, figures)


def _workloads(table: pd.DataFrame) -> tuple[np.ndarray, list[Workload]]:
    """Each row's workload, which is -1 if the row is not to be drawn, and the workloads."""
    drawn = np.flatnonzero(is_valid(table) & table["has_figures"])
    keys = pd.DataFrame(
        {
            "evaluation": table["evaluation"].to_numpy(),  # the benchmark's own load comes first
            "workload": workloads(table),
            "without_gpus": table["total_gpus"].isna().to_numpy(),  # these have no place on an axis that is per GPU
        }
    ).take(drawn)
    keys["evaluation"] = keys.groupby("workload")["evaluation"].transform("all")
    numbers = np.full(len(table), -1)
    found = []
    for number, (_, members) in enumerate(keys.groupby(list(keys))):
        numbers[members.index] = number
        first = table.loc[members.index[:1]]
        x, y = axes(first)
        (row,) = records(first)
        found.append(Workload(words.workload_title(row), row["simulated"], x, y, _AXIS_TITLES[x], _AXIS_TITLES[y]))
    return numbers, found


def _over_limits(table: pd.DataFrame) -> pd.Series:
    if "slo_met" not in table:
        return pd.Series(False, table.index)
    return table["search"] & ~table["slo_met"].fillna(True).astype(bool)


def _sources(pooled: pd.DataFrame, every_repeat: pd.DataFrame) -> pd.Series:
    """The files behind each row, a line for each."""
    valid = every_repeat[is_valid(every_repeat) & every_repeat["result_file"].notna()]
    files = valid.groupby(_SAME_MEASUREMENT, dropna=False)["result_file"].agg("\n".join).reset_index()
    joined = pooled[_SAME_MEASUREMENT].merge(files, how="left")["result_file"]
    return joined.where(pooled["repeats"] > 1, pooled["result_file"]).astype("string")


def _status(row: Row) -> str:
    marks = words.marks(row, say_simulated=True)
    if row["status"] == "ok" and row["accuracy_error"]:  # "ok" would be read as a verdict on the deployment
        return ", ".join(marks)
    return ", ".join([row["status"], *marks])


def _tone(row: Row) -> str:
    if row["status"] in UNFINISHED:
        return "waiting"
    if row["status"] != "ok" or row["accuracy_error"]:
        return "bad"
    return "limit" if _why_left_out(row) and row["has_figures"] else "ok"


def _why_left_out(row: Row) -> str:
    """Why a row stands in no headline and on no frontier, as words that follow a count. Empty if it does."""
    if row["status"] != "ok":
        return str(row["status"]).replace("_", " ")
    if row["accuracy_error"]:
        return "from a deployment that failed its accuracy check"
    if row["isolated"]:
        return "of one role alone"
    if row["profiled"]:
        return "profiled"
    if not row["has_figures"]:
        return "without throughput figures"
    if row["search"] and row.get("slo_met") is False:
        return "over the search's limits"
    return ""


def _lengths(row: Row) -> str:
    if row["isl"] and row["osl"]:
        return f"{row['isl']:,} / {row['osl']:,}"
    if row["rounded_isl"] and row["rounded_osl"]:
        return f"~{row['rounded_isl']:,.0f} / {row['rounded_osl']:,.0f}"
    return ""

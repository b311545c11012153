"""The wording and number formats that the terminal and the page share."""

import math
from collections import defaultdict
from collections.abc import Callable

import pandas as pd

from srtslurm.results.files import Row
from srtslurm.results.load import flat, records
from srtslurm.results.runs import UNFINISHED

SIMULATED = "These figures come from the simulator, and say nothing about real GPUs."
TITLE_COLUMNS = ["group", "zip_index", "name", "point_status"]  # what point_title reads
MARK_COLUMNS = "status caveat search answer slo_met evaluation benchmark prefix_ratio steady repeats".split()  # noqa: SIM905
# What an entry of `failures` or `advised` holds of its row.
_LABELS = [
    *TITLE_COLUMNS,
    *("concurrency", "run", "path", "point", "topology", "simulated", "benchmark", "evaluation", "prefix_ratio"),
    *("status", "error", "point_error", "accuracy_error", "fix", "search", "advice", "repeat"),
]


def figure(value: float | None) -> str:
    """Three significant digits, and every digit before the point."""
    if value is None or value is pd.NA or not math.isfinite(value):  # type: ignore[comparison-overlap]
        return "-"
    if value >= 100:
        return f"{value:,.0f}"
    decimals = 0 if value == 0 else max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{min(decimals, 6)}f}"


def count(value: int | None) -> str:
    return "-" if value is None or pd.isna(value) else f"{round(value):,}"


def elide(text: str, room: int = 44) -> str:
    """Long names tend to differ at their ends."""
    return text if len(text) <= room else f"{text[: room // 3]}…{text[room // 3 + 1 - room :]}"


def point_title(row: Row) -> str:
    """A point of a sweep goes by its selector, such as 8k1k_lowlat[2]. Any other goes by its name."""
    return f"{row['group']}[{row['zip_index']}]" if row.get("point_status") else str(row["name"])


def repeat_title(row: Row) -> str:
    """A point's title in a list that has a line for each of its repeats."""
    if row["repeat"]:
        return f"{point_title(row)} repeat {row['repeat']}"
    return point_title(row)


def workload_title(row: Row) -> str:
    parts = [model_title(row["model"])]
    has_lengths = row["isl"] and row["osl"]
    if row["benchmark"] != "sa-bench" or not has_lengths:  # lengths alone mean random prompts
        parts.append(row["benchmark"])
    if has_lengths:
        parts.append(f"{row['isl']:,} in / {row['osl']:,} out")
    elif not row["benchmark"] and row["mean_isl"] and row["mean_osl"]:
        parts.append(f"about {row['mean_isl']:,.0f} in / {row['mean_osl']:,.0f} out")
    if row["dataset"]:
        parts.append(row["dataset"].rpartition("/")[2])
    if row["prefix_ratio"]:
        parts.append(f"{_percent(row['prefix_ratio'])} shared prefix")
    if row["workload"]:
        parts.append(elide(row["workload"], 80))
    return " · ".join(filter(None, parts)) or "Results"


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def load_marks(row: Row) -> list[str]:
    """What tells a measurement from the point's others at its concurrency."""
    words = []
    if row["evaluation"]:
        words.append(row["benchmark"])
    if row["prefix_ratio"]:
        words.append(f"prefix {_percent(row['prefix_ratio'])}")
    return words


def load_title(row: Row) -> str:
    """Such as `20 (router, prefix 50%)`."""
    words = ", ".join(load_marks(row))
    return " ".join(filter(None, (str(row["concurrency"] or ""), words and f"({words})")))


def measurement_title(row: Row) -> str:
    """Such as `sweep_lowlat_2 1p4d at 20`."""
    title = " ".join(filter(None, (row["name"], row["topology"])))
    return f"{title} at {load_title(row)}" if row["concurrency"] else title


def model_title(model: str | None) -> str:
    """A client records the folder that it was given, where the hub's name would say the same in far less."""
    parts = [part for part in (model or "").split("/") if part]
    if cached := next((part for part in parts if part.startswith("models--")), None):
        return cached.removeprefix("models--").replace("--", "/")
    return parts[-1] if parts and str(model).startswith("/") else model or ""


def shortened(frame: pd.DataFrame) -> list[str]:
    """The lengths that --simulate sent in place of the recipe's."""
    rows = records(frame[["isl", "osl", "sent_isl", "sent_osl"]].reset_index(drop=True).drop_duplicates())
    sent = {
        f"{row['sent_isl']:,}/{row['sent_osl']:,} for {row['isl']:,}/{row['osl']:,}": None
        for row in rows
        if all(row[key] for key in ("isl", "osl", "sent_isl", "sent_osl"))
        and (row["isl"], row["osl"]) != (row["sent_isl"], row["sent_osl"])
    }
    return [f"Input/output lengths were shortened to {', '.join(sent)}."] if sent else []


def failures(frame: pd.DataFrame) -> list[Row]:
    """One entry for each cause on each point: its first row, with `title`, `fix`, and the concurrencies `lost`."""
    table = flat(frame)[_LABELS]
    fine = ("ok", *UNFINISHED)
    troubled = ~table["status"].isin(fine) | ~table["point_status"].fillna("ok").isin(fine)
    rows = records(table[troubled | table["accuracy_error"].notna()])
    causes: defaultdict[tuple[str, str, str, str | None], list[Row]] = defaultdict(list)
    for row in rows:
        overshot = row["search"] and row["point_status"] == "ok"  # a probe that fails is how a search finds a limit
        if _is_failure(row["status"]) and not overshot:
            causes[row["path"], row["name"], row["status"], row["error"]].append(row)
    told = {(path, error) for path, _, _, error in causes}
    failed_points = {path for path, _ in told}
    for row in rows:  # a point can also fail after its last measurement
        error = row["point_error"] or row["accuracy_error"]
        if (row["path"], error) in told or (row["point_status"] == "missing" and row["path"] in failed_points):
            continue
        if _is_failure(row["point_status"]):
            causes[row["path"], row["name"], row["point_status"], error] = [row | {"concurrency": None}]
        elif row["accuracy_error"]:
            causes[row["path"], row["name"], "failed", error] = [row | {"concurrency": None}]
    return [_failure(lost, status, error) for (_, _, status, error), lost in causes.items()]


def _is_failure(status: str | None) -> bool:
    return status not in (None, "ok", *UNFINISHED)


def _failure(lost: list[Row], status: str, error: str | None) -> Row:
    first = lost[0]
    return first | {
        "title": repeat_title(first),
        "status": status,
        "error": error or "no cause was recorded",
        "fix": first["fix"] if error == first["point_error"] else None,
        "lost": ", ".join(load_title(row) for row in lost if row["concurrency"]),
    }


def advised(frame: pd.DataFrame) -> list[Row]:
    table = flat(frame)
    return records(table.loc[advised_index(table), _LABELS])


def advised_index(table: pd.DataFrame) -> pd.Index:
    """Each load's row with advice where the balance matters most: at its search's answer, or its highest throughput."""
    load = ["run", "group", "zip_index", "deployment_id", "benchmark"]
    merits = ["answer", "output_throughput"]
    ranked = table.loc[table["advice"].notna(), [*load, *merits]].sort_values(merits)
    return ranked.drop_duplicates(load, keep="last").index.sort_values()


def describe_each(frame: pd.DataFrame, columns: list[str], describe: Callable[[Row], str]) -> list[str]:
    """A text for every row, made once for each combination of these columns."""
    table = flat(frame)
    table = table[[name for name in columns if name in table]]
    kinds = table.groupby(list(table), dropna=False, sort=False).ngroup()
    texts = [describe(row) for row in records(table[~kinds.duplicated()])]
    return [texts[kind] for kind in kinds.tolist()]


def marks(row: Row, say_simulated: bool) -> list[str]:
    """What to print after a row's status or verdict."""
    words = [word for word in (row["caveat"] or "").split(", ") if word and (say_simulated or word != "simulated")]
    if row.get("search") and row["status"] == "ok":
        words.append(_probe_verdict(row))
    words += load_marks(row)
    if (row.get("repeats") or 0) > 1:
        words.append(f"mean of {row['repeats']}")
    if row.get("steady"):
        words.append("stopped when steady")
    return words


def _probe_verdict(row: Row) -> str:
    if row["answer"]:
        return "answer"
    return "within limits" if row.get("slo_met") else "over limits"

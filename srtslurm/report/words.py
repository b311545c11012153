"""The wording and number formats that the terminal and the page share."""

import math
from collections import defaultdict

import pandas as pd

from srtslurm.results.files import Row
from srtslurm.results.runs import UNFINISHED

SIMULATED = "These figures come from the simulator, and say nothing about real GPUs."


def figure(value: float | None) -> str:
    """Three significant digits, and every digit before the point."""
    if value is None or pd.isna(value) or not math.isfinite(value):
        return "-"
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


def model_title(model: str | None) -> str:
    """A client records the folder that it was given, where the hub's name would say the same in far less."""
    parts = [part for part in (model or "").split("/") if part]
    if cached := next((part for part in parts if part.startswith("models--")), None):
        return cached.removeprefix("models--").replace("--", "/")
    return parts[-1] if parts and str(model).startswith("/") else model or ""


def shortened(rows: list[Row]) -> list[str]:
    """The lengths that --simulate sent in place of the recipe's."""
    sent = {
        f"{row['sent_isl']:,}/{row['sent_osl']:,} for {row['isl']:,}/{row['osl']:,}": None
        for row in rows
        if all(row[key] for key in ("isl", "osl", "sent_isl", "sent_osl"))
        and (row["isl"], row["osl"]) != (row["sent_isl"], row["sent_osl"])
    }
    return [f"Input/output lengths were shortened to {', '.join(sent)}."] if sent else []


def failures(rows: list[Row]) -> list[Row]:
    """One entry for each cause on each point: its first row, with `title`, `fix`, and the concurrencies `lost`."""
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
        "title": point_title(first),
        "status": status,
        "error": error or "no cause was recorded",
        "fix": first["fix"] if error == first["point_error"] else None,
        "lost": ", ".join(load_title(row) for row in lost if row["concurrency"]),
    }


def advised(rows: list[Row]) -> list[Row]:
    """Each load's advice where the balance matters most: at its search's answer, or its highest throughput."""
    ranked = sorted((row for row in rows if row["advice"]), key=lambda row: (row["answer"], row["output_throughput"]))
    best = {(row["path"], row["benchmark"]): row for row in ranked}
    return [row for row in rows if best.get((row["path"], row["benchmark"])) is row]


def marks(row: Row, say_simulated: bool) -> list[str]:
    """What to print after a row's status or verdict."""
    words = [word for word in (row["caveat"] or "").split(", ") if word and (say_simulated or word != "simulated")]
    if row.get("search") and row["status"] == "ok":
        words.append(_probe_verdict(row))
    words += load_marks(row)
    if row.get("steady"):
        words.append("stopped when steady")
    return words


def _probe_verdict(row: Row) -> str:
    if row["answer"]:
        return "answer"
    return "within limits" if row.get("slo_met") else "over limits"

"""What `srtslurm results` prints."""

from collections.abc import Iterator

import pandas as pd

from srtslurm.cli.grid import METRIC_TITLES, grid, wrap
from srtslurm.report import words
from srtslurm.report.words import count, figure, point_title
from srtslurm.results.cost import PHASES, load_costs
from srtslurm.results.files import Row
from srtslurm.results.load import records


def results_text(frame: pd.DataFrame, width: int) -> str:
    runs = [_run_lines(str(name), part, frame.attrs.get("settings", []), width) for name, part in frame.groupby("run")]
    return "\n\n".join("\n".join(lines) for lines in runs)


def _run_lines(name: str, frame: pd.DataFrame, settings: list[str], width: int) -> Iterator[str]:
    rows = records(frame)
    statuses = frame["status"].value_counts()
    yield wrap(f"{name}: " + ", ".join(f"{number} {status}" for status, number in statuses.items()), width)
    if frame["simulated"].any():
        subject = "SIMULATED." if frame["simulated"].all() else "Some rows are SIMULATED."
        yield wrap(" ".join([subject, words.SIMULATED, *words.shortened(rows)]), width)
    yield ""
    yield _table(rows, settings, width)
    yield from _failure_lines(rows, width)
    yield from _advice_lines(rows, width)
    yield from _cost_lines(load_costs(frame), width)


def _table(rows: list[Row], settings: list[str], width: int) -> str:
    mixed = len({row["simulated"] for row in rows}) > 1
    columns = {
        "point": [point_title(row) for row in rows],
        "topology": [row["topology"] or "-" for row in rows],
        **{name: ["-" if row[name] is None else str(row[name]) for row in rows] for name in settings},
        "GPUs": [count(row["total_gpus"]) for row in rows],
        "conc": [count(row["concurrency"]) for row in rows],
        **{title: [figure(row.get(metric)) for row in rows] for metric, title in METRIC_TITLES.items()},
        "status": [", ".join([row["status"], *words.marks(row, mixed)]) for row in rows],
    }
    spare = sorted(settings, key=len, reverse=True)
    if any(row["tput_per_gpu"] for row in rows):
        spare.append("out tok/s")
    return grid(columns, ("point", "topology", "status"), [*spare, "TPOT ms", "GPUs"], width)


def _failure_lines(rows: list[Row], width: int) -> Iterator[str]:
    if failed := words.failures(rows):
        yield "\nFailures"
    for row in failed:
        at = f" at {row['lost']}" if row["lost"] else ""
        yield wrap(f"{row['title']}{at}, {row['status']}: {row['error']}", width, "  ")
        if row["fix"]:
            yield wrap(f"fix: {row['fix']}", width, "    ")


def _advice_lines(rows: list[Row], width: int) -> Iterator[str]:
    if advised := words.advised(rows):
        yield "\nBalance"
    for row in advised:
        yield wrap(f"{point_title(row)} {row['topology']} at {words.load_title(row)}: {row['advice']}", width, "  ")


def _cost_lines(costs: pd.DataFrame, width: int) -> Iterator[str]:
    if not costs["gpu_hours"].sum():
        return
    rows = records(costs)
    titles = {"gpu_hours": "all", **{f"{phase}_gpu_hours": title for phase, title in PHASES.items()}}
    columns = {"GPU-hours": [*map(point_title, rows), "total"]}
    for key, title in titles.items():
        columns[title] = [f"{hours:,.2f}" for hours in (*costs[key], costs[key].sum())]
    columns["attempts"] = [count(row["attempts"]) if row["attempts"] > 1 else "" for row in rows] + [""]
    yield ""
    yield grid(columns, ("GPU-hours",), (), width)

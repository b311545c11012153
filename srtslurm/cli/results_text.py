"""What `srtslurm results` prints."""

import functools
import math
from collections.abc import Iterator

import pandas as pd

from srtslurm.cli.grid import METRIC_TITLES, Columns, grid, wrap
from srtslurm.report import words
from srtslurm.report.words import count, figure, point_title, repeat_title
from srtslurm.results.columns import positive
from srtslurm.results.cost import load_costs
from srtslurm.results.files import Row
from srtslurm.results.load import flat, records
from srtslurm.results.repeats import pool_repeats
from srtslurm.results.select import workloads
from srtslurm.results.timeline import PHASES
from srtslurm.text import inert

_LEFT = ("point", "run", "topology", "status")
_LABELS = ("isl", "osl", "backend", "frontend", "gpu_type", "precision", "image")  # shown where rows differ in them


def results_text(frame: pd.DataFrame, width: int) -> str:
    settings = _settings(frame)
    if frame["run"].nunique() == 1:  # which spares a large frame a copy
        return "\n".join(_run_lines(frame, settings, width))
    return "\n\n".join("\n".join(_run_lines(part, settings, width)) for _, part in frame.groupby("run"))


def winners_text(winners: pd.DataFrame, heading: str, width: int) -> str:
    """A table for each workload, and under it the recipe of each point."""
    lines = [wrap(heading, width), *_simulated_lines(winners, width)]
    for _, part in winners.groupby(workloads(winners)):
        rows = records(part)
        lines += ["", wrap(words.workload_title(rows[0]), width), _table(part, _settings(part), width)]
        recipes = {row["recipe"]: point_title(row) for row in rows if row["recipe"]}
        if recipes:
            lines.append("Recipes")
        lines += [inert(f"  {title}: {recipe}") for recipe, title in recipes.items()]
    return "\n".join(lines)


def _settings(frame: pd.DataFrame) -> list[str]:
    """The settings that the sweep varies, and the labels in which its main loads differ."""
    main = frame[list(_LABELS)][~frame["evaluation"].to_numpy()]
    return [*frame.attrs.get("settings", []), *(name for name in _LABELS if main[name].nunique() > 1)]


def _run_lines(frame: pd.DataFrame, settings: list[str], width: int) -> Iterator[str]:
    statuses = ", ".join(f"{number} {status}" for status, number in frame["status"].value_counts().items())
    yield wrap(f"{frame['run'].iloc[0]}: {statuses}", width)
    yield from _simulated_lines(frame, width)
    yield ""
    yield _table(pool_repeats(frame), settings, width)
    yield from _search_lines(frame, width)
    yield from _failure_lines(frame, width)
    yield from _advice_lines(frame, width)
    yield from _timeline_lines(load_costs(frame, replaced=True), width)


def _simulated_lines(frame: pd.DataFrame, width: int) -> Iterator[str]:
    if frame["simulated"].any():
        subject = "SIMULATED." if frame["simulated"].all() else "Some rows are SIMULATED."
        yield wrap(" ".join([subject, words.SIMULATED, *words.shortened(frame)]), width)


def _table(frame: pd.DataFrame, settings: list[str], width: int) -> str:
    table = flat(frame)
    mixed = table["simulated"].nunique() > 1
    columns: Columns = {"point": words.describe_each(table, words.TITLE_COLUMNS, point_title)}
    if table["run"].nunique() > 1:
        columns["run"] = _texts(table["run"])
    columns["topology"] = _texts(table["topology"])
    for name in settings:
        columns[name] = _texts(table[name])
    columns["GPUs"] = words.describe_each(table, ["total_gpus"], lambda row: count(row["total_gpus"]))
    columns["conc"] = words.describe_each(table, ["concurrency"], lambda row: count(row["concurrency"]))
    for metric, title in METRIC_TITLES.items():
        if metric in table and table[metric].notna().any():
            columns[title] = _figures(table, metric)
    columns["status"] = words.describe_each(
        table, words.MARK_COLUMNS, lambda row: ", ".join([row["status"], *words.marks(row, mixed)])
    )
    spare = sorted(settings, key=lambda name: max(map(len, [name, *columns[name]])), reverse=True)
    if table["tput_per_gpu"].notna().any():
        spare.append("out tok/s")
    return grid(columns, _LEFT, [*spare, "TPOT ms", "GPUs"], width)


def _texts(values: pd.Series) -> list[str]:
    codes, distinct = values.factorize()
    texts = [*map(str, distinct), "-"]  # a missing value has the code -1
    return [texts[code] for code in codes.tolist()]


def _figures(table: pd.DataFrame, metric: str) -> list[str]:
    """Each figure, and for a mean of repeats their standard deviation as a share of it."""
    cells = list(map(figure, table[metric].tolist()))
    if f"{metric}_std" not in table or table[f"{metric}_std"].isna().all():
        return cells
    shares = (table[f"{metric}_std"] / table[metric]).tolist()
    return [f"{cell} ±{share:.1%}" if math.isfinite(share) else cell for cell, share in zip(cells, shares, strict=True)]


def _search_lines(frame: pd.DataFrame, width: int) -> Iterator[str]:
    table = flat(frame)
    probes = table[table["search"] & (table["point_status"].fillna("ok") == "ok") | table["answer"]]
    searches = probes.sort_values("answer", kind="stable").drop_duplicates(["path", "load_id"], keep="last")
    if not searches.empty:
        yield "\nSearches"
    for row in records(searches.sort_index()):
        title = " ".join(filter(None, (repeat_title(row), row["topology"])))
        yield wrap(f"{title}: {_search_outcome(row)}", width, "  ")


def _search_outcome(row: Row) -> str:
    limits = row["slo"] or "the limits"
    if not row["answer"]:
        return f"no concurrency keeps within {limits}"
    if row.get("at_search_bound"):
        return f"concurrency {row['concurrency']:,}, the highest that it was allowed to try, keeps within {limits}"
    return f"concurrency {row['concurrency']:,} is the highest that keeps within {limits}"


def _failure_lines(frame: pd.DataFrame, width: int) -> Iterator[str]:
    if failed := words.failures(frame):
        yield "\nFailures"
    for row in failed:
        at = f" at {row['lost']}" if row["lost"] else ""
        yield wrap(f"{row['title']}{at}, {row['status']}: {row['error']}", width, "  ")
        if row["fix"]:
            yield wrap(f"fix: {row['fix']}", width, "    ")


def _advice_lines(frame: pd.DataFrame, width: int) -> Iterator[str]:
    if advised := words.advised(frame):
        yield "\nBalance"
    for row in advised:
        yield wrap(f"{point_title(row)} {row['topology']} at {words.load_title(row)}: {row['advice']}", width, "  ")


def _timeline_lines(costs: pd.DataFrame, width: int) -> Iterator[str]:
    """Each point's time by phase: as a table, or in sentences where that would not fit."""
    if not costs["gpu_hours"].sum():
        return
    yield "\nTime and cost"
    seconds_per_gpu_hour = 3600 / positive(costs["allocated_gpus"])
    names = words.describe_each(costs, [*words.TITLE_COLUMNS, "replaced", "repeat"], _cost_title)
    columns = {"point": [*names, "total"]}
    columns["GPU-hours"] = [f"{hours:,.2f}" for hours in (*costs["gpu_hours"].tolist(), costs["gpu_hours"].sum())]
    columns["attempts"] = [str(attempts) if attempts > 1 else "" for attempts in (*costs["attempts"].tolist(), 0)]
    for key, title in {"gpu_hours": "all", **{f"{phase}_gpu_hours": title for phase, title in PHASES.items()}}.items():
        seconds = (costs[key] * seconds_per_gpu_hour).fillna(0)
        columns[title] = [_duration(round(each)) for each in (*seconds.tolist(), seconds.sum())]
    table = grid(columns, ("point",), (), width)
    if len(table.partition("\n")[0]) <= width:
        yield table
        return
    for name, hours, _, whole, *parts in zip(*columns.values(), strict=True):
        phases = [f"{title} {part}" for title, part in zip(PHASES.values(), parts, strict=True) if part != "-"]
        split = f" in {whole}: {', '.join(phases)}" if phases else ""
        yield wrap(f"{words.elide(name)}: {hours} GPU-hours{split}", width, "  ")


def _cost_title(row: Row) -> str:
    if row["replaced"]:
        return f"{row['name']} (replaced)"
    return repeat_title(row)


@functools.lru_cache(maxsize=4096)
def _duration(seconds: int) -> str:
    if not seconds:
        return "-"
    if seconds < 60:
        return f"{seconds}s"
    if seconds < 3600:
        return f"{seconds // 60}m{seconds % 60:02}s"
    return f"{seconds // 3600:,}h{seconds // 60 % 60:02}m"

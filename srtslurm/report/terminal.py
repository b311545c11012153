"""Results and comparisons as text."""

import re
import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd

from srtslurm.report import words
from srtslurm.report.words import count, figure, point_title
from srtslurm.results.comparison import Comparison
from srtslurm.results.cost import PHASES, load_costs
from srtslurm.results.files import Row
from srtslurm.results.load import records
from srtslurm.text import counted, inert, table

_TITLES = {
    "tput_per_gpu": "tok/s/GPU",
    "output_throughput": "out tok/s",
    "interactivity": "tok/s/user",
    "median_ttft_ms": "TTFT ms",
    "median_tpot_ms": "TPOT ms",
    "request_goodput": "good req/s",
    "accuracy_score": "accuracy",
}


def _wrap(text: str, width: int, indent: str = "") -> str:
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(inert(text), width, initial_indent=indent, subsequent_indent=indent * 2, **options)  # type: ignore[arg-type]


def _grid(columns: dict[str, list[str]], left: Sequence[str], spare: Sequence[str], width: int) -> str:
    """A table. To fit the width, the spare columns go first, and then the middle of the first column."""
    cells = {title: [title, *values] for title, values in columns.items() if set(values) - {"-", ""}}
    sizes = {title: max(map(len, values)) for title, values in cells.items()}
    first = next(iter(cells))

    def excess() -> int:
        return sum(sizes.values()) + 2 * (len(sizes) - 1) - width

    for title in spare:
        if excess() > max(0, sizes[first] - 24):
            sizes.pop(title, None)
    sizes[first] = room = max(min(sizes[first], 12), sizes[first] - max(0, excess()))
    cells[first] = [words.elide(text, room) for text in cells[first]]
    right = [number for number, title in enumerate(sizes) if title not in left]
    return table(zip(*(cells[title] for title in sizes), strict=True), right)


def results_text(frame: pd.DataFrame, width: int) -> str:
    runs = [_run_lines(str(name), part, frame.attrs.get("settings", []), width) for name, part in frame.groupby("run")]
    return "\n\n".join("\n".join(lines) for lines in runs)


def _run_lines(name: str, frame: pd.DataFrame, settings: list[str], width: int) -> Iterator[str]:
    rows = records(frame)
    statuses = frame["status"].value_counts()
    yield _wrap(f"{name}: " + ", ".join(f"{number} {status}" for status, number in statuses.items()), width)
    if frame["simulated"].any():
        subject = "SIMULATED." if frame["simulated"].all() else "Some rows are SIMULATED."
        yield _wrap(" ".join([subject, words.SIMULATED, *words.shortened(rows)]), width)
    yield ""
    yield _table(rows, settings, width)
    if failed := words.failures(rows):
        yield "\nFailures"
    for row in failed:
        at = f" at {row['lost']}" if row["lost"] else ""
        yield _wrap(f"{row['title']}{at}, {row['status']}: {row['error']}", width, "  ")
        if row["fix"]:
            yield _wrap(f"fix: {row['fix']}", width, "    ")
    if advised := words.advised(rows):
        yield "\nBalance"
    for row in advised:
        yield _wrap(f"{point_title(row)} {row['topology']} at {words.load_title(row)}: {row['advice']}", width, "  ")
    yield from _cost_lines(load_costs(frame), width)


def _table(rows: list[Row], settings: list[str], width: int) -> str:
    mixed = len({row["simulated"] for row in rows}) > 1
    swept = {name: ["-" if row[name] is None else str(row[name]) for row in rows] for name in settings}
    columns = {
        "point": [point_title(row) for row in rows],
        "topology": [row["topology"] or "-" for row in rows],
        **swept,
        "GPUs": [count(row["total_gpus"]) for row in rows],
        "conc": [count(row["concurrency"]) for row in rows],
        **{title: [figure(row.get(metric)) for row in rows] for metric, title in _TITLES.items()},
        "status": [", ".join([row["status"], *words.marks(row, mixed)]) for row in rows],
    }
    spare = [*sorted(swept, key=len, reverse=True), "TPOT ms", "GPUs"]
    spare.insert(len(swept), "out tok/s" if any(row["tput_per_gpu"] for row in rows) else "")
    return _grid(columns, ("point", "topology", "status"), spare, width)


def _cost_lines(costs: pd.DataFrame, width: int) -> Iterator[str]:
    if not costs["gpu_hours"].sum():
        return
    rows = records(costs)
    titles = {"gpu_hours": "all", **{f"{phase}_gpu_hours": title for phase, title in PHASES.items()}}
    columns = {"GPU-hours": [*map(point_title, rows), "total"]}
    columns |= {title: [f"{hours:,.2f}" for hours in (*costs[key], costs[key].sum())] for key, title in titles.items()}
    columns["attempts"] = [count(row["attempts"]) if row["attempts"] > 1 else "" for row in rows] + [""]
    yield ""
    yield _grid(columns, ("GPU-hours",), (), width)


def _change(row: Row) -> str:
    interval = "" if row["low"] is None else f" ({row['low']:+.0%} to {row['high']:+.0%})"
    return f"{row['change']:+.1%}{interval}"


def _escape(text: object) -> str:
    """Markdown would otherwise take a name for markup, a link or a mention."""
    return re.sub(r"[\\`*\[\]<>|~&!#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", inert(text)).replace("@", "@\u200b")


def _markdown(columns: dict[str, list[str]], left: Sequence[str]) -> Iterator[str]:
    yield "| " + " | ".join(columns) + " |"
    yield "|" + "|".join("---" if title in left else "--:" for title in columns) + "|"
    for line in zip(*columns.values(), strict=True):
        yield "| " + " | ".join(map(_escape, line)) + " |"


def comparison_text(comparison: Comparison, width: int, markdown: bool = False) -> str:
    changes, failed = records(comparison.changes), comparison.regressions
    verdict = "PASSED" if comparison.passed else "FAILED"
    summary = f"{counted(len(failed), 'regression')} in {counted(len(changes), 'figure')}"
    summary += f", {counted(len(comparison.missing), 'measurement')} missing"
    if noisy := sum(row["verdict"] == "noise" for row in changes):
        summary += f", {counted(noisy, 'change')} too noisy to call"
    lines = [f"### {verdict}: {summary}" if markdown else f"{verdict}: {summary}"]
    if comparison.simulated:
        lines.append(_wrap(f"SIMULATED. {words.SIMULATED}", width))
    notes = [[row["verdict"].replace("regression", "REGRESSION"), *words.marks(row, False)] for row in changes]
    columns = {
        "point": [row["name"] for row in changes],
        "conc": [count(row["concurrency"]) for row in changes],
        "metric": [_TITLES.get(row["metric"], row["metric"]) for row in changes],
        "baseline": [figure(row["baseline"]) for row in changes],
        "candidate": [figure(row["candidate"]) for row in changes],
        "change": [_change(row) for row in changes],
        "verdict": [", ".join(note) for note in notes],
    }
    if changes:
        left = ("point", "metric", "change", "verdict")
        lines += ["", "\n".join(_markdown(columns, left)) if markdown else _grid(columns, left, ("baseline",), width)]
    for title, items in _lists(comparison).items():
        if items:
            lines += ["", f"**{title}**\n" if markdown else title]
            lines += [f"- {_escape(item)}" if markdown else _wrap(item, width, "  ") for item in items]
    return "\n".join(lines)


def _lists(comparison: Comparison) -> dict[str, list[str]]:
    def measurement(row: Row) -> str:
        at = f" at {words.load_title(row)}" if row["concurrency"] else ""
        return (
            f"{row['name']} {row['topology'] or ''}".strip()
            + f"{at}: "
            + ", ".join(filter(None, (row["status"], row["error"])))
        )

    def difference(row: Row) -> str:
        where = ", ".join(row["points"]) if len(row["points"]) < 3 else counted(len(row["points"]), "point")
        return f"{row['setting']}: {row['baseline'] or 'unset'} -> {row['candidate'] or 'unset'} ({where})"

    return {
        "Missing from the candidate": list(map(measurement, records(comparison.missing))),
        "With no baseline to compare with": list(map(measurement, records(comparison.unmatched))),
        "What differed": list(map(difference, records(comparison.differences))),
    }

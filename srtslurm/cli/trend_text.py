"""What `srtslurm trend` prints."""

from collections import defaultdict
from collections.abc import Iterator

from srtslurm.cli.grid import METRIC_TITLES, Columns, escape_markdown, grid, markdown_table, wrap
from srtslurm.report import words
from srtslurm.report.words import count, figure, measurement_title
from srtslurm.results.files import Row
from srtslurm.results.load import records
from srtslurm.results.trends import Trend
from srtslurm.text import counted

_LEFT = ("point", "metric", "over the runs", "verdict")
_BARS = "▁▂▃▄▅▆▇█"
_LEAST_SPAN = 0.1  # of a figure, from the lowest bar to the highest, so that a steady one looks flat
_RUNS_DRAWN = 30


def trend_text(trend: Trend, width: int) -> str:
    lines = [wrap(line, width) for line in _opening(trend)]
    if columns := _columns(trend):
        lines += ["", grid(columns, _LEFT, ("before", "over the runs"), width)]
    for title, items in _lists(trend).items():
        lines += ["", title, *(wrap(item, width, "  ") for item in items)]
    return "\n".join(lines)


def trend_markdown(trend: Trend) -> str:
    headline, *notes = _opening(trend)
    lines = [f"### {headline}", *map(escape_markdown, notes)]
    if columns := _columns(trend):
        lines += ["", markdown_table(columns, _LEFT)]
    for title, items in _lists(trend).items():
        lines += ["", f"**{title}**", "", *(f"- {escape_markdown(item)}" for item in items)]
    return "\n".join(lines)


def _opening(trend: Trend) -> Iterator[str]:
    verdicts = trend.drifts["verdict"].value_counts()
    figures = int(trend.drifts["metric"].count())
    parts = [
        f"{counted(verdicts.get('regression', 0), 'regression')} in {counted(figures, 'figure')}",
        f"{counted(verdicts.get('missing', 0), 'measurement')} missing",
    ]
    if "noise" in verdicts:
        parts.append(f"{counted(verdicts['noise'], 'change')} too noisy to call")
    yield f"{'PASSED' if trend.passed else 'FAILED'}: {', '.join(parts)}"
    yield f"{counted(len(trend.runs), 'run')}, from {trend.runs[0]} to {trend.runs[-1]}."
    if trend.simulated:
        yield f"SIMULATED. {words.SIMULATED}"


def _columns(trend: Trend) -> Columns:
    rows = records(trend.drifts.dropna(subset="metric"))
    if not rows:
        return {}
    values: defaultdict[tuple[int, str], dict[str, float]] = defaultdict(dict)
    for series, run, metric, value in trend.history[["series", "run", "metric", "value"]].itertuples(index=False):
        values[series, metric][run] = value
    return {
        "point": [row["name"] for row in rows],
        "conc": [count(row["concurrency"]) for row in rows],
        "metric": [METRIC_TITLES.get(row["metric"], row["metric"]) for row in rows],
        "over the runs": [_bars(values[row["series"], row["metric"]], trend.runs[-_RUNS_DRAWN:]) for row in rows],
        "before": [figure(row["baseline"]) for row in rows],
        "now": [figure(row["latest"]) for row in rows],
        "change": [f"{row['change']:+.1%}" for row in rows],
        "verdict": [_verdict(row) for row in rows],
    }


def _bars(values: dict[str, float], runs: list[str]) -> str:
    """A bar for each run, and a dot for one without the figure."""
    highest = max(values.values())
    lowest = min(values.values())
    span = max(highest - lowest, _LEAST_SPAN * highest) or 1
    bottom = (highest + lowest - span) / 2
    bars = {run: _BARS[round((value - bottom) / span * (len(_BARS) - 1))] for run, value in values.items()}
    return "".join(bars.get(run, "·") for run in runs)


def _verdict(row: Row) -> str:
    verdict = row["verdict"].replace("regression", "REGRESSION")
    if row["began"]:
        verdict += f" since {row['began']}"
    return ", ".join([verdict, *words.marks(row, say_simulated=False)])


def _lists(trend: Trend) -> dict[str, list[str]]:
    rows = records(trend.drifts[~trend.drifts["verdict"].isin(("same", "noise"))])
    lists = {
        "Where the changes began": list(dict.fromkeys(_beginning(row) for row in rows if row["began"])),
        "Missing from the newest run": [
            f"{measurement_title(row)}: {row['error']}" for row in rows if row["verdict"] == "missing"
        ],
        "No longer planned": [measurement_title(row) for row in rows if row["verdict"] == "absent"],
        "With no earlier run to compare with": [measurement_title(row) for row in rows if row["verdict"] == "new"],
    }
    return {title: items for title, items in lists.items() if items}


def _beginning(row: Row) -> str:
    shape = "a step" if row["shape"] == "step" else "a gradual drift"
    return f"{row['began']}, {shape} in {row['name']}: {row['differed'] or 'nothing that was recorded differed'}"

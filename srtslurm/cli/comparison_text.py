"""What `srtslurm compare` prints."""

from srtslurm.cli.grid import METRIC_TITLES, Columns, escape_markdown, grid, markdown_table, wrap
from srtslurm.report import words
from srtslurm.report.words import count, figure
from srtslurm.results.comparison import Comparison
from srtslurm.results.files import Row
from srtslurm.results.load import records
from srtslurm.text import counted

_LEFT = ("point", "metric", "change", "verdict")


def comparison_text(comparison: Comparison, width: int) -> str:
    lines = [_headline(comparison)]
    if comparison.simulated:
        lines.append(wrap(f"SIMULATED. {words.SIMULATED}", width))
    if not comparison.changes.empty:
        lines += ["", grid(_columns(comparison), _LEFT, ("baseline",), width)]
    for title, items in _lists(comparison).items():
        lines += ["", title, *(wrap(item, width, "  ") for item in items)]
    return "\n".join(lines)


def comparison_markdown(comparison: Comparison) -> str:
    lines = [f"### {_headline(comparison)}"]
    if comparison.simulated:
        lines.append(f"SIMULATED. {words.SIMULATED}")
    if not comparison.changes.empty:
        lines += ["", markdown_table(_columns(comparison), _LEFT)]
    for title, items in _lists(comparison).items():
        lines += ["", f"**{title}**", "", *(f"- {escape_markdown(item)}" for item in items)]
    return "\n".join(lines)


def _headline(comparison: Comparison) -> str:
    parts = [
        f"{counted(len(comparison.regressions), 'regression')} in {counted(len(comparison.changes), 'figure')}",
        f"{counted(len(comparison.missing), 'measurement')} missing",
    ]
    if noisy := int((comparison.changes["verdict"] == "noise").sum()):
        parts.append(f"{counted(noisy, 'change')} too noisy to call")
    if not comparison.unmatched.empty:
        parts.append(f"{len(comparison.unmatched):,} with no baseline")
    return f"{'PASSED' if comparison.passed else 'FAILED'}: {', '.join(parts)}"


def _columns(comparison: Comparison) -> Columns:
    changes = records(comparison.changes)
    return {
        "point": [row["name"] for row in changes],
        "conc": [count(row["concurrency"]) for row in changes],
        "metric": [METRIC_TITLES.get(row["metric"], row["metric"]) for row in changes],
        "baseline": [figure(row["baseline"]) for row in changes],
        "candidate": [figure(row["candidate"]) for row in changes],
        "change": [_change(row) for row in changes],
        "verdict": [_verdict(row) for row in changes],
    }


def _change(row: Row) -> str:
    interval = "" if row["low"] is None else f" ({row['low']:+.0%} to {row['high']:+.0%})"
    return f"{row['change']:+.1%}{interval}"


def _verdict(row: Row) -> str:
    notes = [row["verdict"].replace("regression", "REGRESSION"), *words.marks(row, say_simulated=False)]
    if max(row["baseline_repeats"], row["candidate_repeats"]) > 1:
        notes.append(f"{row['candidate_repeats']} against {row['baseline_repeats']}")
    return ", ".join(notes)


def _lists(comparison: Comparison) -> dict[str, list[str]]:
    lists = {
        "Missing from the candidate": list(map(_measurement, records(comparison.missing))),
        "With no baseline to compare with": list(map(_measurement, records(comparison.unmatched))),
        "What differed": list(map(_difference, records(comparison.differences))),
    }
    return {title: items for title, items in lists.items() if items}


def _measurement(row: Row) -> str:
    return f"{words.measurement_title(row)}: {', '.join(filter(None, (row['status'], row['error'])))}"


def _difference(row: Row) -> str:
    where = ", ".join(row["points"]) if len(row["points"]) < 3 else counted(len(row["points"]), "point")
    return f"{row['setting']}: {row['baseline'] or 'unset'} -> {row['candidate'] or 'unset'} ({where})"

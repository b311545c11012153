"""The page's section on the trend of each measurement over several runs."""

from dataclasses import dataclass

import pandas as pd

from srtslurm.errors import UserError
from srtslurm.report import words
from srtslurm.report.points import Points
from srtslurm.results.files import Row
from srtslurm.results.load import records
from srtslurm.results.trends import trend
from srtslurm.text import counted

FEWEST_RUNS = 3
MOST_ROWS = 10_000  # judging more would take longer than the rest of the page


@dataclass(frozen=True)
class TrendSection:
    summary: str
    simulated: bool
    runs: list[str]
    metrics: list[str]
    titles: dict[int, str]  # of each series
    history: list[Row]  # as in Trend, with each line's point
    drifts: list[Row]  # those that are more than noise


def trend_section(frame: pd.DataFrame, points: Points) -> TrendSection | None:
    """None unless the frame holds several runs of the same measurements."""
    if len(points.run_titles) < FEWEST_RUNS or len(frame) > MOST_ROWS:
        return None
    try:
        found = trend(frame)
    except UserError:  # the runs have nothing in common
        return None
    drifts = records(found.drifts)
    labels = {drift["series"]: drift for drift in drifts}
    history = [line for line in records(found.history) if line["series"] in labels]
    newest_point = {}
    for line in history:
        line["point"] = newest_point[line["series"]] = points.find(labels[line["series"]] | {"run": line["run"]})
        line["run"] = points.run_titles[line["run"]]
    changed = [
        drift | {"point": newest_point.get(drift["series"]), "began": points.run_titles.get(drift["began"])}
        for drift in drifts
        if drift["verdict"] not in ("same", "noise", "new")
    ]
    regressed = {drift["series"] for drift in drifts if drift["verdict"] == "regression"}
    return TrendSection(
        summary=f"In the newest, {len(regressed):,} of {counted(len(labels), 'measurement')} got worse.",
        simulated=found.simulated,
        runs=[points.run_titles[run] for run in found.runs],
        metrics=list(dict.fromkeys(line["metric"] for line in history)),
        titles={series: _title(row) for series, row in labels.items()},
        history=history,
        drifts=changed,
    )


def _title(row: Row) -> str:
    load = words.load_title(row)
    return " ".join(filter(None, (f"{row['group']}[{row['zip_index']}]", row["topology"], load and f"c{load}")))

"""Each measurement over many runs: whether the newest has drifted, since which run, and what differed there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from srtslurm.errors import UserError
from srtslurm.results import drift
from srtslurm.results.changes import THRESHOLD, Change, Criteria, add_own_noise, all_have, differences, note_trade
from srtslurm.results.comparison import LABELS, refuse_mixture
from srtslurm.results.files import Problems, Row
from srtslurm.results.intervals import may_stray
from srtslurm.results.load import Source, as_frame, runs_in_order, warn
from srtslurm.results.matching import Entry, entries, match, pooled
from srtslurm.results.select import check_metric

_FAILING = ("regression", "missing")
_FEWEST_FREEDOM = 3  # with fewer, only a collapse would count as more than noise
_DRIFTS = ["metric", "baseline", "latest", "change", "low", "high", "verdict", "began", "shape", "differed", "error"]


@dataclass(frozen=True)
class Trend:
    runs: list[str]  # in the order of their submission
    history: pd.DataFrame  # series, run, metric, value, and the low and high of its repeats
    drifts: pd.DataFrame  # a row for each series and metric
    simulated: bool

    @property
    def passed(self) -> bool:
        return not self.drifts["verdict"].isin(_FAILING).any()


@dataclass(frozen=True)
class _Finding:
    change: Change
    start: int  # among the valid runs of its series
    gradual: bool


@dataclass
class _History:
    """One measurement, as each run that has it made it."""

    by_run: dict[str, Entry]
    findings: dict[str, list[_Finding]] = field(default_factory=dict)  # by metric, each on a later stretch

    @property
    def newest(self) -> Entry:
        return next(reversed(self.by_run.values()))

    def valid(self) -> dict[str, Entry]:
        return {run: entry for run, entry in self.by_run.items() if entry.valid}


def trend(source: Source, threshold: float = THRESHOLD, metrics: Mapping[str, float] | None = None) -> Trend:
    """Follow each measurement through some runs. `metrics` maps those to judge to their own thresholds, as shares."""
    frame = as_frame(source)
    criteria = Criteria(threshold, metrics)
    for metric in metrics or ():
        check_metric(frame, metric)
    runs = runs_in_order(frame)
    if len(runs) < 2:
        raise UserError("a trend needs two runs or more; give their folders, or the folder that holds them")
    histories = _histories(frame, runs, criteria)
    everyone = [entry for history in histories for entry in history.by_run.values()]
    refuse_mixture(everyone)
    problems = Problems()
    for history in histories:
        if runs[-1] in history.valid() and len(history.valid()) > 1:
            _find_drifts(history, criteria, problems)
    warn(problems)
    _judge(histories)
    lines = [line for number, history in enumerate(histories) for line in _drift_lines(number, history, runs[-1])]
    if not any(line["metric"] or line["verdict"] == "missing" for line in lines):
        raise UserError(f"{runs[-1]}, the newest run, has no valid measurement that an earlier one has too")
    drifts = pd.DataFrame(lines, columns=["series", *LABELS, *_DRIFTS])
    drifts = drifts.astype({"zip_index": "Int64", "concurrency": "Int64"})
    simulated = any(entry.row["simulated"] for entry in everyone)
    return Trend(runs, _history_table(histories, criteria), drifts, simulated)


def _histories(frame: pd.DataFrame, runs: list[str], criteria: Criteria) -> list[_History]:
    """Link each run's measurements to the latest of their kind, so that settings may change from night to night."""
    histories: list[_History] = []
    for run in runs:
        measured = entries(frame[frame["run"] == run], criteria.columns())
        partners = match([history.newest for history in histories], measured)
        for history in histories:
            if history.newest in partners:
                history.by_run[run] = partners[history.newest]
        linked = set(partners.values())
        histories += [_History({run: entry}) for entry in measured if entry not in linked]
    return histories


def _find_drifts(history: _History, criteria: Criteria, problems: Problems) -> None:
    measured = list(history.valid().values())
    for metric, threshold in criteria.shared_by([measured[-2], measured[-1]]).items():
        having = [number for number, entry in enumerate(measured) if all_have([entry, measured[-1]], metric)]
        logs = np.log([max(measured[number].mean(metric) or 0, 1e-9) for number in having])
        findings = history.findings[metric] = []
        for found in drift.drifts(logs, threshold):
            change = as_change(found, logs[-1], metric, threshold)
            if abs(change.share) > threshold:
                before = pooled([measured[number] for number in having[found.first : found.start]])
                since = having[-1:] if found.gradual else having[found.start :]
                add_own_noise([change], before, pooled([measured[number] for number in since]), problems)
            findings.append(_Finding(change, having[found.start], found.gradual))
    if not criteria.chosen:
        note_trade([finding.change for findings in history.findings.values() for finding in findings])


def as_change(found: drift.Drift, newest: float, metric: str, threshold: float) -> Change:
    """A drift counts only as far as the newest run still shows it."""
    change = Change(metric, math.exp(found.level), math.exp(found.latest), threshold)
    change.widen(found.error, max(_FEWEST_FREEDOM, found.freedom))
    still = replace(change, candidate=math.exp(newest))
    if abs(change.share) > threshold and (abs(still.share) <= threshold or still.share * change.share < 0):
        return still
    return change


def _judge(histories: list[_History]) -> None:
    """A noisy figure had a chance to look changed at each run, so intervals widen with the number of both."""
    noisy = 0
    for history in histories:
        noisy += sum(may_stray(each[0].change.error, each[0].change.threshold) for each in history.findings.values())
    for history in histories:
        for findings in history.findings.values():
            for finding in findings:
                finding.change.decide(max(1, noisy) * (len(history.by_run) - 1))


def _drift_lines(number: int, history: _History, newest_run: str) -> list[Row]:
    labels = {"series": number, "metric": None} | {name: history.newest.row[name] for name in LABELS}
    valid = history.valid()
    if newest_run not in history.by_run:
        return [labels | {"verdict": "absent"}] if valid else []
    lines = []
    if valid.keys() - {newest_run}:
        for row in history.newest.invalid:
            cause = ", ".join(filter(None, (row["status"], row["error"])))
            lines.append(labels | {"verdict": "missing", "error": cause})
    for findings in history.findings.values():
        regressions = [finding for finding in findings if finding.change.verdict == "regression"]
        lines.append(labels | _finding_columns((regressions or findings)[0], valid))
    return lines or [labels | {"verdict": "new"}]


def _finding_columns(finding: _Finding, valid: dict[str, Entry]) -> Row:
    change = finding.change
    columns: Row = {"metric": change.metric, "baseline": change.baseline, "latest": change.candidate}
    columns |= {"change": change.share, "low": change.low, "high": change.high, "verdict": change.verdict}
    if change.verdict in ("same", "noise"):
        return columns
    measured = list(valid.values())
    changed = differences(measured[finding.start - 1], measured[-1 if finding.gradual else finding.start])
    columns["began"] = list(valid)[finding.start]
    columns["shape"] = "gradual" if finding.gradual else "step"
    columns["differed"] = "; ".join(f"{key}: {old or 'unset'} -> {new or 'unset'}" for key, old, new in changed) or None
    return columns


def _history_table(histories: list[_History], criteria: Criteria) -> pd.DataFrame:
    lines = []
    for number, history in enumerate(histories):
        valid = history.valid()
        metrics = history.findings or (criteria.shared_by(list(valid.values())[-1:]) if valid else {})
        for metric in metrics:
            for run, entry in valid.items():
                if values := entry.values(metric):
                    lines.append((number, run, metric, entry.mean(metric), min(values), max(values)))
    return pd.DataFrame(lines, columns=["series", "run", "metric", "value", "low", "high"])

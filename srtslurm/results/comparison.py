"""A candidate against a baseline, measurement by measurement: what changed, and whether that is a regression."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, variance

import pandas as pd

from srtslurm.errors import UserError
from srtslurm.results.changes import (
    THRESHOLD,
    Change,
    Criteria,
    add_own_noise,
    differences,
    judge,
    note_trade,
)
from srtslurm.results.files import Problems, Row
from srtslurm.results.intervals import FREEDOM
from srtslurm.results.load import Source, as_frame, runs_in_order, warn
from srtslurm.results.matching import Entry, entries, match, nearest, pooled, scored_alike
from srtslurm.results.select import check_metric

LABELS = ["group", "zip_index", "concurrency", "name", "topology", "benchmark", "evaluation", "prefix_ratio", "caveat"]
_FIGURES = ["metric", "baseline", "candidate", "change", "low", "high", "verdict"]
_COUNTS = ["baseline_repeats", "candidate_repeats"]
_FEWEST_OWN_REPEATS = 3  # with two, a candidate's one slow deployment would be its own excuse


@dataclass(frozen=True)
class Comparison:
    changes: pd.DataFrame  # a row for each metric of each matched measurement
    differences: pd.DataFrame  # setting, baseline, candidate, and the points that it applies to
    missing: pd.DataFrame  # valid in the baseline, and absent or not valid in the candidate
    unmatched: pd.DataFrame  # the candidate's, with no valid baseline
    simulated: bool

    @property
    def regressions(self) -> pd.DataFrame:
        return self.changes[self.changes["verdict"] == "regression"]

    @property
    def passed(self) -> bool:
        return self.regressions.empty and self.missing.empty


@dataclass
class _Pair:
    baseline: Entry
    candidate: Entry
    changes: list[Change] = field(default_factory=list)


def compare(
    baseline: Source, candidate: Source, threshold: float = THRESHOLD, metrics: Mapping[str, float] | None = None
) -> Comparison:
    """Judge a candidate against a baseline. `metrics` maps the metrics to judge to their own thresholds, as shares.

    Either side may hold repeats, or several runs, which are pooled.
    """
    criteria = Criteria(threshold, metrics)
    baseline_runs = _baseline_runs(as_frame(baseline), criteria)
    new = entries(as_frame(candidate), criteria.columns())
    refuse_mixture([*new, *(entry for run in baseline_runs for entry in run)])
    pairs, absent = _pair(baseline_runs, new)
    measured = [pair for pair in pairs if pair.candidate.valid]
    _measure(measured, criteria)
    missing = [row for pair in pairs for row in _shortfalls(pair, criteria)]
    missing += [
        each.row | {"status": "absent", "error": "the candidate has no such deployment and load"} for each in absent
    ]
    if not metrics:
        missing += _unscored(measured)
    if not missing and not any(pair.changes for pair in pairs):
        raise UserError("these results have no figure in common, so nothing can be judged")
    judged = {pair.candidate for pair in pairs}
    return Comparison(
        changes=_change_table(measured),
        differences=_difference_table(measured),
        missing=_listed(missing),
        unmatched=_listed(entry.row for entry in new if entry not in judged),
        simulated=any(entry.row["simulated"] for run in baseline_runs for entry in run if entry.valid),
    )


def _baseline_runs(frame: pd.DataFrame, criteria: Criteria) -> list[list[Entry]]:
    """The measurements of each run, oldest first."""
    for metric in criteria.chosen or ():
        check_metric(frame, metric)
    runs = [entries(frame[frame["run"] == run], criteria.columns()) for run in runs_in_order(frame)]
    if not any(entry.valid for run in runs for entry in run):
        raise UserError("the baseline has no valid measurement to compare with; `srtslurm results` shows why")
    return runs


def refuse_mixture(everyone: list[Entry]) -> None:
    if len({entry.row["simulated"] for entry in everyone if entry.valid}) > 1:
        raise UserError("some of these results are simulated and some are real; compare like with like")


def _pair(baseline_runs: list[list[Entry]], new: list[Entry]) -> tuple[list[_Pair], list[Entry]]:
    """Each candidate that can be judged with its baseline, and the baselines that the candidate lacks."""
    baselines: defaultdict[Entry, list[Entry]] = defaultdict(list)
    absent = []
    matched = set()
    for run in baseline_runs:
        partners = match(run, new)
        matched |= set(partners.values())
        # Another tool does not say which results are repeats, so those that nothing tells apart are taken to be.
        spare = [entry for entry in run if entry not in partners and entry.row["deployment_id"] is None]
        for entry, twin in nearest(spare, [entry for entry in partners if entry.valid]).items():
            if entry.settings == twin.settings:
                partners[entry] = partners[twin]
        for entry in run:
            if entry.valid and entry in partners:
                baselines[partners[entry]].append(entry)
            elif entry.valid:
                absent.append(entry)
    pairs = [_Pair(pooled(parts), entry) for entry, parts in baselines.items()]
    # A second candidate for one baseline is judged too, or a slow one could hide behind a good one.
    others = nearest([entry for entry in new if entry not in matched], [pair.baseline for pair in pairs])
    pairs += [_Pair(ours, theirs) for theirs, ours in others.items()]
    return pairs, absent


def _measure(pairs: list[_Pair], criteria: Criteria) -> None:
    problems = Problems()
    for pair in pairs:
        for metric, threshold in criteria.shared_by([pair.baseline, pair.candidate]).items():
            before = fmean(pair.baseline.values(metric))
            pair.changes.append(Change(metric, before, fmean(pair.candidate.values(metric)), threshold))
        add_own_noise(pair.changes, pair.baseline, pair.candidate, problems)
        if not criteria.chosen:
            note_trade(pair.changes)
    warn(problems)
    changes = [change for pair in pairs for change in pair.changes]
    if pairs and (unknown := set(criteria.chosen or ()) - {change.metric for change in changes}):
        raise UserError(f"no measurement has {' or '.join(sorted(unknown))} in both runs; judge another metric")
    _add_spread_of_repeats(pairs)
    judge(changes)


def _add_spread_of_repeats(pairs: list[_Pair]) -> None:
    """Widen each change by how much its repeats differ. A few say little, so each borrows from the others."""
    repeated: defaultdict[str, list[tuple[_Pair, Change, list[float]]]] = defaultdict(list)
    for pair in pairs:
        for change in pair.changes:
            if logs := _repeats_to_learn_from(pair, change.metric):
                repeated[change.metric].append((pair, change, logs))
    for found in repeated.values():
        usual = fmean(variance(logs) for _, _, logs in found)
        freedom = max(FREEDOM, sum(len(logs) - 1 for _, _, logs in found) // 2)
        for pair, change, logs in found:
            weight = 1 / len(pair.baseline.valid) + 1 / len(pair.candidate.valid)
            change.widen(math.sqrt((variance(logs) + usual) / 2 * weight), freedom)


def _repeats_to_learn_from(pair: _Pair, metric: str) -> list[float]:
    """The logarithms of the baseline's repeats if it has any, so that an unsteady candidate cannot excuse itself."""
    values = pair.baseline.values(metric)
    if len(values) < 2:
        values = pair.candidate.values(metric)
        if len(values) < _FEWEST_OWN_REPEATS:
            return []
    return [math.log(value) for value in values] if min(values) > 0 else []


def _shortfalls(pair: _Pair, criteria: Criteria) -> list[Row]:
    """What the candidate owes this baseline: each repeat that is not valid, and each figure that it lacks."""
    ours = pair.baseline.row
    rows = [ours | {"status": row["status"], "error": row["error"]} for row in pair.candidate.invalid]
    if pair.candidate.valid and (criteria.chosen or not pair.changes):
        lacking = criteria.shared_by([pair.baseline]).keys() - {change.metric for change in pair.changes}
        if lacking:
            rows.append(ours | {"status": "unjudged", "error": f"the candidate has no {' or '.join(sorted(lacking))}"})
    return rows


def _unscored(pairs: list[_Pair]) -> list[Row]:
    """One row for each point whose accuracy can no longer be judged."""
    lost = {}
    for pair in pairs:
        ours = pair.baseline.row
        if ours.get("accuracy_score") is not None and not scored_alike(ours, pair.candidate.row):
            error = f"the candidate has no {ours['accuracy_task']} score"
            lost[ours["path"]] = ours | {"concurrency": None, "status": "unscored", "error": error}
    return list(lost.values())


def _listed(rows: Iterable[Row]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=[*LABELS, "status", "error"]).convert_dtypes()


def _change_table(pairs: list[_Pair]) -> pd.DataFrame:
    lines = []
    for pair in pairs:
        caveat = max((row["caveat"] or "" for row in pair.candidate.valid + pair.baseline.valid), key=len)
        labels = [*(pair.candidate.row[name] for name in LABELS[:-1]), caveat or None]
        counts = [len(pair.baseline.valid), len(pair.candidate.valid)]
        for each in pair.changes:
            figures = [each.metric, each.baseline, each.candidate, each.share, each.low, each.high, each.verdict]
            lines.append(labels + figures + counts)
    table = pd.DataFrame(lines, columns=[*LABELS, *_FIGURES, *_COUNTS])
    return table.astype({"zip_index": "Int64", "concurrency": "Int64"})


def _difference_table(pairs: list[_Pair]) -> pd.DataFrame:
    names: defaultdict[tuple[str | None, ...], dict[str, None]] = defaultdict(dict)
    one_for_each_load = {(id(pair.baseline.settings), id(pair.candidate.settings)): pair for pair in pairs}
    for pair in one_for_each_load.values():
        for difference in differences(pair.baseline, pair.candidate):
            names[difference][pair.candidate.row["name"]] = None
    lines = [(*difference, list(points)) for difference, points in names.items()]
    return pd.DataFrame(lines, columns=["setting", "baseline", "candidate", "points"])

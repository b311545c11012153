"""Two runs, measurement by measurement: what changed, by how much, and whether that is a regression."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from srtslurm.errors import UserError
from srtslurm.results.columns import lower_is_better
from srtslurm.results.details import provenance_of, varying
from srtslurm.results.files import Problems, Row
from srtslurm.results.intervals import interval, is_throughput, may_stray, read_requests, standard_error, unseen_error
from srtslurm.results.load import Source, as_frame, warn
from srtslurm.results.matching import Entry, entries, match
from srtslurm.results.select import check_metric
from srtslurm.results.verdicts import STARVED

THRESHOLD = 0.05
SEARCH_STEP = 0.05  # a search stops this near its limit, so two answers can lie this far apart by chance
METRICS = ("tput_per_gpu", "median_tpot_ms", "median_ttft_ms", "accuracy_score")
_LABELS = ["group", "zip_index", "concurrency", "name", "topology", "benchmark", "evaluation", "prefix_ratio", "caveat"]
_FIGURES = ["metric", "baseline", "candidate", "change", "low", "high", "verdict"]

Pair = tuple[Entry, Entry]  # the baseline's and the candidate's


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
class _Change:
    """One metric of one pair."""

    labels: Row
    metric: str
    baseline: float
    candidate: float
    threshold: float
    error: float  # the standard error of the logarithm of their ratio; NaN where it cannot be told
    margin: float  # what that error cannot show, as a share
    starved: bool  # the simulator lacked a core, and nothing else differed
    throughput_rose: bool = False

    @property
    def share(self) -> float:
        return self.candidate / self.baseline - 1

    def judged(self, noisy_figures: int) -> Row:
        low, high = interval(self.share, self.error, self.margin, noisy_figures)
        figures = [self.metric, self.baseline, self.candidate, self.share, low, high, self._verdict(low, high)]
        return self.labels | dict(zip(_FIGURES, figures, strict=True))

    def _verdict(self, low: float, high: float) -> str:
        if abs(self.share) <= self.threshold:
            return "same"
        if low <= 0 <= high or self.starved:
            return "noise"
        if (self.share < 0) == lower_is_better(self.metric):
            return "better"
        # In a closed loop, a faster decode sends users back to prefill sooner: longer TTFT is the price of a gain.
        if self.throughput_rose and "ttft" in self.metric:
            return "traded"
        return "regression"


def compare(
    baseline: Source, candidate: Source, threshold: float = THRESHOLD, metrics: Mapping[str, float] | None = None
) -> Comparison:
    """Judge a candidate against a baseline. `metrics` maps the metrics to judge to their own thresholds, as shares."""
    baseline_frame = as_frame(baseline)
    for metric in metrics or ():
        check_metric(baseline_frame, metric)
    old = [entry for entry in entries(baseline_frame) if entry.ok]
    new = entries(as_frame(candidate))
    if len({entry.row["simulated"] for entry in old + new if entry.ok}) > 1:
        raise UserError("some of these results are simulated and some are real; compare like with like")
    if not old:
        raise UserError("the baseline has no valid measurement to compare with; `srtslurm results` shows why")
    partners = match(old, new)
    pairs = []
    missing = []
    for ours in old:
        theirs = partners.get(ours)
        if theirs is None:
            missing.append(ours.row | {"status": "absent", "error": "the candidate has no such deployment and load"})
        elif theirs.ok:
            pairs.append((ours, theirs))
        else:
            missing.append(ours.row | {"status": theirs.row["status"], "error": theirs.row["error"]})
    if not metrics:
        missing += _unscored(pairs)
    taken = set(partners.values())
    return Comparison(
        changes=_changes(pairs, dict(metrics or dict.fromkeys(METRICS, threshold)), chosen=bool(metrics)),
        differences=_differences(pairs),
        missing=_listed(missing),
        unmatched=_listed(entry.row for entry in new if entry not in taken),
        simulated=bool(old[0].row["simulated"]),
    )


def _unscored(pairs: list[Pair]) -> list[Row]:
    """One row for each point whose accuracy can no longer be judged."""
    lost = {}
    for ours, theirs in pairs:
        if ours.row.get("accuracy_score") is not None and not _scored_alike(ours.row, theirs.row):
            error = f"the candidate has no {ours.row['accuracy_task']} score"
            lost[ours.row["path"]] = ours.row | {"concurrency": None, "status": "unscored", "error": error}
    return list(lost.values())


def _scored_alike(ours: Row, theirs: Row) -> bool:
    return all(ours.get(key) == theirs.get(key) for key in ("accuracy_task", "accuracy_metric"))


def _listed(rows: Iterable[Row]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=[*_LABELS, "status", "error"]).convert_dtypes()


def _differences(pairs: list[Pair]) -> pd.DataFrame:
    names = defaultdict(list)
    one_for_each_load = {(id(ours.settings), id(theirs.settings)): (ours, theirs) for ours, theirs in pairs}
    for ours, theirs in one_for_each_load.values():
        before = ours.settings | provenance_of(ours.row)
        after = theirs.settings | provenance_of(theirs.row)
        complete = ours.row["point_status"] and theirs.row["point_status"]  # otherwise, absent means only unknown
        for key in varying([before, after]):
            if complete or (key in before and key in after):
                names[key, before.get(key), after.get(key)].append(theirs.row["name"])
    lines = [(*difference, list(dict.fromkeys(points))) for difference, points in names.items()]
    return pd.DataFrame(lines, columns=["setting", "baseline", "candidate", "points"])


def _changes(pairs: list[Pair], thresholds: dict[str, float], chosen: bool) -> pd.DataFrame:
    """`chosen` says that the user named the metrics, so that none is replaced or excused."""
    problems = Problems()
    changes = [change for pair in pairs for change in _pair_changes(pair, thresholds, chosen, problems)]
    warn(problems)
    if pairs and chosen and (unknown := set(thresholds) - {change.metric for change in changes}):
        raise UserError(f"no measurement has {' or '.join(sorted(unknown))} in both runs; judge another metric")
    noisy_figures = sum(may_stray(change.error, change.threshold) for change in changes)
    table = pd.DataFrame([change.judged(noisy_figures) for change in changes], columns=[*_LABELS, *_FIGURES])
    return table.astype({"zip_index": "Int64", "concurrency": "Int64"})


def _pair_changes(pair: Pair, thresholds: dict[str, float], chosen: bool, problems: Problems) -> list[_Change]:
    ours = pair[0].row
    theirs = pair[1].row
    before = read_requests(ours, problems)
    after = read_requests(theirs, problems)
    caveats = [theirs["caveat"] or "", ours["caveat"] or ""]
    labels = {key: theirs[key] for key in _LABELS} | {"caveat": max(caveats, key=len) or None}
    # The simulator keeps time only while it has a core. Under the same settings, that is all that can differ.
    starved = any(STARVED in caveat for caveat in caveats) and pair[0].settings == pair[1].settings
    changes = []
    for wanted, threshold in thresholds.items():
        metric = wanted if chosen else _stand_in(wanted, ours, theirs)
        if not metric or not ours.get(metric) or theirs.get(metric) is None:
            continue
        if metric == "accuracy_score" and not _scored_alike(ours, theirs):
            continue
        error = standard_error(before, after, metric)
        margin = max(unseen_error(ours, before, metric), unseen_error(theirs, after, metric))
        if ours["search"] and ours["concurrency"] != theirs["concurrency"]:
            margin += SEARCH_STEP
        changes.append(_Change(labels, metric, ours[metric], theirs[metric], threshold, error, margin, starved))
    if not chosen and any(is_throughput(each.metric) and each.share > each.threshold for each in changes):
        for change in changes:
            change.throughput_rose = True
    return changes


def _stand_in(metric: str, ours: Row, theirs: Row) -> str | None:
    """The nearest metric that both rows have, since other tools leave out GPU counts or medians."""
    if ours["search"] and metric.endswith("_ms"):  # the answers' concurrencies differ, and the limits held for both
        return None
    nearest = (metric, metric.replace("median", "mean"), metric.replace("tput_per_gpu", "output_throughput"))
    return next((name for name in nearest if None not in (ours.get(name), theirs.get(name))), None)

"""The change in one metric between two measurements, and the verdict on it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from srtslurm.results.columns import lower_is_better
from srtslurm.results.details import provenance_of, varying
from srtslurm.results.files import Problems
from srtslurm.results.intervals import (
    FREEDOM,
    interval,
    is_throughput,
    may_stray,
    read_requests,
    standard_error,
    unseen_error,
)
from srtslurm.results.matching import Entry, scored_alike
from srtslurm.results.verdicts import STARVED

THRESHOLD = 0.05
SEARCH_STEP = 0.05  # a search stops this near its limit, so two answers can lie this far apart by chance
# Each metric that is judged by default, and what stands in where a tool leaves out GPU counts or medians.
_DEFAULT_METRICS = (
    ("tput_per_gpu", "output_throughput"),
    ("median_tpot_ms", "mean_tpot_ms"),
    ("median_ttft_ms", "mean_ttft_ms"),
    ("p90_e2e_interactivity",),
    ("accuracy_score",),
)


@dataclass(frozen=True)
class Criteria:
    """What is judged, and how much worse is a regression."""

    threshold: float = THRESHOLD
    chosen: Mapping[str, float] | None = None  # the user's own metrics, to their thresholds

    def columns(self) -> list[str]:
        return list(self.chosen or [name for names in _DEFAULT_METRICS for name in names])

    def shared_by(self, measured: list[Entry]) -> dict[str, float]:
        """The metrics that all of these measurements have, each with its threshold."""
        if self.chosen:
            return {name: share for name, share in self.chosen.items() if all_have(measured, name)}
        metrics = {}
        for names in _DEFAULT_METRICS:
            name = next((name for name in names if all_have(measured, name)), None)
            # Two searches' answers differ in their concurrency, and the limits on latency held for both.
            if name and not (measured[0].row["search"] and name.endswith(("_ms", "interactivity"))):
                metrics[name] = self.threshold
        return metrics


def all_have(measured: list[Entry], metric: str) -> bool:
    """Whether these measurements have a figure that can be held against the first one's."""
    if metric == "accuracy_score" and not all(scored_alike(measured[0].row, other.row) for other in measured):
        return False
    return bool(measured[0].mean(metric)) and all(entry.values(metric) for entry in measured)


@dataclass
class Change:
    metric: str
    baseline: float
    candidate: float
    threshold: float
    error: float = math.nan  # the standard error of the logarithm of their ratio; NaN where it cannot be told
    freedom: int = FREEDOM  # of that estimate
    margin: float = 0  # what that error cannot show, as a share
    starved: bool = False  # the simulator lacked a core, and nothing else differed
    throughput_rose: bool = False
    # Set by `judge`.
    low: float = math.nan
    high: float = math.nan
    verdict: str = ""

    @property
    def share(self) -> float:
        return self.candidate / self.baseline - 1

    def widen(self, error: float, freedom: int = FREEDOM) -> None:
        """Take another estimate of the error, if it is the larger."""
        if math.isfinite(error) and not error <= self.error:
            self.error = error
            self.freedom = freedom

    def decide(self, chances: int) -> None:
        self.low, self.high = interval(self.share, self.error, self.margin, chances, self.freedom)
        if abs(self.share) <= self.threshold:
            self.verdict = "same"
        elif self.low <= 0 <= self.high or self.starved:
            self.verdict = "noise"
        elif (self.share < 0) == lower_is_better(self.metric):
            self.verdict = "better"
        elif self.throughput_rose and "ttft" in self.metric:
            self.verdict = "traded"
        else:
            self.verdict = "regression"


def judge(changes: list[Change]) -> None:
    """Give each change its interval and verdict. The more of them could stray by chance, the wider each interval."""
    chances = sum(may_stray(change.error, change.threshold) for change in changes)
    for change in changes:
        change.decide(chances)


def note_trade(changes: list[Change]) -> None:
    """In a closed loop, a faster decode sends users back to prefill sooner: longer TTFT is the price of a gain."""
    if any(is_throughput(change.metric) and change.share > change.threshold for change in changes):
        for change in changes:
            change.throughput_rose = True


def add_own_noise(changes: Iterable[Change], before: Entry, after: Entry, problems: Problems) -> None:
    """Widen some changes between two measurements by the noise that their requests show."""
    ours = before.row
    theirs = after.row
    our_requests = read_requests(ours, problems)
    their_requests = read_requests(theirs, problems)
    scale = math.sqrt((1 / len(before.valid) + 1 / len(after.valid)) / 2)  # means of repeats are steadier
    # The simulator keeps time only while it has a core. Under the same settings, that is all that can differ.
    starved = any(STARVED in (row["caveat"] or "") for row in before.valid + after.valid)
    for change in changes:
        metric = change.metric
        change.widen(scale * standard_error(our_requests, their_requests, metric))
        change.margin = scale * max(
            unseen_error(ours, our_requests, metric), unseen_error(theirs, their_requests, metric)
        )
        if ours["search"] and ours["concurrency"] != theirs["concurrency"]:
            change.margin += SEARCH_STEP
        change.starved = starved and before.settings == after.settings


Difference = tuple[str, str | None, str | None]  # a setting, and its two values


def differences(before: Entry, after: Entry) -> list[Difference]:
    """The settings, images, versions and drivers in which two measurements differ."""
    ours = before.settings | provenance_of(before.row)
    theirs = after.settings | provenance_of(after.row)
    if ours == theirs:
        return []
    complete = "benchmark.type" in ours and "benchmark.type" in theirs  # otherwise, absent means only unknown
    keys = [key for key in varying([ours, theirs]) if complete or (key in ours and key in theirs)]
    return [(key, ours.get(key), theirs.get(key)) for key in keys]

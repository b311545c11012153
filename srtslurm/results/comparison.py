"""Two runs, measurement by measurement: what changed, by how much, and whether that is a regression."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from srtslurm.errors import UserError
from srtslurm.results.details import provenance_of, settings_of, varying
from srtslurm.results.files import Problems, Row
from srtslurm.results.frame import STARVED
from srtslurm.results.intervals import interval, is_throughput, may_stray, read_requests, standard_error, unseen_error
from srtslurm.results.load import Source, as_frame, records, warn
from srtslurm.results.select import check_metric, lower_is_better

THRESHOLD = 0.05
SEARCH_STEP = 0.05  # a search stops this near its limit, so two answers can lie this far apart by chance
METRICS = ("tput_per_gpu", "median_tpot_ms", "median_ttft_ms", "accuracy_score")
# Two rows are the same measurement if they agree on all of these that both know.
_SHAPE = ("topology", "total_gpus", "decode_gpus", "benchmark", "isl", "osl", "request_rate", "prefix_ratio")
_KEYS = ["group", "zip_index", "concurrency", "name", "topology", "benchmark", "evaluation", "prefix_ratio", "caveat"]
_CHANGE = ["metric", "baseline", "candidate", "change", "low", "high", "verdict"]

Pair = tuple[Row, Row]
Settings = dict[tuple[str, ...], dict[str, str]]  # by point and benchmark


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


def compare(
    baseline: Source, candidate: Source, threshold: float = THRESHOLD, metrics: Mapping[str, float] | None = None
) -> Comparison:
    """Judge a candidate against a baseline. `metrics` maps the metrics to judge to their own thresholds, as shares."""
    frames = as_frame(baseline), as_frame(candidate)
    for metric in metrics or ():
        check_metric(frames[0], metric)
    old, new = (_comparable(frame) for frame in frames)
    if len({row["simulated"] for row in old + new if row["status"] == "ok"}) > 1:
        raise UserError("some of these results are simulated and some are real; compare like with like")
    if not (old := [row for row in old if row["status"] == "ok"]):
        raise UserError("the baseline has no valid measurement to compare with; `srtslurm results` shows why")
    settings = {key: settings_of(row) for key, row in {_point(row): row for row in old + new}.items()}
    partner = _match(old, new, settings)
    pairs = [(old[ours], new[theirs]) for ours, theirs in sorted(partner.items()) if new[theirs]["status"] == "ok"]
    missing = [row | _absence(new[partner[index]] if index in partner else None) for index, row in enumerate(old)]
    taken = set(partner.values())
    missing += [] if metrics else _unscored(pairs)
    return Comparison(
        changes=_changes(pairs, settings, dict(metrics or dict.fromkeys(METRICS, threshold)), chosen=bool(metrics)),
        differences=_differences(pairs, settings),
        missing=_listed(row for row in missing if row["status"] != "ok"),
        unmatched=_listed(row for index, row in enumerate(new) if index not in taken),
        simulated=bool(old[0]["simulated"]),
    )


def _comparable(frame: pd.DataFrame) -> list[Row]:
    """Two searches probe different concurrencies, so each is stood for by its answer, or by its lack of one."""
    rows = records(frame)
    for row in rows:
        if row["status"] == "ok" and (row["profiled"] or row["accuracy_error"]):
            row |= {"status": "profiled" if row["profiled"] else "inaccurate", "error": row["accuracy_error"]}
    answered = {_point(row) for row in rows if row["answer"]}
    failed = {"status": "no answer", "error": "no concurrency met the limits"}
    unanswered = [row for row in rows if row["search"] and _point(row) not in answered]
    # A search that has not ended has a row without a concurrency, which comes last and says why.
    searches = {_point(row): row | failed if row["concurrency"] else row for row in unanswered}
    return [row for row in rows if row["answer"] or not row["search"]] + list(searches.values())


def _absence(partner: Row | None) -> Row:
    if partner is None:
        return {"status": "absent", "error": "the candidate has no such deployment and load"}
    return {"status": partner["status"], "error": partner["error"]}


def _unscored(pairs: list[Pair]) -> list[Row]:
    """One entry for each point whose accuracy can no longer be judged."""
    lost = {
        ours["path"]: ours
        for ours, theirs in pairs
        if ours.get("accuracy_score") is not None and not _scored_alike(ours, theirs)
    }
    return [
        row | {"concurrency": None, "status": "unscored", "error": f"the candidate has no {row['accuracy_task']} score"}
        for row in lost.values()
    ]


def _scored_alike(ours: Row, theirs: Row) -> bool:
    return all(ours.get(key) == theirs.get(key) for key in ("accuracy_task", "accuracy_metric"))


def _listed(rows: Iterable[Row]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=[*_KEYS, "status", "error"]).convert_dtypes()


def _point(row: Row) -> tuple[str, ...]:
    return row["path"], row["name"], row["load_id"] or row["benchmark"]


def _match(old: list[Row], new: list[Row], settings: Settings) -> dict[int, int]:
    """Pair rows of one shape and concurrency. Where several share those, the fewest differing settings decide."""
    shape = [key for key in _SHAPE if all(row[key] is not None for row in old + new)]
    swept = [key for side in (old, new) for key in varying([settings[point] for point in set(map(_point, side))])]
    items = {point: set(each.items()) for point, each in settings.items()}
    partner: dict[int, int] = {}
    taken: set[int] = set()

    def bucket(row: Row, labels: list[str], keys: list[str]) -> tuple[object, ...]:
        concurrency = None if row["search"] else row["concurrency"]
        return concurrency, *(row[key] for key in labels), *(settings[_point(row)].get(key) for key in keys)

    def distance(ours: Row, theirs: Row) -> tuple[int, bool, bool]:
        return (
            len(items[_point(ours)] ^ items[_point(theirs)]),
            ours["name"] != theirs["name"],
            theirs["status"] != "ok",
        )

    # The stricter passes pair most rows, without holding each against every other.
    for labels, keys in (([*shape, "name"], swept), (shape, swept), (shape, [])):
        free = defaultdict(list)
        for index, row in enumerate(new):
            if index not in taken:
                free[bucket(row, labels, keys)].append(index)
        options = [
            (distance(row, new[theirs]), ours, theirs)
            for ours, row in enumerate(old)
            if ours not in partner
            for theirs in free[bucket(row, labels, keys)]
            if _alike(row, new[theirs])
        ]
        for _, ours, theirs in sorted(options):
            if ours not in partner and theirs not in taken:
                partner[ours] = theirs
                taken.add(theirs)
    return partner


def _alike(ours: Row, theirs: Row) -> bool:
    if any(None not in (ours[key], theirs[key]) and ours[key] != theirs[key] for key in _SHAPE):
        return False
    # A bare client file does not say what lengths were asked for, but its means give a different load away.
    means = [(ours[key], theirs[key]) for key in ("mean_isl", "mean_osl") if None in (ours["isl"], theirs["isl"])]
    return all(max(pair) < 1.3 * min(pair) for pair in means if all(pair))


def _differences(pairs: list[Pair], settings: Settings) -> pd.DataFrame:
    points = defaultdict(list)
    for ours, theirs in {(_point(ours), _point(theirs)): (ours, theirs) for ours, theirs in pairs}.values():
        before, after = (settings[_point(row)] | provenance_of(row) for row in (ours, theirs))
        complete = ours["point_status"] and theirs["point_status"]  # otherwise, absent means only unknown
        for key in varying([before, after]):
            if complete or (key in before and key in after):
                points[key, before.get(key), after.get(key)].append(theirs["name"])
    lines = [(*difference, list(dict.fromkeys(names))) for difference, names in points.items()]
    return pd.DataFrame(lines, columns=["setting", "baseline", "candidate", "points"])


def _changes(pairs: list[Pair], settings: Settings, thresholds: dict[str, float], chosen: bool) -> pd.DataFrame:
    problems = Problems()
    lines: list[Row] = []
    for ours, theirs in pairs:
        found = _figures(ours, theirs, thresholds, chosen, problems)
        # In a closed loop, a faster decode sends users back to prefill sooner: longer TTFT is the price of a gain.
        gained = any(is_throughput(line["metric"]) and line["change"] > line["threshold"] for line in found)
        # The simulator keeps time only while it has a core. Under the same settings, that is all that can differ.
        caveat = max(theirs["caveat"] or "", ours["caveat"] or "", key=len) or None
        starved = (
            STARVED in f"{ours['caveat']} {theirs['caveat']}" and settings[_point(ours)] == settings[_point(theirs)]
        )
        labels = {key: theirs[key] for key in _KEYS} | {"caveat": caveat}
        lines += [labels | {"traded": gained and not chosen, "starved": starved} | line for line in found]
    warn(problems)
    if pairs and chosen and (unknown := set(thresholds) - {line["metric"] for line in lines}):
        raise UserError(f"no measurement has {' or '.join(sorted(unknown))} in both runs; judge another metric")
    figures = sum(may_stray(line["error"], line["threshold"]) for line in lines)
    for line in lines:
        line["low"], line["high"] = interval(line["change"], line["error"], line["margin"], figures)
        line["verdict"] = _verdict(line)
    return pd.DataFrame(lines, columns=[*_KEYS, *_CHANGE]).astype({"zip_index": "Int64", "concurrency": "Int64"})


def _figures(
    ours: Row, theirs: Row, thresholds: dict[str, float], chosen: bool, problems: Problems
) -> list[Row]:
    before, after = read_requests(ours, problems), read_requests(theirs, problems)
    lines = []
    for wanted, threshold in thresholds.items():
        metric = wanted if chosen else _stand_in(wanted, ours, theirs)
        if metric == "accuracy_score" and not _scored_alike(ours, theirs):
            continue
        if metric and ours.get(metric) and theirs.get(metric) is not None:
            line = {"metric": metric, "baseline": ours[metric], "candidate": theirs[metric], "threshold": threshold}
            line |= {"change": theirs[metric] / ours[metric] - 1, "error": standard_error(before, after, metric)}
            margin = max(unseen_error(ours, before, metric), unseen_error(theirs, after, metric))
            moved = ours["search"] and ours["concurrency"] != theirs["concurrency"]
            lines.append(line | {"margin": margin + (SEARCH_STEP if moved else 0)})
    return lines


def _stand_in(metric: str, ours: Row, theirs: Row) -> str | None:
    """The nearest metric that both rows have, since other tools leave out GPU counts or medians."""
    if ours["search"] and metric.endswith("_ms"):  # the answers' concurrencies differ, and the limits held for both
        return None
    nearest = (metric, metric.replace("median", "mean"), metric.replace("tput_per_gpu", "output_throughput"))
    return next((name for name in nearest if None not in (ours.get(name), theirs.get(name))), None)


def _verdict(line: Row) -> str:
    if abs(line["change"]) <= line["threshold"]:
        return "same"
    if line["low"] <= 0 <= line["high"] or line["starved"]:
        return "noise"
    if (line["change"] < 0) == lower_is_better(line["metric"]):
        return "better"
    return "traded" if line["traded"] and "ttft" in line["metric"] else "regression"

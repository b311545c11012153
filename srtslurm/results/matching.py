"""Which measurement of one run is which of another."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

import pandas as pd

from srtslurm.results import traffic
from srtslurm.results.details import settings_of, varying
from srtslurm.results.files import Row
from srtslurm.results.load import flat, records

# Two rows are the same measurement if they agree on all of these that both know, and on their traffic.
_SHAPE = ("topology", "total_gpus", "decode_gpus", "benchmark", "isl", "osl", "dataset", "request_rate", "prefix_ratio")
_SIMILAR_LENGTHS = 1.3
# A row of every column would take ten times the memory.
_READ = """group zip_index concurrency run name point path result_file status point_status error caveat simulated
profiled search answer evaluation external unverified agentic deployment_id load_id traffic model image precision
gpu_type backend frontend spec_decoding sent_isl sent_osl mean_isl mean_osl accuracy_error accuracy_task accuracy_metric
loop_lag_mean_ms loop_lag_p99_ms median_e2el_ms median_tpot_ms duration_s export_file"""


@dataclass(eq=False)
class Entry:
    """A measurement as it is compared, with all its repeats."""

    settings: dict[str, str]  # of its servers and its load
    valid: list[Row] = field(default_factory=list)
    invalid: list[Row] = field(default_factory=list)

    @property
    def row(self) -> Row:
        """The repeat whose labels stand for all."""
        return (self.valid or self.invalid)[-1]

    def values(self, metric: str) -> list[float]:
        rows = self.valid
        if metric == "accuracy_score":
            rows = [row for row in rows if scored_alike(row, self.row)]
        return [row[metric] for row in rows if row.get(metric) is not None]

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return fmean(values) if values else None


def scored_alike(ours: Row, theirs: Row) -> bool:
    return all(ours.get(key) == theirs.get(key) for key in ("accuracy_task", "accuracy_metric"))


def pooled(parts: list[Entry]) -> Entry:
    """Several runs' entries as one, under the settings of the last."""
    if len(parts) == 1:
        return parts[0]
    return Entry(parts[-1].settings, [row for part in parts for row in part.valid])


def entries(frame: pd.DataFrame, metrics: Iterable[str]) -> list[Entry]:
    """The frame's measurements. Rows of one deployment, load and concurrency are repeats, whatever their names."""
    table = flat(frame)
    names = [name for name in dict.fromkeys([*_READ.split(), *_SHAPE, *metrics]) if name in table]
    by_load: defaultdict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in records(table.loc[table["isolated"].isna(), names]):
        if row["status"] == "ok" and row["profiled"]:
            row["status"] = "profiled"
        elif row["status"] == "ok" and row["accuracy_error"]:
            row.update(status="inaccurate", error=row["accuracy_error"])
        by_load[row["run"], row["path"], row["point"], row["load_id"], row["traffic"]].append(row)
    found: dict[tuple[object, ...], Entry] = {}
    for rows in by_load.values():
        settings = settings_of(rows[0])
        seen: Counter[tuple[object, ...]] = Counter()
        for row in _standing_for(rows):
            identity = _identity(row)
            seen[identity] += 1  # a user's command may measure one concurrency under several loads of its own
            entry = found.setdefault((*identity, seen[identity]), Entry(settings))
            (entry.valid if row["status"] == "ok" else entry.invalid).append(row)
    return list(found.values())


def _standing_for(rows: list[Row]) -> list[Row]:
    """Two searches probe different concurrencies, so each is stood for by its answer, or by its lack of one."""
    listed = [row for row in rows if not row["search"]]
    probes = [row for row in rows if row["search"]]
    for row in probes:
        if row["answer"] or row["concurrency"] is None:  # the latter says why the search has not ended
            return [*listed, row]
    if probes:
        listed.append(probes[-1] | {"status": "no answer", "error": "no concurrency met the limits"})
    return listed


def _identity(row: Row) -> tuple[object, ...]:
    if row["deployment_id"] is None:  # nothing says that another tool's results are repeats
        return (id(row),)
    concurrency = None if row["search"] else row["concurrency"]
    return row["deployment_id"], row["load_id"], concurrency, row["traffic"], row["topology"], row["image"]


def match(old: list[Entry], new: list[Entry]) -> dict[Entry, Entry]:
    """Pair entries of one shape and concurrency. Where several share those, the fewest differing settings decide."""
    shape = _known_shape(old + new)
    swept = _swept(old) + _swept(new)
    partners: dict[Entry, Entry] = {}
    # The stricter passes pair most entries, without holding each against every other.
    for columns, settings in (([*shape, "name"], swept), (shape, swept), (shape, [])):
        taken = set(partners.values())
        free = _buckets([entry for entry in new if entry not in taken], columns, settings)
        options = [
            (ours, theirs)
            for ours in old
            if ours not in partners
            for theirs in free[_bucket(ours, columns, settings)]
            if _alike(ours.row, theirs.row)
        ]
        for ours, theirs in sorted(options, key=_distance):
            if ours not in partners and theirs not in taken:
                partners[ours] = theirs
                taken.add(theirs)
    return partners


def nearest(wanting: list[Entry], offered: list[Entry]) -> dict[Entry, Entry]:
    """For each entry that can have one, the likest of those offered, which several may share."""
    if not wanting:
        return {}
    shape = _known_shape(wanting + offered)
    buckets = _buckets(offered, shape, [])
    found = {}
    for entry in wanting:
        options = [(entry, other) for other in buckets[_bucket(entry, shape, [])] if _alike(entry.row, other.row)]
        if options:
            found[entry] = min(options, key=_distance)[1]
    return found


def _known_shape(everyone: list[Entry]) -> list[str]:
    rows = [entry.row for entry in everyone]
    return [key for key in _SHAPE if all(row[key] is not None for row in rows)]


def _swept(side: list[Entry]) -> list[str]:
    return varying(list({id(entry.settings): entry.settings for entry in side}.values()))


def _buckets(side: list[Entry], columns: list[str], settings: list[str]) -> dict[tuple[object, ...], list[Entry]]:
    buckets = defaultdict(list)
    for entry in side:
        buckets[_bucket(entry, columns, settings)].append(entry)
    return buckets


def _bucket(entry: Entry, columns: list[str], settings: list[str]) -> tuple[object, ...]:
    row = entry.row
    concurrency = None if row["search"] else row["concurrency"]
    return concurrency, *map(row.get, columns), *map(entry.settings.get, settings)


def _distance(pair: tuple[Entry, Entry]) -> tuple[int, bool, bool, bool]:
    ours, theirs = pair
    differing = 0 if ours.settings == theirs.settings else len(ours.settings.items() ^ theirs.settings.items())
    other_deployment = ours.row["deployment_id"] != theirs.row["deployment_id"]  # all that an export can tell
    return differing, other_deployment, ours.row["name"] != theirs.row["name"], not (ours.valid and theirs.valid)


def _alike(ours: Row, theirs: Row) -> bool:
    if any(ours[key] != theirs[key] and None not in (ours[key], theirs[key]) for key in _SHAPE):
        return False
    if ours["result_file"] and theirs["result_file"] and bool(ours.get("agentic")) != bool(theirs.get("agentic")):
        return False  # one has lengths and the other a benchmark's name, so no label above tells them apart
    if ours["traffic"] != theirs["traffic"]:
        known = traffic.decode(theirs["traffic"])
        if any(known.get(name, value) != value for name, value in traffic.decode(ours["traffic"]).items()):
            return False
    if None not in (ours["isl"], theirs["isl"]) or ours["dataset"] or ours.get("agentic"):
        return True
    # A bare client file does not say what lengths were asked for, but its means give a different load away.
    means = [(ours[key], theirs[key]) for key in ("mean_isl", "mean_osl")]
    return all(max(pair) < _SIMILAR_LENGTHS * min(pair) for pair in means if all(pair))

"""Which measurement of one run is which of another."""

from collections import defaultdict
from dataclasses import dataclass

import pandas as pd

from srtslurm.results.details import settings_of, varying
from srtslurm.results.files import Row
from srtslurm.results.load import records

# Two rows are the same measurement if they agree on all of these that both know.
_SHAPE = ("topology", "total_gpus", "decode_gpus", "benchmark", "isl", "osl", "request_rate", "prefix_ratio")
_SIMILAR_LENGTHS = 1.3


@dataclass(frozen=True, eq=False)
class Entry:
    """A measurement as it is compared."""

    row: Row
    settings: dict[str, str]  # of its servers and its load

    @property
    def ok(self) -> bool:
        return bool(self.row["status"] == "ok")


def entries(frame: pd.DataFrame) -> list[Entry]:
    """Two searches probe different concurrencies, so each is stood for by its answer, or by its lack of one."""
    by_load: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in records(frame):
        if row["status"] == "ok" and row["profiled"]:
            row["status"] = "profiled"
        elif row["status"] == "ok" and row["accuracy_error"]:
            row.update(status="inaccurate", error=row["accuracy_error"])
        by_load[row["path"], row["name"], row["load_id"] or row["benchmark"]].append(row)
    found = []
    for rows in by_load.values():
        settings = settings_of(rows[0])
        found += [Entry(row, settings) for row in rows if not row["search"]]
        if probes := [row for row in rows if row["search"]]:
            found.append(Entry(_answer(probes), settings))
    return found


def _answer(probes: list[Row]) -> Row:
    for row in probes:
        if row["answer"] or row["concurrency"] is None:  # the latter says why the search has not ended
            return row
    return probes[-1] | {"status": "no answer", "error": "no concurrency met the limits"}


def match(old: list[Entry], new: list[Entry]) -> dict[Entry, Entry]:
    """Pair entries of one shape and concurrency. Where several share those, the fewest differing settings decide."""
    shape = [key for key in _SHAPE if all(entry.row[key] is not None for entry in old + new)]
    swept = _swept(old) + _swept(new)
    partners: dict[Entry, Entry] = {}
    # The stricter passes pair most entries, without holding each against every other.
    for columns, settings in (([*shape, "name"], swept), (shape, swept), (shape, [])):
        taken = set(partners.values())
        free = defaultdict(list)
        for entry in new:
            if entry not in taken:
                free[_bucket(entry, columns, settings)].append(entry)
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


def _swept(side: list[Entry]) -> list[str]:
    return varying(list({id(entry.settings): entry.settings for entry in side}.values()))


def _bucket(entry: Entry, columns: list[str], settings: list[str]) -> tuple[object, ...]:
    concurrency = None if entry.row["search"] else entry.row["concurrency"]
    return concurrency, *(entry.row[key] for key in columns), *(entry.settings.get(key) for key in settings)


def _distance(pair: tuple[Entry, Entry]) -> tuple[int, bool, bool]:
    ours, theirs = pair
    return len(ours.settings.items() ^ theirs.settings.items()), ours.row["name"] != theirs.row["name"], not theirs.ok


def _alike(ours: Row, theirs: Row) -> bool:
    if any(None not in (ours[key], theirs[key]) and ours[key] != theirs[key] for key in _SHAPE):
        return False
    if None not in (ours["isl"], theirs["isl"]):
        return True
    # A bare client file does not say what lengths were asked for, but its means give a different load away.
    means = [(ours[key], theirs[key]) for key in ("mean_isl", "mean_osl")]
    return all(max(pair) < _SIMILAR_LENGTHS * min(pair) for pair in means if all(pair))

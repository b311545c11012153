"""The page's points, which are what its reader selects among, and the one name that each has everywhere."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from srtslurm.report import words
from srtslurm.results.files import Row, as_text
from srtslurm.results.load import records, runs_in_order

NAME_ROOM = 28  # characters
_LABELS = ["topology", "group", "model", "image", "precision", "gpu_type", "backend", "frontend", "job_id", "tags"]
# Settings that have columns of these names, rather than a place among a frame's other settings.
_LABELLED_SETTINGS = ["model", "image", "precision", "gpu_type", "backend", "frontend", "spec_decoding"]


class Points:
    """A point is a place in one run's sweep, with all its repeats. Of another tool's results, it is a named source."""

    def __init__(self, table: pd.DataFrame) -> None:
        """`table` is a frame of results with its index as columns."""
        runs = runs_in_order(table)
        self.run_titles = dict(zip(runs, shorten(runs), strict=True))
        keys = _keys(table)
        order = np.argsort(pd.Categorical(table["run"], runs).codes, kind="stable")
        firsts = order[~keys.take(order).duplicated().to_numpy()]
        self.first_rows = table.take(firsts).reset_index(drop=True)
        self._index = pd.MultiIndex.from_frame(keys.take(firsts))
        places = zip(*(self.first_rows[name].tolist() for name in ("run", "group", "zip_index")), strict=True)
        self._by_place: dict[tuple[str, str, int], int] = {}
        self._by_name: dict[tuple[str, str, int, str], int] = {}
        for number, (place, name) in enumerate(zip(places, self.first_rows["name"].tolist(), strict=True)):
            self._by_place.setdefault(place, number)
            self._by_name.setdefault((*place, name), number)

    def numbers(self, table: pd.DataFrame) -> np.ndarray:
        """The point of each row of a frame of results."""
        return self._index.get_indexer(pd.MultiIndex.from_frame(_keys(table)))

    def find(self, row: Row) -> int | None:
        """The point of anything that has a run, a group, a zip index and a name."""
        place = row["run"], row["group"], row["zip_index"]
        return self._by_name.get((*place, row["name"]), self._by_place.get(place))

    def labels(self) -> pd.DataFrame:
        first = self.first_rows
        titles = pd.Series([words.point_title(row) for row in records(first[words.TITLE_COLUMNS])])
        distinct = titles.unique().tolist()
        ours = first["point_status"].notna()
        return first[[*_LABELS, "recipe"]].assign(
            run=first["run"].map(self.run_titles),
            title=titles.map(dict(zip(distinct, shorten(distinct), strict=True)))
            + np.where(first["replaced"], " (replaced)", ""),
            full_name=first["run"] + " · " + first["name"].fillna(""),
            position=("[" + first["zip_index"].astype("string") + "]").where(ours),
        )

    def settings(self, names: Sequence[str]) -> pd.DataFrame:
        """Each point's value of these settings and of the labels that are settings too, as text."""
        known = [name for name in (*_LABELLED_SETTINGS, *names) if name in self.first_rows]
        return pd.DataFrame({name: _as_texts(self.first_rows[name]) for name in known})


def shorten(names: Sequence[str]) -> list[str]:
    """Long names with an ellipsis for the words that all of them share, so that what tells them apart stays."""
    if len(names) < 2 or max(map(len, names)) <= NAME_ROOM:
        return list(names)
    split = [re.findall(r"[^\W_]+(?:\.\d+)?[\W_]*|[\W_]+", name) for name in names]
    shared = set.intersection(*map(set, split))
    short = []
    for parts in split:
        text = "".join("…" if part in shared else part for part in parts)
        short.append(re.sub(r"[-_ /]?…+", "…", text))
    if len(set(short)) < len(names) or not all(re.search(r"[^\W\d]", name) for name in short):
        return _keeping_a_word(split, shared, names)
    return short


def _keeping_a_word(split: list[list[str]], shared: set[str], names: Sequence[str]) -> list[str]:
    """For names that differ only in numbers: the stretch in which they differ, with the two words before it."""
    start = max(0, min(_shared_run(parts, shared) for parts in split) - 2)
    tail = min(_shared_run(parts[::-1], shared) for parts in split)
    short = []
    for parts in split:
        kept = "".join(parts[start : len(parts) - tail])
        if tail:
            kept = kept.rstrip("-_ /") + "…"
        short.append(f"…{kept}" if start else kept)
    return short if len(set(short)) == len(names) else list(names)


def _shared_run(parts: list[str], shared: set[str]) -> int:
    """How many of a name's first words all the names have."""
    return next((number for number, part in enumerate(parts) if part not in shared), len(parts))


def _keys(table: pd.DataFrame) -> pd.DataFrame:
    foreign = table["point_status"].isna()
    keys = table[["run", "group", "zip_index"]].copy()
    for name in ("name", "topology", "gpu_type", "precision"):
        keys[name] = table[name].where(foreign).fillna("")
    keys["replaced"] = table["deployment_id"].where(table["replaced"]).fillna("")
    return keys


def _as_texts(values: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(values)
    texts = pd.array([*(as_text(value) for value in distinct.tolist()), None], dtype="string")
    return pd.Series(texts.take(codes))

"""Results as a frame, and the ways into and out of one."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from srtslurm.errors import UserError
from srtslurm.results.files import Problems, Row, Scope
from srtslurm.results.finder import Finder
from srtslurm.results.frame import to_frame

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Source = Paths | pd.DataFrame  # a frame is one from load_results, or any selection of its rows


class ResultsWarning(UserWarning):
    """A file could not be read. The others were."""


def load_results(paths: Paths, *more: PathLike, replaced: bool = False) -> pd.DataFrame:
    """A row for every planned measurement, indexed by (group, zip_index, concurrency).

    Each path is a run directory, one point's folder, another tool's results, or a folder holding any of those.
    The `run` column tells several apart. A bad file is named in a warning and in `frame.attrs["problems"]`.
    `replaced` adds the measurements that a run's newest sweep no longer has.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    return read_frame([*listed, *more], Scope(replaced))


def read_frame(paths: Iterable[PathLike], scope: Scope) -> pd.DataFrame:
    finder = Finder(scope)
    for path in paths:
        finder.add(Path(path).expanduser())
    if not finder.runs:
        raise UserError("\n".join(finder.problems) or "no path was given")
    names = _short_names(list(finder.runs))
    for name, found in zip(names, finder.runs.values(), strict=True):
        for labels in found:
            labels["run"] = name
    finder.runs.clear()
    frame = to_frame(finder.table, names, finder.problems)
    warn(finder.problems)
    return frame


def _short_names(paths: list[str]) -> list[str]:
    """As few trailing folders as tell the paths apart."""
    parts = [Path(path).parts for path in paths]
    for depth in range(1, max(map(len, parts))):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return paths


def as_frame(source: Source) -> pd.DataFrame:
    return source if isinstance(source, pd.DataFrame) else load_results(source)


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with its index as columns, whether or not the caller has already made it so."""
    if frame.index.names == [None] and frame.index.equals(pd.RangeIndex(len(frame))):
        return frame
    return frame.reset_index(drop=frame.index.names == [None] or frame.index.names[0] in frame.columns)


def runs_in_order(frame: pd.DataFrame) -> list[str]:
    """The frame's runs by the time of their submission, or else of their first measurement, or else as given."""
    given = {name: number for number, name in enumerate(frame.attrs.get("runs", ()))}
    times = frame.groupby("run", sort=False).agg(submitted=("submitted", "first"), began=("start_time", "min"))
    times["submitted"] = pd.to_datetime(times["submitted"], utc=True, errors="coerce", format="ISO8601")
    times["given"] = [given.get(name, len(given)) for name in times.index]
    return list(times.sort_values([str(name) for name in times if times[name].notna().all()], kind="stable").index)


def records(frame: pd.DataFrame) -> list[Row]:
    """The rows as plain dictionaries, with None for whatever is missing."""
    table = flat(frame)
    names = list(map(str, table))
    if table.empty:
        return []
    columns = [_plain_values(values) for _, values in table.items()]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _plain_values(column: pd.Series) -> list[object]:
    values = np.array(column.array, dtype=object)
    values[pd.isna(column.array)] = None
    return list(values)


def warn(problems: Problems) -> None:
    for problem in dict.fromkeys(problems):
        warnings.warn(problem, ResultsWarning, stacklevel=4)

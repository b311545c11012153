"""Find the results under some paths, and load them into frames."""

import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from srtslurm.errors import UserError
from srtslurm.results import foreign, runs
from srtslurm.results.accuracy import accuracy_labels
from srtslurm.results.files import RowGroup, Problems, Row
from srtslurm.results.frame import INDEX, to_frame
from srtslurm.results.samples import PointSamples
from srtslurm.rundir.layout import PointDir, RunDir
from srtslurm.rundir.measurement import ACCURACY_REPORT
from srtslurm.rundir.runs import is_run, read_run

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Source = Paths | pd.DataFrame  # a frame is one from load_results, or any selection of its rows


class ResultsWarning(UserWarning):
    """A file could not be read. The others were."""


def load_results(paths: Paths, *more: PathLike) -> pd.DataFrame:
    """A row for every planned measurement, indexed by (group, zip_index, concurrency).

    Each path is a run directory, one point's folder, another tool's results, or a folder holding any of those.
    The `run` column tells several apart. A bad file is named in a warning and in `frame.attrs["problems"]`.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    finder = _Finder()
    for path in [*listed, *more]:
        finder.add(Path(path).expanduser())
    if not finder.runs:
        raise UserError("\n".join(finder.problems) or "no path was given")
    for name, points in zip(_short_names(list(finder.runs)), finder.runs.values(), strict=True):
        for point in points:
            point.labels["run"] = name
    frame = to_frame([point for points in finder.runs.values() for point in points], finder.problems)
    warn(finder.problems)
    return frame


def as_frame(source: Source) -> pd.DataFrame:
    return source if isinstance(source, pd.DataFrame) else load_results(source)


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """With the index as columns, whether or not the caller has already made it so."""
    return frame.reset_index(drop=frame.index.names == [None] or frame.index.names[0] in frame.columns)


def records(frame: pd.DataFrame) -> list[Row]:
    """Rows as plain dictionaries, with None for whatever is missing."""
    table = flat(frame)
    columns = [table[name].to_numpy(dtype=object, na_value=None).tolist() for name in table]  # type: ignore[call-overload]
    return [dict(zip(map(str, table), values, strict=True)) for values in zip(*columns, strict=True)]


def warn(problems: Problems) -> None:
    for problem in problems:
        warnings.warn(problem, ResultsWarning, stacklevel=3)


def _short_names(paths: list[str]) -> list[str]:
    """As few trailing folders as tell the paths apart."""
    parts = [Path(path).parts for path in paths]
    for depth in range(1, max(map(len, parts))):
        names = ["/".join(each[-depth:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return paths


class _Finder:
    """Walks the paths. What two of them both lead to, as a job's link and its run do, is read once."""

    def __init__(self) -> None:
        self.runs: dict[str, list[RowGroup]] = {}
        self.problems = Problems()
        self.seen: set[str] = set()
        self.found = 0
        self.reports: defaultdict[str, list[str]] = defaultdict(list)  # of accuracy, by srtctl job

    def add(self, given: Path) -> None:
        if not given.exists():
            raise UserError(f"{given}: no such file or folder; give a run directory or a folder of results")
        path, before = given.resolve(), (self.found, len(self.problems))
        if point := next((folder for folder in (path, *path.parents[:4]) if _is_point(folder)), None):
            self._add_point(point, only=str(path) if point / "logs" in path.parents else None)
        elif path.is_dir() or (path.name == "run.json" and _is_run(path.parent)):
            folder = path if path.is_dir() else path.parent
            self._add_folder(str(folder), str(folder), self._job_above(folder))
        else:
            self._add_files(str(path.parent), str(path.parent), [path.name], self._job_above(path))
        if before == (self.found, len(self.problems)) and str(path) not in self.seen:
            self.problems.append(f"{given}: no results here; give a run directory or a folder of results")

    def _keep(self, run: str, points: list[RowGroup]) -> None:
        self.found += len(points)
        if points:
            self.runs.setdefault(run, []).extend(points)

    def _first_visit(self, path: str) -> bool:
        first = path not in self.seen
        self.found += not first
        self.seen.add(path)
        return first

    def _add_point(self, folder: Path, only: str | None = None) -> None:
        if not self._first_visit(only or str(folder)):
            return
        source = folder.parent.parent
        if _is_run(source):
            groups = runs.run_rows(read_run(RunDir(source)), [folder.name], self.problems)
        else:
            source = folder
            groups = runs.copied_point_rows(PointDir(folder), self.problems)
        if only:
            for group in groups:
                group.rows = [row for row in group.rows if f"{row.get('result_file')}/".startswith(f"{only}/")]
        self._keep(str(source), [group for group in groups if group.rows])

    def _add_folder(self, root: str, folder: str, job: Row) -> None:
        if _is_point(folder):
            self._add_point(Path(folder))
        elif _is_run(folder):
            run = read_run(RunDir(Path(folder)))
            names = [name for name in runs.point_names(run) if self._first_visit(f"{folder}/points/{name}")]
            self._keep(folder, runs.run_rows(run, names, self.problems))
        elif self._first_visit(f"{folder}/"):
            with self.problems.reading(folder):
                self._add_other(root, folder, job)

    def _add_other(self, root: str, folder: str, job: Row) -> None:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(".")]
        names = [entry.name for entry in entries if not entry.is_dir()]
        own, start = foreign.job_labels(folder, names, self.problems), len(self.runs.get(root, ()))
        job = own or job
        self._add_files(root, folder, foreign.result_files(folder, names, logs=bool(job)), job)
        if job and ACCURACY_REPORT in names:
            self.reports[job["path"]].append(f"{folder}/{ACCURACY_REPORT}")
        for entry in sorted((entry for entry in entries if entry.is_dir()), key=lambda entry: entry.name):
            # A link is followed to a point or a run, but not off into whatever else it might lead to.
            if not entry.is_symlink():
                self._add_folder(root, entry.path, job)
            elif _is_point(entry.path) or _is_run(entry.path):
                self._add_folder(root, os.path.realpath(entry.path), job)
        if own:
            job |= accuracy_labels(self.reports[folder], self.problems)
            self._keep(root, foreign.finish_job(job, self.runs.get(root, [])[start:]))

    def _add_files(self, run: str, folder: str, names: list[str], job: Row) -> None:
        fresh = [name for name in names if self._first_visit(f"{folder}/{name}")]
        self._keep(run, foreign.read_files(folder, fresh, job, self.problems))

    def _job_above(self, path: Path) -> Row:
        """The srtctl job that a path lies in, as <job>/logs/<results>/<file> does."""
        for folder in path.parents[:3]:
            if (folder / "logs").is_dir() and os.access(folder, os.R_OK):
                return foreign.job_labels(str(folder), [entry.name for entry in folder.iterdir()], Problems())
        return {}


def _is_point(folder: PathLike) -> bool:
    return PointDir(Path(folder)).facts.exists()


def _is_run(folder: PathLike) -> bool:
    return is_run(RunDir(Path(folder)))


def requests_file(result_file: str | None) -> Path | None:
    """The per-request records beside a measurement, if its client wrote any."""
    if result_file is None:
        return None
    result = Path(result_file)
    path = result.with_name(result.stem.replace("results_", "requests_", 1) + ".parquet")
    return path if path.exists() else None


def read_table(path: Path) -> pa.Table:
    """pandas.read_parquet spends several times as long on each small file."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


_KEYS = [*INDEX, "run", "name", "benchmark", "prefix_ratio", "repeat", "measurement_id", "status", "simulated"]
_REQUESTS = pa.schema(
    dict.fromkeys(("start_s", "ttft_ms", "tpot_ms", "e2el_ms"), pa.float64())
    | {"input_tokens": pa.int64(), "output_tokens": pa.int64(), "error": pa.string()}
)


def load_requests(source: Source) -> pd.DataFrame:
    """A row for every request of every measurement, under the same index as load_results."""
    keys, problems = flat(as_frame(source))[[*_KEYS, "result_file"]], Problems()
    tables, sizes = [_REQUESTS.empty_table()], [0] * len(keys)
    for number, row in enumerate(records(keys)):
        if path := requests_file(row["result_file"]):
            with problems.reading(path):
                table = read_table(path)
                pa.unify_schemas([_REQUESTS, table.schema], promote_options="permissive")  # or it costs the others too
                tables.append(table)
                sizes[number] = len(table)
    warn(problems)
    return _labelled(pa.concat_tables(tables, promote_options="permissive").to_pandas(), keys, sizes)


def load_metrics(source: Source) -> pd.DataFrame:
    """A row for every sample of every step during a measurement, with a column for each metric."""
    frame, problems = flat(as_frame(source)), Problems()
    keys, parts = frame[[*_KEYS, "path", "start_time", "end_time"]], []
    series = functools.cache(lambda path: PointSamples(PointDir(Path(path)), problems))
    for row in records(keys):
        parts.append([one for step in series(row["path"]).during(row) for one in step])
    warn(problems)
    samples, sizes = [one for part in parts for one in part], list(map(len, parts))
    times = np.array([one.time for one in samples], float)
    columns = {
        "time": pd.to_datetime(times, unit="s", utc=True),
        "elapsed_s": times - np.repeat(keys["start_time"].to_numpy(), sizes),
        "step": [one.step for one in samples],
        "role": [one.role for one in samples],
    }
    values = pd.DataFrame([one.values for one in samples])
    return _labelled(pd.DataFrame(columns).join(values), keys, sizes)


def _labelled(details: pd.DataFrame, keys: pd.DataFrame, sizes: list[int]) -> pd.DataFrame:
    """Each row of `keys` stands for that many of `details`. Repeating an index is quicker than making one."""
    labels = keys[_KEYS].set_index(INDEX).take(np.repeat(np.arange(len(keys)), sizes))
    return pd.concat([details.set_axis(labels.index), labels], axis=1)

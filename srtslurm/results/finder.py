"""Finds the runs, points and other tools' results under the paths that a user gives."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.results import foreign, runs
from srtslurm.results.accuracy import accuracy_labels
from srtslurm.results.files import Problems, Row, RowGroup, Scope
from srtslurm.results.table import RowTable
from srtslurm.rundir.layout import PointDir, RunDir
from srtslurm.rundir.measurement import ACCURACY_REPORT
from srtslurm.rundir.runs import StoredRun, is_run, read_run

_HINT = "give a run directory or a folder of results"


class Finder:
    """Walks the paths. What two of them both lead to, as a job's link and its run do, is read once."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.table = RowTable(scope.brief)
        # The late labels of each group, by the path of its run or of its folder of other tools' results.
        self.runs: dict[str, list[Row]] = {}
        self.problems = Problems()
        self._seen: set[str] = set()
        self._stored_runs: dict[Path, StoredRun] = {}
        self._links: list[Path] = []
        self._hits = 0  # groups found, and paths met again
        self._accuracy_reports: defaultdict[str, list[str]] = defaultdict(list)  # by srtctl job

    def add(self, given: Path) -> None:
        if not given.exists():
            raise UserError(f"{given}: no such file or folder; {_HINT}")
        path = given.resolve()
        if path.name == "run.json" and is_run(RunDir(path.parent)):
            path = path.parent
        before = self._hits + len(self.problems)
        if point := next(filter(_is_point, (path, *path.parents[:4])), None):
            self._add_point(PointDir(point), path)
        elif path.is_dir():
            self._add_folder(str(path), path, _job_above(path))
        else:
            self._add_files(str(path.parent), str(path.parent), [path.name], _job_above(path))
        while self._links:  # last, so that a point is read as a part of its run where both are here
            self._add_folder(str(path), self._links.pop(0), {})
        if before == self._hits + len(self.problems) and str(path) not in self._seen:
            self.problems.append(f"{given}: no results here; {_HINT}")

    def _keep(self, run: str, groups: Iterable[RowGroup]) -> None:
        for group in groups:
            self._hits += 1
            self.table.add(group)
            late_labels = self.runs.setdefault(run, [])
            if group.labels:  # the rows of an export have their own, and keep the name of their run
                late_labels.append(group.late_labels)

    def _run(self, folder: Path) -> StoredRun:
        if folder not in self._stored_runs:
            self._stored_runs[folder] = read_run(RunDir(folder))
        return self._stored_runs[folder]

    def _first_visit(self, path: str) -> bool:
        if path in self._seen:
            self._hits += 1
            return False
        self._seen.add(path)
        return True

    def _add_point(self, point: PointDir, wanted: Path) -> None:
        """Add a point's rows: all of them, or only those whose results lie under a path among its logs."""
        partial = point.logs in wanted.parents
        if not self._first_visit(str(wanted if partial else point.path)):
            return
        source = point.path.parent.parent
        if is_run(RunDir(source)):
            groups = list(
                runs.run_rows(self._run(source), [point.path.name], replace(self._scope, replaced=True), self.problems)
            )
        else:
            source = point.path
            groups = runs.copied_point_rows(point, self.problems)
        if partial:
            for group in groups:
                group.rows = [row for row in group.rows if Path(row.get("result_file", "")).is_relative_to(wanted)]
        self._keep(str(source), [group for group in groups if group.rows])

    def _add_folder(self, root: str, folder: Path, job: Row) -> None:
        if _is_point(folder):
            self._add_point(PointDir(folder), folder)
        elif is_run(RunDir(folder)):
            run = self._run(folder)
            names = [name for name in runs.point_names(run) if self._first_visit(f"{folder}/points/{name}")]
            self._keep(str(folder), runs.run_rows(run, names, self._scope, self.problems))
        elif self._first_visit(f"{folder}/"):
            with self.problems.reading(folder):
                self._add_foreign(root, str(folder), job)

    def _add_foreign(self, root: str, folder: str, job_above: Row) -> None:
        """Add a folder that srtslurm did not lay out. `job_above` labels the srtctl job that it lies in, if any."""
        with os.scandir(folder) as listing:
            entries = sorted((each for each in listing if not each.name.startswith(".")), key=lambda each: each.name)
        names = [entry.name for entry in entries if not entry.is_dir()]
        own_job = foreign.job_labels(folder, names, self.problems)
        job = own_job or job_above
        earlier = len(self.runs.get(root, ()))
        self._add_files(root, folder, foreign.result_files(folder, names, logs=bool(job)), job)
        if job and ACCURACY_REPORT in names:
            self._accuracy_reports[job["path"]].append(f"{folder}/{ACCURACY_REPORT}")
        for entry in entries:
            if entry.is_dir():
                self._descend(root, entry, job)
        if own_job:
            own_job |= accuracy_labels(self._accuracy_reports[folder], self.problems)
            self._keep(root, foreign.finish_job(own_job, self.runs.get(root, [])[earlier:]))

    def _descend(self, root: str, entry: os.DirEntry[str], job: Row) -> None:
        """A link is followed to a point or a run, but not off into whatever else it might lead to."""
        path = Path(entry.path)
        if not entry.is_symlink():
            self._add_folder(root, path, job)
        elif _is_point(path) or is_run(RunDir(path)):
            self._links.append(path.resolve())

    def _add_files(self, root: str, folder: str, names: list[str], job: Row) -> None:
        fresh = [name for name in names if self._first_visit(f"{folder}/{name}")]
        self._keep(root, foreign.read_files(folder, fresh, job, self.problems))


def _is_point(folder: Path) -> bool:
    return PointDir(folder).facts.exists()


def _job_above(path: Path) -> Row:
    """The labels of the srtctl job that a path lies in, as <job>/logs/<results>/<file> does."""
    for folder in path.parents[:3]:
        if (folder / "logs").is_dir() and os.access(folder, os.R_OK):
            return foreign.job_labels(str(folder), [entry.name for entry in folder.iterdir()], Problems())
    return {}

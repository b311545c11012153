"""srtslurm from Python: plan a sweep, submit it, and follow its run. The command line is built on this.

Nothing here prints or handles signals, and all of it works from any thread.
"""

# Planning and frames are slow to import, and following a run needs neither, so they are imported where they are used.
from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from srtslurm.errors import UserError
from srtslurm.jobs import control
from srtslurm.jobs.control import Cancellation
from srtslurm.jobs.launch import OnSubmit
from srtslurm.jobs.status import PointStatus, Tracker, points_of
from srtslurm.rundir.records import DamagedFileError

if TYPE_CHECKING:
    import pandas as pd

    from srtslurm.jobs.bundle import BatchOptions
    from srtslurm.jobs.growth import Growth
    from srtslurm.jobs.submission import Frozen
    from srtslurm.planning.records import PlannedPoint
    from srtslurm.recipe.edits import Edit
    from srtslurm.recipe.sources import RecipeSource
    from srtslurm.site.cluster import Cluster
    from srtslurm.sweep import Sweep

StrPath = str | os.PathLike[str]
OnProgress = Callable[[dict[str, PointStatus]], None]


class Run:
    """A run's folder. Given a point's folder, it is only the job that runs that point."""

    def __init__(self, path: StrPath) -> None:
        self._opened = Path(path).expanduser().resolve()
        tracker = Tracker.open(self._opened)
        self.path = tracker.folder.path
        self.local = tracker.local
        self.simulated = tracker.manifest.simulated
        self.dry_run = tracker.manifest.dry_run
        self.is_search = self._opened == self.path and (self.path / "tuning").exists()  # `tune` made it
        self.warnings: list[str] = []  # from the checks, if this object came from `submit`
        self.growth: Growth | None = None  # what was kept and added, if `submit` extended the run
        self._id = tracker.manifest.id
        self._damaged = tracker.damaged

    def __repr__(self) -> str:
        return f"Run({str(self._opened)!r})"

    def __fspath__(self) -> str:
        return str(self._opened)

    @property
    def damaged(self) -> list[DamagedFileError]:
        """The files that the last call had to do without."""
        return list(self._damaged.values())

    def status(self) -> dict[str, PointStatus]:
        """Each point's status, by its name."""
        return points_of(self.tracker().poll())

    def wait(self, progress: OnProgress | None = None, on_submit: OnSubmit | None = None) -> bool:
        """Wait until the jobs have ended, and return whether every point is ok.

        `progress` is given what `status` returns, again and again. Jobs that a cap holds back are submitted meanwhile,
        as are a search's later rounds. A search is ok if it has an answer for every target.
        """
        while True:
            for jobs in control.follow(self.tracker(), submit=True, on_submit=on_submit):
                if progress:
                    progress(points_of(jobs))
            if not self.is_search:
                return all(job.ok for job in jobs.values())

            from srtslurm import tuner

            if not tuner.advance(self.path, on_submit):
                return tuner.succeeded(self.path)

    def results(self) -> pd.DataFrame:
        """The run's frame, as `load_results` gives it."""
        from srtslurm.results import load_results

        return load_results(self._opened)

    def resume(self) -> list[str]:
        """Submit again the jobs that have ended with something missing, and return their names."""
        jobs = self.request_missing()
        if jobs or self.is_search:
            self._start()
        return jobs

    def cancel(self) -> Cancellation:
        """Stop the jobs, keeping what they have measured."""
        return control.cancel(self.tracker())

    def tracker(self) -> Tracker:
        """A fresh reading of the run. Each call has its own, so that threads share nothing."""
        tracker = Tracker.open(self._opened)
        if tracker.manifest.id != self._id:
            raise UserError(f"{self.path} now holds another run; open it with Run(path)")
        self._damaged = tracker.damaged
        return tracker

    def request_missing(self) -> list[str]:
        """The first half of `resume`: mark as due the jobs that should run again, and return their names."""
        if self.is_search:
            from srtslurm import tuner

            return tuner.resume(self.path)
        if (self.path / "tuning").exists():
            raise UserError(f"one trial of a search would run outside its budget; resume {self.path} as a whole")
        return control.resume(self.tracker())

    def submit_due(self, on_submit: OnSubmit | None = None) -> int:
        """The second half: submit the jobs that are due, and return how many a cap holds back."""
        if self.is_search:
            from srtslurm import tuner

            tuner.advance(self.path, on_submit)
        return control.submit_due(self.tracker(), on_submit)

    def _start(self) -> None:
        from srtslurm.jobs import local_queue

        if self.submit_due() and self.local:
            local_queue.start(self._opened, self.path / "queue.log")


def plan(
    source: RecipeSource | Sequence[RecipeSource],
    set: Mapping[str, Any] | None = None,
    *,
    local: bool = False,
    simulate: bool = False,
    server: StrPath = "",
    defaults: Sequence[StrPath] = (),
    max_gpus: int | None = None,
) -> Sweep:
    """Check and plan every point of a recipe, or raise InvalidRecipeError with the findings.

    `source` is a path with an optional selector, a dict, or a list of these. `set` maps dotted keys to their new
    values, and None removes a key. `server` is the URL or run of a server that is already up.
    """
    from srtslurm.recipe.edits import from_mapping

    sources = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    return plan_edited(
        sources,
        from_mapping(set or {}),
        local=local,
        simulate=simulate,
        server=os.fspath(server),
        defaults=[os.fspath(file) for file in defaults],
        max_gpus=max_gpus,
    )


def submit(
    source: Sweep | RecipeSource | Sequence[RecipeSource],
    output: StrPath | None = None,
    extend: StrPath | None = None,
    set: Mapping[str, Any] | None = None,
    local: bool = False,
    simulate: bool = False,
    pack: bool = False,
    *,
    server: StrPath = "",
    tags: Sequence[str] = (),
    hold_on_failure_s: float = 0,
    preflight: bool = True,
) -> Run:
    """Check every point, freeze the run, and return once its jobs are on their way.

    `source` is what `plan` takes, or its sweep, which is the way to give `defaults` or `max_gpus`.
    The other arguments are the options of `srtslurm submit`.
    """
    from srtslurm.jobs.bundle import BatchOptions
    from srtslurm.sweep import Sweep

    if isinstance(source, Sweep):
        sweep = _replanned(source, set, local, simulate, os.fspath(server))
    else:
        sweep = plan(source, set, local=local, simulate=simulate, server=server)
    options = BatchOptions(tags=[tags] if isinstance(tags, str) else tags, hold_on_failure_s=hold_on_failure_s)
    run = freeze(sweep, output, options, extend=extend, pack=pack, preflight=preflight)
    try:
        run._start()
    except UserError as error:
        raise UserError(f"{error}\nSubmitted jobs keep running; then {run!r}.resume() submits the rest") from None
    return run


def tune(
    source: RecipeSource,
    output: StrPath | None = None,
    set: Mapping[str, Any] | None = None,
    local: bool = False,
    simulate: bool = False,
) -> Run:
    """Submit the first round of a recipe's search. The run's `wait` submits the others."""
    from srtslurm import tuner
    from srtslurm.jobs.bundle import BatchOptions

    sweep = plan(source, set, local=local, simulate=simulate)
    frozen = tuner.start(sweep, Path(output).expanduser() if output else None, BatchOptions(), preflight=True)
    run = _frozen_run(sweep, frozen)
    run._start()
    return run


def plan_edited(
    sources: Sequence[RecipeSource],
    edits: Sequence[Edit],
    *,
    cluster: Cluster | None = None,
    local: bool = False,
    simulate: bool = False,
    server: str = "",
    defaults: Sequence[str] = (),
    max_gpus: int | None = None,
) -> Sweep:
    """`plan`, for edits that are parsed already."""
    from srtslurm import sweep
    from srtslurm.site.site import load_cluster

    if server:
        from srtslurm.jobs import serving

        server = serving.find(server, cluster or load_cluster()).url
    return sweep.plan(
        sources,
        edits,
        cluster=cluster,
        local=local,
        simulate=simulate,
        server=server,
        defaults=defaults,
        max_gpus=max_gpus,
    )


def freeze(
    sweep: Sweep,
    output: StrPath | None,
    options: BatchOptions,
    *,
    pack: bool,
    preflight: bool,
    extend: StrPath | None = None,
    points: Sequence[PlannedPoint] | None = None,
) -> Run:
    """Check a sweep against the cluster and write its jobs, without submitting them. `points` replaces the sweep's."""
    from srtslurm.jobs import submission

    for point in sweep.valid_points:
        if point.raw.tuning:
            raise UserError(f"{point.facts.file} has a `tune` section; use `srtslurm tune`, or add --unset tune")
    if extend and output:
        raise UserError("a sweep goes either into a new folder or into the run that it extends; give only one")
    if extend:
        frozen = submission.extend(sweep, Run(extend).tracker().folder, options, pack, preflight)
    else:
        path = Path(output).expanduser() if output else None
        frozen = submission.create(sweep, points or sweep.points, path, options, pack, preflight)
    return _frozen_run(sweep, frozen)


def _frozen_run(sweep: Sweep, frozen: Frozen) -> Run:
    from srtslurm.jobs.submission import cache_warnings

    run = Run(frozen.folder.path)
    run.warnings = [str(each) for each in (*sweep.findings, *frozen.diagnoses, *cache_warnings(sweep, frozen.folder))]
    run.growth = frozen.growth
    return run


def _replanned(sweep: Sweep, set: Mapping[str, Any] | None, local: bool, simulate: bool, server: str) -> Sweep:
    """A sweep is planned for where it will run, so it is planned again if `submit` asks for more than `plan` did."""
    from srtslurm.recipe.edits import from_mapping

    site = sweep.site
    local = local or site.local
    simulate = simulate or site.simulate
    if not (set or server) and (local, simulate) == (site.local, site.simulate):
        return sweep
    edits = [*sweep.edits, *from_mapping(set or {})]
    server = server or site.server
    return plan_edited(
        sweep.sources,
        edits,
        cluster=site.cluster,
        local=local,
        simulate=simulate,
        server=server,
        max_gpus=sweep.max_gpus,
    )

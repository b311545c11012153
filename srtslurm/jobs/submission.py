"""From a sweep to a frozen batch, of a new run or of one that exists. All is checked before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import bundle, control, doctor, fetch_plan, pins, serving, slurm
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.jobs.cache_cliff import cliff_warnings
from srtslurm.jobs.doctor import Diagnosis
from srtslurm.jobs.growth import Growth, moved_images, plan_growth, with_moved_images
from srtslurm.jobs.status import Tracker
from srtslurm.jobs.versions import image_versions
from srtslurm.planning.checks.examine import ValidPoint
from srtslurm.planning.deployment import other_images
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.sharing import sharing_steps
from srtslurm.recipe.findings import Finding
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.runs import StoredRun, read_run
from srtslurm.site.cluster import Cluster
from srtslurm.sweep import Sweep


@dataclass(frozen=True)
class Frozen:
    folder: RunDir
    diagnoses: list[Diagnosis]  # what the checks warned of
    growth: Growth | None = None  # if a run was extended


def create(
    sweep: Sweep,
    points: Sequence[PlannedPoint],
    output: Path | None,
    options: BatchOptions,
    pack: bool,
    preflight: bool,
) -> Frozen:
    """Write a new run of these points of a sweep."""
    checked = _Checked.of(sweep, points, pack, preflight)
    versions = image_versions({image for point in points for image in point.images})
    options = replace(options, simulate=sweep.site.simulate, images=versions)
    path = output or bundle.default_path(points, checked.cluster)
    folder = bundle.write(path, checked.points, checked.cluster, options, local=sweep.site.local, pack=checked.pack)
    fetch_plan.prepare(folder, read_run(folder).manifest, checked.points, checked.cluster)
    return Frozen(folder, checked.diagnoses)


def extend(sweep: Sweep, folder: RunDir, options: BatchOptions, pack: bool, preflight: bool) -> Frozen:
    """Add what a run lacks of a sweep, and make the run's frame follow that sweep."""
    run = read_run(folder)
    versions = current_images(sweep, run)
    while True:
        growth = preview(sweep, run, versions)
        if not growth.changes_run:
            return Frozen(folder, [], growth)
        checked = _Checked.of(sweep, new_points(sweep, growth), pack, preflight)
        with_tags = replace(options, tags=options.tags or run.batches[-1].tags, images=versions)
        batch = bundle.append(
            run, checked.points, checked.cluster, with_tags, pack=checked.pack, listing=growth.listing
        )
        if batch:
            fetch_plan.prepare(folder, batch, checked.points, checked.cluster)
            break
        run = read_run(folder)  # another terminal was first, and may have added some of the same
    control.drop_replaced(Tracker(read_run(folder), growth.busy_jobs))
    return Frozen(folder, checked.diagnoses, growth)


def current_images(sweep: Sweep, run: StoredRun) -> dict[str, str]:
    """What each image that the sweep's servers use is now."""
    _require_same_kind(sweep, run)
    return image_versions({image for point in sweep.valid_points for image in _images(point)})


def preview(sweep: Sweep, run: StoredRun, versions: dict[str, str]) -> Growth:
    facts = sweep.facts
    if moved := moved_images(run, versions):
        pairs = zip(facts, sweep.valid_points, strict=True)
        facts = [with_moved_images(each, _images(point), moved) for each, point in pairs]
    return plan_growth(run, facts, sweep.is_partial)


def new_points(sweep: Sweep, growth: Growth) -> list[PlannedPoint]:
    """The points that have something left to measure. Only these have their steps planned."""
    pairs = zip(sweep.valid_points, growth.points, strict=True)
    return list(sharing_steps(_owing(valid.planned, point.lacking) for valid, point in pairs if point.lacking))


def cache_warnings(sweep: Sweep, folder: RunDir) -> list[Finding]:
    """The concurrencies at which an agentic load is expected to outgrow the workers' KV cache."""
    return cliff_warnings(sweep, pins.cache_dir(sweep.site.cluster, folder))


def _owing(point: PlannedPoint, facts: Facts) -> PlannedPoint:
    share = len(facts.planned()) / len(point.facts.planned())
    return replace(point, facts=facts, measure_s=point.measure_s * share)


def _images(point: ValidPoint) -> list[str]:
    context = point.context
    if not context.contained or context.site.server:
        return []
    return [*(context.image(role) for role in context.roles), *other_images(context)]


def _require_same_kind(sweep: Sweep, run: StoredRun) -> None:
    bundle.require_appendable(run)
    path = run.folder.path
    if (path / "tuning").exists():
        raise UserError(f"{path} is a search, which chooses its own points; submit a new run")
    for option, asked, was in (
        ("--local", sweep.site.local, run.manifest.launcher == "local"),
        ("--simulate", sweep.site.simulate, run.manifest.simulate),
    ):
        if was and not asked:
            raise UserError(f"{path} was submitted with {option}; add it, or submit a new run")
        if asked and not was:
            raise UserError(f"{path} was submitted without {option}; drop it, or submit a new run")


@dataclass(frozen=True)
class _Checked:
    """Points that have passed the checks, and how they are to be submitted."""

    points: Sequence[PlannedPoint]
    cluster: Cluster
    pack: bool
    diagnoses: list[Diagnosis]

    @classmethod
    def of(cls, sweep: Sweep, points: Sequence[PlannedPoint], pack: bool, preflight: bool) -> "_Checked":
        site = sweep.site
        cluster = site.cluster
        if not site.local:
            slurm.require()
        if site.server:
            points = serving.verify(points, serving.find(site.server, cluster), site.simulate)
            # Two points at once would each measure the other's load too.
            pack = True
            cluster = cluster.model_copy(update={"max_queued_jobs": 1})
        skip = not (preflight and cluster.preflight)
        return cls(points, cluster, pack, doctor.preflight(points, cluster, local=site.local, pack=pack, skip=skip))

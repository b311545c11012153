"""Freezing a batch: all that its jobs need is written before the first is submitted, and never changes."""

import itertools
import os
import platform
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import msgspec

from srtslurm import __version__
from srtslurm.errors import UserError
from srtslurm.jobs import environment, packing, pins, script, staging
from srtslurm.jobs.recipe_text import RecipeWriter
from srtslurm.jobs.zipapp import digest_of, source_digest, zipapp
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir import FORMAT, records
from srtslurm.rundir.files import publish, write_file, write_json
from srtslurm.rundir.layout import FACTS, JOB_SCRIPT, JOB_SPEC, RECIPE, RunDir
from srtslurm.rundir.ledger import Ledger
from srtslurm.rundir.manifest import Batch, Listing, Manifest
from srtslurm.rundir.records import revised
from srtslurm.rundir.runs import StoredRun, append_batch
from srtslurm.rundir.steps import Job
from srtslurm.site.cluster import Cluster

LOCAL_RUNTIMES = ("docker", "podman", "apptainer")


@dataclass(frozen=True)
class BatchOptions:
    tags: Sequence[str] = ()
    title: str = ""  # replaces the jobs' names in Slurm
    links: bool = False  # each job also appears as outputs/<job id>
    hold_on_failure_s: float = 0
    limits_local_jobs: bool = False  # jobs on this machine otherwise have no time limit
    saved_environment: str = ""  # an earlier batch's, to use in place of this process's variables
    simulate: bool = False
    images: Mapping[str, str] = field(default_factory=dict)  # see Batch.images
    earlier_pins: Mapping[str, str] = field(default_factory=dict)  # those of the run's other batches


DEFAULTS = BatchOptions()


def outputs(cluster: Cluster) -> Path:
    return Path(cluster.output_dir or "outputs").absolute()


def default_path(points: Sequence[PlannedPoint], cluster: Cluster) -> Path:
    """Make a new, empty folder, named after the first file and the time."""
    stem = Path(points[0].facts.file).stem
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    try:
        outputs(cluster).mkdir(parents=True, exist_ok=True)
        return _claim_folder(outputs(cluster), name, "-")
    except OSError as error:
        raise UserError(f"cannot make {outputs(cluster) / name}: {error.strerror}; choose another --output") from None


def container_runtime(points: Sequence[PlannedPoint], cluster: Cluster, local: bool) -> str:
    if not any(point.images for point in points):
        return "none"
    if not local:
        return cluster.container_runtime or "pyxis"
    if cluster.container_runtime not in (None, "pyxis"):
        return str(cluster.container_runtime)
    for name in LOCAL_RUNTIMES:
        if shutil.which(name):
            return name
    raise UserError(
        f"--local needs one of {', '.join(LOCAL_RUNTIMES)}; install one, set `container_runtime: none` "
        "in srtslurm.yaml to use this machine's own engines, or add --simulate"
    )


def write(
    path: Path,
    points: Sequence[PlannedPoint],
    cluster: Cluster,
    options: BatchOptions = DEFAULTS,
    *,
    local: bool = False,
    pack: bool = False,
    dry_run: bool = False,
    code: Path | None = None,
) -> RunDir:
    """Make a run of these points, in a new or empty folder. `code` is a zipapp to copy, in place of packing one."""
    folder = RunDir(path.resolve())
    jobs = packing.group(points, pack)
    manifest = Manifest(
        **vars(_describe_batch(jobs, cluster, options, number=1, code=folder.zipapp.name)),
        id=os.urandom(8).hex(),
        launcher="local" if local else "slurm",
        simulated=any(point.facts.simulated for point in points),
        simulate=options.simulate,
        dry_run=dry_run,
        path=str(folder.path),
        points=[point.facts.name for point in points],
        jobs=[job[0].facts.name for job in jobs],
    )
    if dry_run:
        manifest = replace(manifest, saved_environment="")
    writer = _BatchWriter(folder, manifest, manifest, jobs, cluster, options)
    _reserve(folder)
    try:
        folder.zipapp.write_bytes(code.read_bytes() if code else zipapp())
        folder.points.mkdir()
        for point in points:
            folder.point(point.facts.name).path.mkdir()
        writer.write()
        records.write(folder.manifest, manifest)  # last: with it, the run exists
    except BaseException as error:
        for part in (folder.jobs, folder.points, folder.path / "environments"):
            shutil.rmtree(part, ignore_errors=True)
        folder.zipapp.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise UserError(f"cannot write {folder.path}: {error.strerror}; nothing was submitted") from None
        raise
    return folder


def append(
    run: StoredRun,
    points: Sequence[PlannedPoint],
    cluster: Cluster,
    options: BatchOptions = DEFAULTS,
    *,
    pack: bool = False,
    listing: Sequence[Listing] = (),
) -> Batch | None:
    """Add a batch to the run as it was read. A point whose name is taken gets another.

    None means that someone else has added one since, and nothing was kept: read the run again, and decide anew.
    """
    require_appendable(run)
    options = replace(options, earlier_pins=pins.of_run(run))
    folder = run.folder
    claimed: list[PlannedPoint] = []
    batch = None
    added = False
    try:
        for point in points:
            name = _claim_folder(folder.points, point.facts.name, "~").name
            claimed.append(replace(point, facts=replace(point.facts, name=name), plan=replace(point.plan, name=name)))
        jobs = packing.group(claimed, pack)
        batch = _describe_batch(jobs, cluster, options, len(run.batches) + 1, _publish_code(folder))
        batch = replace(batch, listing=_with_holders(listing, claimed))
        _BatchWriter(folder, run.manifest, batch, jobs, cluster, options).write()
        added = True  # from here an interruption must remove nothing, as the batch may be part of the run
        added = append_batch(folder, batch)
    except OSError as error:
        raise UserError(f"cannot write {folder.path}: {error.strerror}; nothing was submitted") from None
    finally:
        if not added:
            _remove(folder, claimed)
            if batch and not options.saved_environment:
                (folder.path / batch.saved_environment).unlink(missing_ok=True)
    return batch if added else None


def require_appendable(run: StoredRun) -> None:
    path = run.folder.path
    if run.manifest.format != FORMAT:
        raise UserError(f"{path} was written by srtslurm {run.manifest.version}, and cannot grow; submit a new run")
    if run.manifest.dry_run:
        raise UserError(f"{path} is a dry run's output; start the sweep with `srtslurm submit`")
    if run.manifest.launcher != "local" and run.manifest.path != str(path):
        raise UserError(f"the run's scripts expect it at {run.manifest.path}; move it back there")


def _describe_batch(
    jobs: list[list[PlannedPoint]], cluster: Cluster, options: BatchOptions, number: int, code: str
) -> Batch:
    return Batch(
        members={job[0].facts.name: [point.facts.name for point in job] for job in jobs},
        number=number,
        version=__version__,
        created=datetime.now().astimezone().isoformat(timespec="seconds"),
        tags=list(options.tags),
        zipapp=code,
        max_queued_jobs=cluster.max_queued_jobs,
        environment=sorted({name for job in jobs for point in job for name in point.environment}),
        saved_environment=options.saved_environment or f"environments/{os.urandom(8).hex()}.json",
        images=dict(options.images),
        title=" ".join(options.title.split()),
        cwd=str(Path.cwd()),
        tools=str(staging.root(cluster)),
        links=str(outputs(cluster)) if options.links else "",
    )


class _BatchWriter:
    """Writes a batch's jobs and points. Making one renders the scripts, so that a bad directive is met early."""

    def __init__(
        self,
        folder: RunDir,
        manifest: Manifest,
        batch: Batch,
        jobs: list[list[PlannedPoint]],
        cluster: Cluster,
        options: BatchOptions,
    ) -> None:
        self._folder = folder
        self._manifest = manifest
        self._batch = batch
        self._jobs = jobs
        scripts = script.ScriptWriter(folder, cluster, batch.title, batch.zipapp)
        self._scripts = [scripts.render(job) for job in jobs]
        self._local = manifest.launcher == "local"
        self._saves_environment = batch.saved_environment and not options.saved_environment
        self._recipes = RecipeWriter()
        self._limited = options.limits_local_jobs or not self._local
        every_point = [point for job in jobs for point in job]
        cache_dir = pins.cache_dir(cluster, folder)
        self._common = Job(
            name="",
            plans=(),
            nodes=(),
            run=manifest.id,
            zipapp=batch.zipapp,
            launcher=manifest.launcher,
            container_runtime=container_runtime(every_point, cluster, self._local),
            container_args=cluster.container_args,
            interface="" if self._local else cluster.network_interface,
            pythons={platform.machine(): sys.executable} if self._local else staging.pythons(cluster),
            hold_on_failure_s=options.hold_on_failure_s,
            pins=pins.resolve(cache_dir, manifest, every_point, batch.images, options.earlier_pins),
            cache_dir=str(cache_dir),
            cache_limit_bytes=int(cluster.cache_limit_gb * 1e9),
        )

    def write(self) -> None:
        if self._saves_environment:
            environment.save(self._folder.path / self._batch.saved_environment, self._batch.environment)
        for points, text in zip(self._jobs, self._scripts, strict=True):
            self._write_job(points, text)

    def _write_job(self, points: Sequence[PlannedPoint], text: str) -> None:
        first = points[0]
        job = self._folder.job(first.facts.name)
        spec = revised(
            self._common,
            name=first.facts.name,
            plans=tuple(point.plan for point in points),
            nodes=first.allocation.nodes,
            time_limit_s=packing.time_limit_s(points) if self._limited else None,
        )
        job.path.mkdir()
        write_file(f"{job.path}/{JOB_SPEC}", _encode_job(spec))
        write_file(f"{job.path}/{JOB_SCRIPT}", text.encode())
        if first.secrets and not self._manifest.dry_run:
            write_json(job.secrets, first.secrets, 0o600)
        Ledger(job).begin()
        for point in points:
            folder = self._folder.point(point.facts.name)
            folder.logs.mkdir()
            facts = revised(point.facts, job=spec.name, batch=self._batch.number)
            write_file(f"{folder.path}/{FACTS}", records.encode(facts))
            write_file(f"{folder.path}/{RECIPE}", self._recipes.text(point.recipe).encode())


def _encode_job(job: Job) -> bytes:
    try:
        return msgspec.json.encode(job)  # ten times as fast, and these are a run's largest files
    except UnicodeEncodeError:  # a path that is not UTF-8
        return records.encode(job)


def _reserve(run: RunDir) -> None:
    taken = f"{run.path} is not empty; choose another --output, or continue that run with `srtslurm resume`"
    try:
        if run.path.exists() and any(run.path.iterdir()):
            raise UserError(taken)
        run.jobs.mkdir(parents=True)  # of two submissions at once, only one can
    except FileExistsError:
        raise UserError(taken) from None
    except OSError as error:
        raise UserError(f"cannot write {run.path}: {error.strerror}; choose another --output") from None


def _claim_folder(parent: Path, name: str, separator: str) -> Path:
    """Make a folder of this name, or else with the first free number after it."""
    path = parent / name
    for number in itertools.count(2):
        try:
            path.mkdir()  # atomic on NFS and Lustre too
            break
        except FileExistsError:
            path = parent / f"{name}{separator}{number}"
    return path


def _publish_code(folder: RunDir) -> str:
    """The path, within the run, of a zipapp that holds today's code. Earlier batches keep their own."""
    digest = source_digest()
    if digest_of(folder.zipapp) == digest:
        return folder.zipapp.name
    path = folder.batches / f"{digest}.pyz"
    if not path.exists():
        publish(path, zipapp())
    return str(path.relative_to(folder.path))


def _with_holders(listing: Sequence[Listing], points: Sequence[PlannedPoint]) -> list[Listing]:
    """The listing, with each measurement of these new points under the name that its point was given."""
    holders = {planned.id: point.facts.name for point in points for planned in point.facts.planned()}
    return [
        replace(entry, measurements={key: holders.get(key, holder) for key, holder in entry.measurements.items()})
        for entry in listing
    ]


def _remove(folder: RunDir, points: Sequence[PlannedPoint]) -> None:
    for point in points:
        shutil.rmtree(folder.job(point.facts.name).path, ignore_errors=True)
        shutil.rmtree(folder.point(point.facts.name).path, ignore_errors=True)  # last, since it is the claim on both

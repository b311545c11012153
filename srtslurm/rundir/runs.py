"""The one reader of a run's manifest and batches, and the one way to add a batch."""

import functools
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Optional

from srtslurm.errors import UserError
from srtslurm.rundir import FORMAT, records
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.files import publish_new
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Batch, Manifest
from srtslurm.rundir.points import StoredPoint, read_facts
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Job


class NewerFormatError(UserError):
    pass


@dataclass(frozen=True)
class StoredRun:
    folder: RunDir
    manifest: Manifest
    batches: list[Batch]  # in order; the first is the manifest, and only the newest listing is read
    damaged: list[DamagedFileError] = field(default_factory=list)  # their batches were rebuilt from the points

    def members(self) -> dict[str, list[str]]:
        """Each job of every batch, to its points."""
        return {job: points for batch in self.batches for job, points in batch.members.items()}

    def listing_batch(self) -> Optional[Batch]:
        """The newest batch that lists the whole sweep. The points of later batches stand beside that listing."""
        return next((batch for batch in reversed(self.batches) if batch.listing), None)

    def is_replaced(self, name: str) -> bool:
        """Whether the sweep, as it is now, wants nothing from this point."""
        return name in self._wanted and not self._wanted[name]

    def wants(self, name: str, measurement_id: str) -> bool:
        """Whether the sweep, as it is now, takes one of a point's measurements from that point."""
        return name not in self._wanted or measurement_id in self._wanted[name]

    def as_listed(self, point: StoredPoint) -> StoredPoint:
        """The point as the sweep now wants it: owing nothing that was dropped, or given to a later point."""
        wanted = self._wanted.get(point.folder.path.name)
        if not wanted or point.facts is None:
            return point
        if all(each.id in wanted for each in point.facts.planned()):
            return point
        narrowed = replace(point, facts=narrow(point.facts, wanted))
        if point.missing() and not narrowed.missing() and point.state and point.state.status.ended:
            # All that went wrong is no longer this point's to do.
            return replace(narrowed, state=replace(point.state, status=Status.OK, failure=None))
        return narrowed

    @functools.cached_property
    def _wanted(self) -> dict[str, set[str]]:
        """Each point that the listing governs, to the measurements that it takes from that point."""
        newest = self.listing_batch()
        if newest is None:
            return {}
        wanted: dict[str, set[str]] = {
            name: set() for batch in self.batches[: newest.number] for name in batch.point_names()
        }
        for entry in newest.listing:
            for measurement_id, holder in entry.measurements.items():
                wanted.setdefault(holder, set()).add(measurement_id)
        return wanted


def narrow(facts: Facts, measurement_ids: Container[str]) -> Facts:
    """The facts of a point that owes only these of its measurements."""
    loads = []
    for load in facts.loads:
        kept = tuple(each for each in load.concurrencies if facts.measurement_id(load, each) in measurement_ids)
        if kept:
            loads.append(replace(load, concurrencies=kept))
        elif facts.measurement_id(load, None) in measurement_ids:
            loads.append(load)
    return replace(facts, loads=tuple(loads))


def is_run(folder: RunDir) -> bool:
    return folder.manifest.exists() and folder.points.is_dir()


def read_run(folder: RunDir) -> StoredRun:
    """Raises FileNotFoundError if the folder is no run, and NewerFormatError if a later release wrote it."""
    damaged = []
    try:
        manifest = records.read(Manifest, folder.manifest, lambda fields: _check_format(folder, fields))
    except DamagedFileError as error:
        damaged.append(error)
        manifest = _rebuild_manifest(folder)
    count = 1
    while folder.batch(count + 1).exists():
        count += 1
    newest_first = []
    wants_listing = True
    for number in range(count, 1, -1):
        try:
            batch = _read_batch(folder.batch(number), wants_listing)
        except DamagedFileError as error:
            damaged.append(error)
            batch = Batch(_rebuild_members(folder, number), number)
        newest_first.append(batch)
        if batch.listing:
            wants_listing = False
    return StoredRun(folder, manifest, [manifest, *reversed(newest_first)], damaged)


def _read_batch(path: Path, with_listing: bool) -> Batch:
    """A batch never changes and may list thousands of points, so it is decoded once however often it is read."""
    try:
        stat = path.stat()
    except OSError as error:
        raise DamagedFileError(path, error.strerror or str(error)) from None
    return _remembered_batch(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns), with_listing)


@functools.lru_cache(maxsize=8)
def _remembered_batch(path: Path, version: tuple[int, int, int], with_listing: bool) -> Batch:
    if with_listing:
        return records.read(Batch, path)
    return records.read(Batch, path, lambda fields: fields | {"listing": []})


def append_batch(folder: RunDir, batch: Batch) -> bool:
    """Make a batch, whose points and jobs are written, part of the run. False if another took its number first."""
    return publish_new(folder.batch(batch.number), records.encode(batch))


def _check_format(folder: RunDir, fields: dict[str, Any]) -> dict[str, Any]:
    if fields["format"] > FORMAT:
        raise NewerFormatError(
            f"{folder.path}: written in format {fields['format']} by srtslurm {fields.get('version')}, "
            f"and this release reads up to format {FORMAT}; upgrade srtslurm"
        )
    return fields  # those of format 1 are among today's


def _rebuild_members(folder: RunDir, number: int) -> dict[str, list[str]]:
    members: dict[str, list[str]] = {}
    for path in sorted(folder.points.glob("*")):
        try:
            facts = read_facts(folder.point(path.name))
        except (FileNotFoundError, DamagedFileError):
            facts = Facts(path.name, "", ())
        if facts.batch == number:
            members.setdefault(facts.job or path.name, []).append(path.name)
    return members


def _rebuild_manifest(folder: RunDir) -> Manifest:
    members = _rebuild_members(folder, 1)
    points = [name for names in members.values() for name in names]
    job = Job("", (), ())
    for name in members:
        try:
            job = records.read(Job, folder.job(name).spec)
            break
        except (FileNotFoundError, DamagedFileError):
            continue
    return Manifest(
        members, id=job.run, launcher=job.launcher, path=str(folder.path), points=points, jobs=list(members)
    )

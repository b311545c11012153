"""Growing a run: holding a sweep against what the run has, to find what is left to measure."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from srtslurm.jobs.quick_reader import QuickReader, is_current
from srtslurm.jobs.status import Tracker
from srtslurm.rundir.facts import Facts, content_id
from srtslurm.rundir.manifest import Listing
from srtslurm.rundir.points import read_point
from srtslurm.rundir.runs import StoredRun, narrow


class Holding(enum.IntEnum):
    """How far a run has a measurement."""

    LACKING = 0  # it was never planned, or its job ended without it
    UNDER_WAY = 1  # a job that is pending, queued or running owes it
    FINISHED = 2


@dataclass(frozen=True)
class PointGrowth:
    """What a run has of one of the sweep's points."""

    facts: Facts
    finished: int  # these two count measurements
    under_way: int
    lacking: Facts | None  # the point, owing only what is left to measure

    @property
    def new(self) -> int:
        return len(self.lacking.planned()) if self.lacking else 0


@dataclass(frozen=True)
class Growth:
    points: list[PointGrowth]  # in the sweep's order
    listing: list[Listing]  # the run's sweep from now on
    replaced: int  # finished measurements that leave the frame
    changes_run: bool  # if not, the run already is this sweep
    busy_jobs: list[str]  # those that were queued or running


def plan_growth(run: StoredRun, sweep: Sequence[Facts], is_partial: bool) -> Growth:
    """Decide what to add to a run. A partial sweep is only some of its files' points, so their others stay listed."""
    inventory = _Inventory(run)
    points = []
    listing = []
    added: dict[str, str] = {}  # each new measurement, to its point: two points that share one measure it once
    for facts in sweep:
        holders = {}
        holdings = []
        lacking = set()
        for planned in facts.planned():
            holder, holding = inventory.find(planned.id, facts.name)
            if holding is Holding.LACKING and planned.id in added:
                holder = added[planned.id]
                holding = Holding.UNDER_WAY
            elif holding is Holding.LACKING:
                holder = added[planned.id] = facts.name
                lacking.add(planned.id)
            holders[planned.id] = holder
            holdings.append(holding)
        narrowed = narrow(facts, lacking) if lacking else None
        points.append(PointGrowth(facts, holdings.count(Holding.FINISHED), holdings.count(Holding.UNDER_WAY), narrowed))
        listing.append(_entry(facts, holders))
    before = inventory.listing()
    listing = _merged(before, listing, is_partial)
    listed = {key for entry in listing for key in entry.measurements}
    dropped = {key for entry in before for key in entry.measurements} - listed
    replaced = sum(inventory.find(key, "")[1] is Holding.FINISHED for key in dropped)
    return Growth(points, listing, replaced, bool(added) or listing != before, inventory.busy_jobs)


def moved_images(run: StoredRun, versions: Mapping[str, str]) -> dict[str, str]:
    """Each image that is no longer what the run first had, to what it is now."""
    first: dict[str, str] = {}
    latest: dict[str, str] = {}
    for batch in run.batches:
        first = batch.images | first
        latest |= batch.images
    latest |= versions
    return {image: latest[image] for image in first if latest[image] != first[image]}


def with_moved_images(facts: Facts, images: Sequence[str], all_moved: Mapping[str, str]) -> Facts:
    """The facts of a point, as another deployment if one of its images has moved."""
    moved = {image: all_moved[image] for image in images if image in all_moved}
    if not moved:
        return facts
    digest = ", ".join(version.removeprefix("sha256:")[:12] for version in moved.values())
    return replace(
        facts,
        deployment_id=content_id(facts.deployment_id, moved),
        settings=facts.settings | {"image_digest": digest},
    )


class _Inventory:
    """Every measurement that a run has planned, and how far it has each."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        members = run.members()
        names = [*run.manifest.points, *(name for points in members.values() for name in points)]
        reader = QuickReader(is_current(run))
        self._points = {name: read_point(run.folder.point(name), reader) for name in dict.fromkeys(names)}
        self._planned = {
            name: [each.id for each in point.facts.planned()] for name, point in self._points.items() if point.facts
        }
        self._holders: dict[str, dict[str, Holding]] = {}
        owed = {name: self._add_finished(name) for name in self._points}
        owing_jobs = [job for job, points in members.items() if any(owed[name] for name in points)]
        jobs = Tracker(run).poll(owing_jobs, known=self._points)
        self.busy_jobs = [name for name, job in jobs.items() if job.active]
        for job in jobs.values():
            for name, status in job.points.items():
                # A point that has ended stays so, even while its packed job goes on to the next.
                if (job.active or job.due) and not status.status.ended and not status.replaced:
                    self._add_under_way(name, owed[name])

    def _add_finished(self, name: str) -> list[str]:
        """Note the measurements that a point has finished, and return the others."""
        others = []
        for key in self._planned.get(name, ()):
            if self._points[name].is_finished(key):
                self._holders.setdefault(key, {})[name] = Holding.FINISHED
            else:
                others.append(key)
        return others

    def _add_under_way(self, name: str, keys: list[str]) -> None:
        for key in keys:
            if self._run.wants(name, key):
                self._holders.setdefault(key, {})[name] = Holding.UNDER_WAY

    def find(self, measurement_id: str, preferred: str) -> tuple[str, Holding]:
        """The point that has come furthest with a measurement."""
        holders = self._holders.get(measurement_id)
        if not holders:
            return "", Holding.LACKING
        if preferred in holders:  # a sweep may plan one measurement twice, and then each point keeps its own
            return preferred, holders[preferred]
        return max(holders.items(), key=lambda item: item[1])

    def listing(self) -> list[Listing]:
        """The run's sweep so far."""
        newest = self._run.listing_batch()
        entries = list(newest.listing) if newest else []
        for name, point in self._points.items():
            if point.facts and (newest is None or point.facts.batch > newest.number):
                entries.append(_entry(point.facts, dict.fromkeys(self._planned[name], name)))
        return entries


def _entry(facts: Facts, holders: dict[str, str]) -> Listing:
    return Listing(facts.recipe_name or facts.name, facts.file, facts.group, facts.zip_index, facts.settings, holders)


def _merged(before: list[Listing], sweep: list[Listing], is_partial: bool) -> list[Listing]:
    """The new sweep's entries, and the earlier ones that it does not speak of.

    A whole file takes the place of every earlier file that has its path or one of its groups, so a copy counts too.
    """
    whole = [] if is_partial else sweep
    whole_groups = {entry.group for entry in whole}
    outdated_files = {entry.file for entry in whole} | {entry.file for entry in before if entry.group in whole_groups}
    places = {(entry.group, entry.zip_index) for entry in sweep}
    contents = {frozenset(entry.measurements) for entry in sweep}
    kept = [
        entry
        for entry in before
        if entry.file not in outdated_files
        and (entry.group, entry.zip_index) not in places
        and frozenset(entry.measurements) not in contents
    ]
    if not kept:
        return sweep
    groups = {group: order for order, group in enumerate(dict.fromkeys(entry.group for entry in [*before, *sweep]))}
    return sorted([*kept, *sweep], key=lambda entry: (groups[entry.group], entry.zip_index))

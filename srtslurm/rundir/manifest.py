"""A run is a list of batches. run.json describes the run and its first batch, and batches/N.json each later one."""

from dataclasses import dataclass, field
from typing import Any, Optional

from srtslurm.rundir import FORMAT


@dataclass(frozen=True)
class Listing:
    """A point of a batch's sweep, of which earlier batches may hold some measurements or all."""

    name: str
    file: str
    group: str
    zip_index: int
    settings: dict[str, Any]
    measurements: dict[str, str]  # the id of each that it plans, to the point whose folder holds or will hold it


@dataclass(frozen=True)
class Batch:
    """The points and jobs that one submission of a sweep added. It never changes."""

    members: dict[str, list[str]]  # each job, to the points that it runs in turn
    number: int = 1
    version: str = ""
    created: str = ""
    tags: list[str] = field(default_factory=list)
    zipapp: str = "srtslurm.pyz"  # relative to the run
    max_queued_jobs: Optional[int] = None
    environment: list[str] = field(default_factory=list)  # variables that the recipes take from the submitter's
    saved_environment: str = ""  # relative to the run: the file that holds the submitter's other variables
    images: dict[str, str] = field(default_factory=dict)  # each image, to its digest or a file's size and time
    title: str = ""  # replaces the jobs' names in Slurm
    cwd: str = ""
    tools: str = ""
    links: str = ""  # the folder in which each job also appears under its id
    # The whole sweep as this batch's files describe it, which the frame then follows. Without one, the batch's
    # points stand beside those that the run had.
    listing: list[Listing] = field(default_factory=list)

    def point_names(self) -> list[str]:
        return [name for names in self.members.values() for name in names]


@dataclass(frozen=True)
class Manifest(Batch):
    format: int = FORMAT
    id: str = ""  # random, so that it tells this run from another at the same path
    launcher: str = "slurm"  # or local
    simulated: bool = False
    simulate: bool = False  # as asked for; `simulated` is also true of an engine that only pretends
    dry_run: bool = False
    path: str = ""  # where its scripts expect it
    points: list[str] = field(default_factory=list)  # the first batch's, in the sweep's order
    jobs: list[str] = field(default_factory=list)

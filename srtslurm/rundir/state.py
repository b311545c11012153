"""One attempt at a point as its supervisor last saw it, stored as state.json. Times are seconds since the epoch."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Optional

from srtslurm.rundir.status import Status


class Phase(str, Enum):
    SETUP = "setup"
    LOAD = "load"
    WARMUP = "warmup"
    MEASURE = "measure"
    IDLE = "idle"
    STOP = "stop"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class PhaseStart:
    """A phase lasts until the next one starts."""

    phase: Phase
    start: float
    concurrency: Optional[int] = None


@dataclass(frozen=True)
class Cause:
    """Why a point ended early."""

    step: str = ""
    node: str = ""
    error: str = ""
    fix: str = ""

    def __str__(self) -> str:
        where = " on ".join(filter(None, (self.step, self.node)))
        return f"{where}: {self.error}; {self.fix}" if where else f"{self.error}; {self.fix}"


@dataclass(frozen=True)
class Disruption:
    time: float
    step: str
    event: str  # lost, restarted, or missing as a measurement began
    concurrency: Optional[int] = None


@dataclass
class StepState:
    role: str
    started: Optional[float] = None
    ready: Optional[float] = None
    kept: bool = False  # it was left running by the point before
    log_facts: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ImageFacts:
    digest: Optional[str] = None
    bytes: Optional[int] = None  # these two stand in for the digest of a file
    modified: Optional[float] = None


@dataclass(frozen=True)
class Provenance:
    """What really ran."""

    nodes: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()  # of Slurm's topology, where it has any
    architecture: str = ""
    gpus: tuple[str, ...] = ()
    driver: str = ""
    images: dict[str, ImageFacts] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    mismatches: tuple[str, ...] = ()  # with the recipe's `identity`


@dataclass(frozen=True)
class Progress:
    """How far the measurement under way has come."""

    done: int
    failed: int
    planned: int
    tokens_per_s: Optional[float] = None
    left_s: Optional[float] = None


@dataclass
class State:
    status: Status
    job_id: str = ""
    run: str = ""  # the run's id
    submission: int = 0  # 0 if the job's script was started by hand
    attempt: int = 1
    started: float = 0
    ended: Optional[float] = None
    held_until: Optional[float] = None  # it has failed, and its steps are left running until then
    url: str = ""  # set once the deployment is ready
    waiting_for: str = ""
    progress: Optional[Progress] = None
    timeline: list[PhaseStart] = field(default_factory=list)
    failure: Optional[Cause] = None
    disruptions: list[Disruption] = field(default_factory=list)
    steps: dict[str, StepState] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    packed_with: list[str] = field(default_factory=list)

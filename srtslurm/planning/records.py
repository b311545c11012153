"""What planning makes of a point: its facts, its steps, and the allocation that they need."""

from dataclasses import dataclass, field
from typing import Any

from srtslurm.rundir.steps import Plan


@dataclass(frozen=True)
class RoleFacts:
    workers: int = 0
    gpus_per_worker: int = 0  # those that its parallelism uses
    tp: int = 0
    pp: int = 0
    ep: int = 0
    dp: int = 0
    dp_attention: bool = False
    max_batch: int | None = None  # requests that one worker runs at once, over all its ranks
    gpus_held: int = 0  # by each worker, used or not


@dataclass(frozen=True)
class Facts:
    """The labels of a point's results, stored as point.json. Part of the run directory's format."""

    name: str  # unique in the run, and safe as a folder's name
    file: str
    group: str
    zip_index: int
    topology: str  # 1p17d, or 2a for two aggregated workers
    nodes: int
    gpus_per_node: int
    total_gpus: int  # those that work; the allocation may hold more
    backend: str
    frontend: str
    benchmark: str
    isl: int | None
    osl: int | None
    concurrencies: list[int]  # empty when the benchmark has none, or searches for one
    prefill: RoleFacts
    decode: RoleFacts
    agg: RoleFacts
    model: str  # the hub's name for it where known, or else the served name
    image: str
    precision: str
    gpu_type: str
    spec_decoding: str  # none, mtp or draft_model
    simulated: bool
    profiled: bool
    settings: dict[str, Any]  # what the sweep varies, by short name: {"decode.max-running-requests": 64}
    deployment: dict[str, Any]  # every setting of the servers, by dotted path; secrets masked
    load: dict[str, Any]  # every setting of the benchmark but its concurrencies
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # each one's `concurrencies` and `load`, as above


@dataclass(frozen=True)
class AllocationRequest:
    nodes: tuple[int, ...]  # one count for each component of a heterogeneous job
    time_limit_s: int
    # sbatch options without dashes, the recipe's over the cluster's: account, partition, gpus-per-node, exclusive...
    # An empty value gives a bare flag.
    directives: dict[str, str]
    segment: bool | None  # None: only if this cluster's sbatch knows --segment


@dataclass(frozen=True)
class PlannedPoint:
    facts: Facts
    plan: Plan
    allocation: AllocationRequest
    recipe: dict[str, Any]  # resolved, in schema 2, secrets masked
    served_name: str = ""
    architecture: str = ""  # the nodes' `uname -m`, where known
    images: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()  # variables that must be set at submission
    binaries: tuple[str, ...] = ()  # programs that it runs outside containers
    load_s: float = 0  # rough estimates, for deciding what to pack
    measure_s: float = 0
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # the values of the plan's secret tokens
    paths: dict[str, str] = field(default_factory=dict)  # files and folders that it needs, to what each is for

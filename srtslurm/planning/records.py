"""What planning makes of a point: its facts, its steps, and the allocation that they need."""

from dataclasses import field
from typing import Any

from srtslurm.rundir.facts import Facts
from srtslurm.rundir.records import value_class
from srtslurm.rundir.steps import Plan


@value_class
class AllocationRequest:
    nodes: tuple[int, ...]  # one count for each component of a heterogeneous job
    time_limit_s: int
    # sbatch options without dashes, the recipe's over the cluster's: account, partition, gpus-per-node, exclusive...
    # An empty value gives a bare flag.
    directives: dict[str, str]
    segment: bool | None  # None: only where the cluster has blocks


@value_class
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

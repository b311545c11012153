"""What was planned for a point, stored as point.json: the labels of its rows, and the measurements that it owes."""

import hashlib
import json
from dataclasses import field
from enum import Enum
from typing import Any, NamedTuple, Optional

from srtslurm.rundir import FORMAT
from srtslurm.rundir.records import value_class

NO_OFFLOAD = "none"
_SORTED = json.JSONEncoder(sort_keys=True, default=str, check_circular=False)


def content_id(*parts: object) -> str:
    """A name for some settings that does not depend on the order of their keys."""
    return hashlib.sha256(_SORTED.encode(parts).encode()).hexdigest()[:16]


@value_class
class RoleFacts:
    workers: int = 0
    working_gpus: int = 0  # of each worker: those that its parallelism uses, or 0 if that is not known
    held_gpus: int = 0  # by each worker, used or not
    tp: int = 0
    pp: int = 0
    ep: int = 0
    dp: int = 0
    dp_attention: bool = False
    max_batch: Optional[int] = None  # requests that one worker runs at once, over all its ranks


class LoadKind(str, Enum):
    LISTED = "listed"  # a measurement at each of its concurrencies
    SEARCH = "search"  # its client chooses the concurrencies, and a last measurement without one closes the search
    SINGLE = "single"  # one measurement that has no concurrency, such as a trace sent at its own times
    SCORE = "score"  # an evaluation of the answers: one measurement that has a report, and no figures
    COMMAND = "command"  # the user's own client: one measurement, of whatever results it leaves


@value_class
class LoadFacts:
    """One kind of traffic that a point is sent. A benchmark has one of these, or one for each of its variants."""

    id: str  # from `settings`; unique in the point
    benchmark: str  # its type in the recipe
    kind: LoadKind
    settings: dict[str, Any] = field(default_factory=dict)  # all that shapes it but its concurrencies, by dotted path
    concurrencies: tuple[int, ...] = ()  # only of a listed load
    evaluation: bool = False  # it comes from the recipe's `evaluations`
    isl: Optional[int] = None
    osl: Optional[int] = None
    prefix_ratio: float = 0
    dataset: Optional[str] = None


class PlannedMeasurement(NamedTuple):
    id: str
    load: LoadFacts
    concurrency: Optional[int]


@value_class
class Facts:
    name: str  # unique in the run, and the name of its folder
    deployment_id: str  # from all that decides what the servers are
    loads: tuple[LoadFacts, ...]  # in the order in which they are sent
    format: int = FORMAT
    recipe_name: str = ""  # its recipe's `name`, which other points may share
    repeat: int = 0
    batch: int = 1
    job: str = ""
    file: str = ""
    group: str = ""
    zip_index: int = 0
    topology: str = ""  # 1p17d, or 2a for two aggregated workers
    nodes: int = 0
    gpus_per_node: int = 0
    total_gpus: int = 0  # those that work, of which the allocation may hold more; 0 where that is not known
    backend: str = ""
    frontend: str = ""
    benchmark: str = ""  # the type of the recipe's `benchmark`
    prefill: RoleFacts = RoleFacts()
    decode: RoleFacts = RoleFacts()
    agg: RoleFacts = RoleFacts()
    model: str = ""  # the hub's name for it where known, or else the served name
    image: str = ""
    precision: str = ""
    gpu_type: str = ""
    spec_decoding: str = "none"  # or mtp, draft_model
    kv_offload: str = ""  # what keeps KV outside the GPUs, such as hicache; NO_OFFLOAD; or nothing if it is not known
    simulated: bool = False
    profiled: bool = False
    isolated: str = ""  # prefill or decode, if that role ran alone and the figures are no deployment's
    server: str = ""  # the URL of a server that was already up, if the point only sent load
    server_verified: bool = False  # its settings were held against the recipe's
    settings: dict[str, Any] = field(default_factory=dict)  # what the sweep varies: {"decode.max-running-requests": 64}
    deployment: dict[str, Any] = field(default_factory=dict)  # every setting of the servers; secrets masked

    def measurement_id(self, load: LoadFacts, concurrency: Optional[int]) -> str:
        """What was deployed, what was sent, and which repeat it is."""
        content = f"{self.deployment_id}/{load.id}/{concurrency}/{self.repeat}"
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def planned(self) -> list[PlannedMeasurement]:
        return [
            PlannedMeasurement(self.measurement_id(load, concurrency), load, concurrency)
            for load in self.loads
            for concurrency in load.concurrencies or (None,)
        ]

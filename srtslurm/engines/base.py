"""What every engine provides, and the records that it is given and gives back."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from srtslurm.engines.dynamo import Dynamo
from srtslurm.engines.flags import FlagNames, Names, as_parsed, kebab
from srtslurm.engines.ports import PUBLIC_PORT, Ports
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags, Model, as_text
from srtslurm.rundir import tokens
from srtslurm.rundir.records import value_class
from srtslurm.rundir.steps import Call

SESSION_KEEP_ALIVE_S = 900  # longer than a session's pauses
MODEL_PATH = "<model>"  # as a served name: whatever the workers are given as the model
# Likely fixes, for an engine's `fatal`.
READ_TRACEBACK = "read the first traceback in the step's log"
FIND_HUNG_RANK = "a rank hung; look at each rank's last lines, and at the fabric"


@value_class
class Shape:
    """What an engine's settings say about one worker. None means that they leave it to the engine."""

    gpus: int | None = None
    unreadable: str = ""  # why `gpus` cannot be known, if that is so
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    dp_attention: bool = False
    max_batch: int | None = None  # requests at once, over all ranks
    graph_max: int | None = None  # requests that one rank's largest CUDA graph holds
    context: int | None = None
    stream_interval: int = 1
    spec_decoding: str = "none"
    kv_cache_tokens: int | None = None  # over all ranks
    forced_acceptance: float | None = None  # tokens that each speculative step is made to yield


@value_class
class Worker:
    role: str
    index: int
    nodes: tuple[int, ...]
    gpus: tuple[int, ...]  # on each node


@value_class
class Pool:
    """The workers of one role."""

    role: str
    args: Flags  # for its command
    effective: Flags  # what the engine will make of those and the role's extra arguments
    shape: Shape
    workers: tuple[Worker, ...]
    kv_events: dict[str, Any] | None = None
    alone: bool = False  # the role is measured without the other
    uses_store: bool = False  # the recipe gives it settings for a Mooncake store

    @property
    def mode(self) -> str:
        """Its part in KV transfer: prefill, decode, or agg for none."""
        return "agg" if self.alone else self.role

    @property
    def mode_flags(self) -> list[str]:
        return [] if self.mode == "agg" else ["--disaggregation-mode", self.mode]


@dataclass(frozen=True)
class Registry:
    """Where workers announce themselves to a router that is not given their addresses."""

    connector: str
    host: str
    port: str


@value_class
class Serving:
    """What the workers of a point have in common."""

    model: str  # its path in the container, or its name on the hub
    served_name: str
    gpus_per_node: int
    gpu_type: str = ""
    image: str = ""
    dynamo: Dynamo | None = None  # None: each worker is the engine's own HTTP server
    public_host: str = ""  # set when there is no router, and the one worker listens here on the public port
    registry: Registry | None = None
    sessions: bool = False  # clients hold conversations, with long pauses between their requests
    empties_caches: bool = False  # a client will ask the workers to empty their caches between its measurements

    def listen(self, node: int, ports: Ports) -> tuple[str, str]:
        """The address and port for a worker's own HTTP server."""
        if self.public_host:
            return self.public_host, tokens.port(PUBLIC_PORT)
        return tokens.ip(node), ports.http(node)


@dataclass
class ServerProcess:
    """One launch of a worker: the whole of it, or its share on one node."""

    argv: list[str]
    nodes: tuple[int, ...]
    worker: Worker
    gpus: tuple[int, ...]  # on each node
    env: dict[str, str] = field(default_factory=dict)  # wiring, which wins over the recipe's environment
    defaults: dict[str, str] = field(default_factory=dict)  # variables that the recipe's win over
    ports: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    wrapper: tuple[str, ...] = ()  # see rundir.steps.Step
    unset: tuple[str, ...] = ()
    leads: bool = True  # it takes requests, as opposed to following another process
    ranks: int = 1  # the data-parallel ranks behind its server that a router can ask for, numbered from 0
    own_metrics: bool = False  # though it follows, the leader's figures leave out its ranks
    http: str = ""  # the port of its own server
    scheme: str = "http"
    system: str = ""  # under Dynamo, the port of its metrics and controls
    bootstrap: str = ""  # the port where decode workers fetch a prefill worker's KV cache
    drained: str = ""  # see rundir.steps.Step
    masked: bool = True  # it finds its GPUs through the visible-devices variable
    srun_options: dict[str, str] = field(default_factory=dict)

    @property
    def role(self) -> str:
        return self.worker.role

    @property
    def serves_http(self) -> bool:
        return bool(self.http) and self.scheme == "http" and not self.system

    @property
    def address(self) -> str:
        return f"{tokens.ip(self.nodes[0])}:{self.http}"


@dataclass(frozen=True)
class Profile:
    """How to profile a role. With `start`, the benchmark posts it to each worker as a measurement begins."""

    args: Flags = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    start: dict[str, Any] | None = None
    rank_file_variables: tuple[str, ...] = ()  # each is set to a JSON file that is one rank's own


@dataclass(frozen=True)
class CounterNames:
    """Patterns for the Prometheus counters that are held against what a client sent. See rundir.steps.Audit."""

    requests: str = ""
    cache_hits: str = ""  # prompt tokens that were found in a cache
    cache_queries: str = ""  # prompt tokens


class Engine(Model):
    """A recipe's `engine` section, and how to run workers of that type."""

    type: str
    acceptance_length: float | None = Field(
        None, ge=1, le=64, description="Make each speculative step yield this many tokens, whatever the drafts are."
    )

    frontends: ClassVar[tuple[str, ...]] = ()  # the types of frontend that can serve its workers
    frontend_alone: ClassVar[str] = ""  # the type that serves one role alone, if the engine can run so
    decode_alone_fields: ClassVar[dict[str, Any]] = {}  # what a request to a decode worker alone must add
    flag_names: ClassVar[FlagNames] = FlagNames()
    distribution: ClassVar[str] = ""  # the Python package whose version is recorded
    repository: ClassVar[str] = ""  # of its own images, whose tags give its version
    # From each version on, the Dynamo release to install if the recipe names none. Before the first, 0.8.0 works.
    dynamo_releases: ClassVar[dict[tuple[int, ...], str]] = {}
    simulated: ClassVar[bool] = False  # its figures say nothing about GPUs
    uses_mpi: ClassVar[bool] = False  # a worker is one launch, with a task for each GPU
    flush_path: ClassVar[str] = ""  # a POST here empties its prefix cache
    metrics_path: ClassVar[str] = "/metrics"  # on its own server
    sums: ClassVar[dict[str, str]] = {}  # see rundir.steps.Scrape
    means: ClassVar[dict[str, str]] = {}
    counters: ClassVar[CounterNames] = CounterNames()
    log_facts: ClassVar[dict[str, str]] = {}
    # The parallel sizes that it logs as it starts, each named as in `logged_sizes`.
    size_patterns: ClassVar[dict[str, str]] = {}
    size_variables: ClassVar[tuple[str, ...]] = ()  # variables that can change its parallelism
    fatal: ClassVar[dict[str, str]] = {}  # lines that it prints only when it cannot go on serving, to the likely fix
    cache_variables: ClassVar[dict[str, str]] = {}  # each says where it keeps compiled kernels; to a name for them
    must_agree: ClassVar[tuple[str, ...]] = ()  # settings that prefill and decode cannot differ in
    prefill_sees_output: ClassVar[bool] = False  # a prefill worker refuses requests whose output would not fit
    parser_check: ClassVar[str] = ""  # Python that passes sys.argv[1:] through the image's own parser

    def release(self, image: str) -> tuple[int, ...]:
        """Its version in that image, or nothing if the tag does not say."""
        if not self.repository:
            return ()
        match = re.search(rf"{self.repository}[\w-]*[:+]v(\d+)\.(\d+)\.(\d+)", image)
        return tuple(map(int, match.groups())) if match else ()

    def dynamo_for(self, image: str) -> str | None:
        """The Dynamo release that starts in that image, if the default one does not."""
        release = self.release(image)
        fitting = [dynamo for since, dynamo in self.dynamo_releases.items() if release >= since]
        return fitting[-1] if fitting else None

    def settings(self, args: Flags) -> Flags:
        """A role's `args` in the one spelling that the other methods expect."""
        return kebab(args)

    def effective(self, args: Flags, extra_args: Sequence[str]) -> Flags:
        """What its parser will make of a role's settings, followed by its extra arguments."""
        return as_parsed(self.flag_names, args, extra_args)

    @abstractmethod
    def shape(self, args: Flags) -> Shape:
        """Reads from the effective settings what one worker will be."""

    def filling(self, effective: Flags, gpus: int) -> Flags:
        """The flags to add to a role's, for an engine whose workers use all their GPUs unless told otherwise."""
        return {}

    def forced_acceptance(self, effective: Flags, env: dict[str, str]) -> object:
        """The acceptance length that a role's workers will be forced to, by our key or by hand, as it is written."""
        return None

    def services(self, effective: Flags) -> tuple[str, ...]:
        """The types of service that these settings need, whether or not the recipe lists them."""
        return ()

    def flush(self, process: ServerProcess, serving: Serving) -> Call | None:
        """The request that empties a worker's prefix cache, if it takes one."""
        if self.flush_path and process.serves_http:
            return Call(f"http://{process.address}{self.flush_path}", {})
        return None

    def offload_backend(self, effective: Flags) -> str:
        """What keeps KV outside the GPUs under these settings, by InferenceX's name for it, or nothing."""
        return ""

    def outlives_flush(self, effective: Flags) -> bool:
        """Whether these settings keep KV somewhere that `flush` does not reach."""
        return bool(self.offload_backend(effective))

    def logged_sizes(self, shape: Shape) -> dict[str, int]:
        """What `size_patterns` must find in the log of a worker of that shape."""
        return {}

    def with_batch(self, args: Flags, batch: int) -> Flags:
        """A role's `args`, changed so that one worker runs that many requests at once, within CUDA graphs."""
        raise RecipeError(Problem("engine", f"the batch size of {self.type} cannot be set", "choose another engine"))

    def prefetches_weights(self, args: Flags) -> bool:
        """Whether these settings leave nothing to gain by reading the weights ahead of it."""
        return False

    @abstractmethod
    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        """The processes of a role's workers, by worker and then by rank."""

    def served_name(self, args: Flags) -> str | None:
        names = args.get("served-model-name")
        if isinstance(names, list) and names:
            return as_text(names[0])
        return as_text(names) or None

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        """Finds what is wrong with a role. Keys are within the role's `args`, unless they start with a slash."""
        yield from ()

    def changed_defaults(self, shape: Shape) -> Iterator[Problem]:
        """Notes the options that the recipe leaves out, and whose defaults were others in older srt-slurm."""
        yield from ()

    def profile(self, kind: str, start_step: int, steps: int, folder: str) -> Profile:
        raise RecipeError(Problem("profiling.type", f"{self.type} cannot be profiled with {kind}", "choose another"))

    def shares_nodes(self, total_gpus: int, gpus_per_node: int) -> bool:
        """Whether its options put prefill and decode on as few nodes as hold them."""
        return False

    @property
    def starts_per_node(self) -> int:
        """How many workers may load on one node at once; 0 is all."""
        return 0

    @property
    def announces(self) -> str:
        """The name of the KV connector through which its workers register with a router, if they do."""
        return ""


def over_ranks(per_rank: int | None, ranks: int) -> int | None:
    """Turns a limit that each rank has into the worker's."""
    return per_rank * ranks if per_rank else None


def dynamo_too_old(serving: Serving, fitting: str | None) -> Problem:
    cause = f"the Dynamo that would be installed is too old to start in {serving.image}"
    return Problem("/dynamo.source", cause, f"set dynamo.source to {{pypi: {fitting}}}", "warning")


def wiring_problems(pool: Pool, names: FlagNames, serving: Serving) -> Iterator[Problem]:
    """Reports the flags that the plan sets itself, where the recipe's value would be dropped or would mislead."""
    mode = pool.args.get("disaggregation-mode")
    if mode not in (None, "null", pool.role):
        yield Problem("disaggregation-mode", f"the {pool.role} role is given the mode {mode}", "remove the flag")
    for name in pool.effective.keys() & names.model:
        if as_text(pool.effective[name]).rstrip("/") in (serving.model, "/model"):
            continue
        if pool.args.get(name) == pool.effective[name]:
            yield Problem(name, f"{name} is ignored: workers load model.path", "remove the flag", "warning")
        else:
            yield Problem(name, f"{name} would load another model than the results name", "set model.path instead")


def unseen_file(names: FlagNames, args: Flags, sizes: Sequence[Names]) -> str:
    """Says so if a file of settings could hold one of these sizes. The command line wins over such a file."""
    unstated = [size[0] for size in sizes if args.keys().isdisjoint(size)]
    if unstated and args.keys() & names.config_file:
        return f"its config file may set {' or '.join(unstated)}"
    return ""

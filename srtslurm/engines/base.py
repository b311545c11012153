"""What every engine provides, and the records that it is given and gives back."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from srtslurm.engines.dynamo import Dynamo
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags, Model, as_text
from srtslurm.rundir import tokens

PUBLIC_PORT = 8000
MODEL_PATH = "<model>"  # as a served name: whatever the workers are given as the model


class Ports:
    """Hands out each port once in a job, so that the same plan can run on one machine. All are below 32768,
    where the kernel starts giving ports to outgoing connections."""

    def __init__(self) -> None:
        self._next, self._next_http = 25000, 10000

    def block(self, size: int) -> int:
        self._next += size
        return self._next - size

    def take(self, count: int = 1) -> list[str]:
        first = self.block(count)
        return [tokens.port(number) for number in range(first, first + count)]

    def one(self) -> str:
        return tokens.port(self.block(1))

    def http(self) -> str:
        # SGLang derives further ports from its HTTP port, at +233 and up. This stride keeps them clear.
        self._next_http += 32
        return tokens.port(self._next_http - 32)


@dataclass(frozen=True)
class Shape:
    """What an engine's settings say about one worker. None means that they leave it to the engine."""

    gpus: int | None = None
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


@dataclass(frozen=True)
class Worker:
    role: str
    index: int
    nodes: tuple[int, ...]
    gpus: tuple[int, ...]  # on each node


@dataclass(frozen=True)
class Pool:
    """The workers of one role."""

    role: str
    args: Flags
    shape: Shape
    workers: tuple[Worker, ...]
    kv_events: dict[str, Any] | None = None

    @property
    def mode_flags(self) -> list[str]:
        return [] if self.role == "agg" else ["--disaggregation-mode", self.role]


@dataclass(frozen=True)
class Registry:
    """Where workers announce themselves to a router that is not given their addresses."""

    connector: str
    host: str
    port: str


@dataclass(frozen=True)
class Serving:
    """What the workers of a point have in common."""

    model: str  # its path in the container, or its name on the hub
    served_name: str
    ports: Ports
    gpus_per_node: int
    gpu_type: str = ""
    image: str = ""
    dynamo: Dynamo | None = None  # None: each worker is the engine's own HTTP server
    public_host: str = ""  # set when there is no router, and the one worker listens here on the public port
    registry: Registry | None = None

    def listen(self, node: int) -> tuple[str, str]:
        if self.public_host:
            return self.public_host, tokens.port(PUBLIC_PORT)
        return tokens.ip(node), self.ports.http()


@dataclass
class ServerProcess:
    """One launch of a worker or a router."""

    argv: list[str]
    nodes: tuple[int, ...]
    worker: Worker | None = None
    gpus: tuple[int, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # wiring, which wins over the recipe's environment
    defaults: dict[str, str] = field(default_factory=dict)  # variables that the recipe's win over
    ports: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    wrapper: tuple[str, ...] = ()  # see runtime.spec.Step
    unset: tuple[str, ...] = ()
    leads: bool = True  # it takes requests, as opposed to following another process
    own_metrics: bool = False  # though it follows, the leader's figures leave out its ranks
    http: str = ""  # the port of its own server
    scheme: str = "http"
    system: str = ""  # under Dynamo, the port of its metrics and controls
    bootstrap: str = ""  # the port where decode workers fetch a prefill worker's KV cache
    masked: bool = True  # it finds its GPUs through the visible-devices variable
    srun_options: dict[str, str] = field(default_factory=dict)

    @property
    def role(self) -> str:
        return self.worker.role if self.worker else "frontend"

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


class Engine(Model):
    """A recipe's `engine` section, and how to run workers of that type."""

    type: str

    distribution: ClassVar[str] = ""  # the Python package whose version is recorded
    repository: ClassVar[str] = ""  # of its own images, whose tags give its version
    # From each version on, the Dynamo release to install if the recipe names none. Before the first, 0.8.0 works.
    dynamo_releases: ClassVar[dict[tuple[int, ...], str]] = {}
    simulated: ClassVar[bool] = False  # its figures say nothing about GPUs
    uses_mpi: ClassVar[bool] = False  # a worker is one launch, with a task for each GPU
    flush_path: ClassVar[str] = ""  # a POST here empties its prefix cache
    metrics_path: ClassVar[str] = "/metrics"  # on its own server
    sums: ClassVar[dict[str, str]] = {}  # see runtime.spec.Scrape
    means: ClassVar[dict[str, str]] = {}
    log_facts: ClassVar[dict[str, str]] = {}
    fatal: ClassVar[dict[str, str]] = {}
    # Its names for the settings that people tune, by what they mean. Each takes one value.
    vocabulary: ClassVar[dict[str, str]] = {}
    must_agree: ClassVar[tuple[str, ...]] = ()  # settings that prefill and decode cannot differ in
    prefill_sees_output: ClassVar[bool] = False  # a prefill worker refuses requests whose output would not fit
    parser_check: ClassVar[str] = ""  # Python that passes sys.argv[1:] through the image's own parser

    def release(self, image: str) -> tuple[int, ...]:
        """Its version in that image, or nothing if the tag does not say."""
        match = self.repository and re.search(rf"{self.repository}[\w-]*[:+]v(\d+)\.(\d+)\.(\d+)", image)
        return tuple(map(int, match.groups())) if match else ()

    def dynamo_for(self, image: str) -> str | None:
        return next((to for since, to in reversed(self.dynamo_releases.items()) if self.release(image) >= since), None)

    def settings(self, args: Flags) -> Flags:
        """A role's `args` in the one spelling that the other methods expect."""
        return kebab(args)

    @abstractmethod
    def shape(self, args: Flags) -> Shape: ...

    @abstractmethod
    def launch(self, pool: Pool, serving: Serving) -> list[ServerProcess]: ...

    def served_name(self, args: Flags) -> str | None:
        names = args.get("served-model-name")
        return as_text(names[0] if isinstance(names, list) and names else names) or None

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        """Keys are within the role's `args`, unless they start with a slash."""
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


def kebab(args: Flags) -> Flags:
    """Flag names without dashes in front and with dashes inside. What follows a dot is a field, and is kept."""
    named = {}
    for name, value in args.items():
        if "_" in name or name[:1] == "-":
            head, dot, rest = name.removeprefix("--").partition(".")
            name = head.replace("_", "-") + dot + rest
        named[name] = value
    return named


def flags(args: Flags, skip: Collection[str] = ()) -> list[str]:
    """True is a bare flag, false and null are none, a list is several values, and a mapping is JSON."""
    words: list[str] = []
    for name, value in sorted(args.items()):
        if value is False or value is None or name in skip:
            continue
        words.append(name if name[:1] == "-" else f"--{name}")
        if isinstance(value, list):
            words += map(as_text, value)
        elif value is not True:
            words.append(as_text(value))
    return words


def number(args: Flags, *names: str) -> int | None:
    """A whole-number setting that goes by any of these names."""
    first, found = "", 0
    for name in names:
        if (value := args.get(name)) is None:
            continue
        if type(value) is not int and not str(value).removeprefix("-").isdecimal():
            shown = "a list" if isinstance(value, list) else repr(as_text(value))
            raise RecipeError(Problem(name, f"{name} is {shown}, not a whole number", "write one"))
        if first and int(value) != found:
            raise RecipeError(Problem(name, f"{first} and {name} are one setting, with two values", "keep one"))
        first, found = name, int(value)
    return found if found > 0 else None


def dynamo_too_old(serving: Serving, fitting: str | None) -> Problem:
    cause = f"the Dynamo that would be installed is too old to start in {serving.image}"
    return Problem("/dynamo.source", cause, f"set dynamo.source to {{pypi: {fitting}}}", "warning")


def wiring_problems(pool: Pool, model_flags: Sequence[str], serving: Serving) -> Iterator[Problem]:
    """Flags that the plan sets itself are dropped from a recipe; these are the ones where that could surprise."""
    mode = pool.args.get("disaggregation-mode")
    if mode not in (None, "null", pool.role):
        yield Problem("disaggregation-mode", f"the {pool.role} role is given the mode {mode}", "remove the flag")
    for name in model_flags:
        if as_text(pool.args.get(name, serving.model)).rstrip("/") not in (serving.model, "/model"):
            yield Problem(name, f"{name} is ignored: workers load model.path", "remove the flag", "warning")

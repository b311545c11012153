"""What each client is to do. The planner writes one of these as JSON."""

from dataclasses import dataclass
from typing import Any, Optional

from srtslurm.evals.prompt_cache import PromptCache
from srtslurm.rundir.steps import Call, Scrape


@dataclass(frozen=True)
class Destination:
    """Where a client sends its requests, and where it leaves its files."""

    url: str
    model: str  # the name that requests give
    output: str  # its own folder under the point's logs
    scratch: str
    simulated: bool
    export: str = ""  # a folder that is given a copy of lm-eval's files


@dataclass(frozen=True)
class Spec:
    to: Destination


@dataclass(frozen=True)
class Tool:
    """Another project's program."""

    program: str
    packages: tuple[str, ...]
    exact: bool = False  # the recipe chose the package, so a program on the PATH will not do
    cache: str = ""  # the site's cache, as the step sees it
    entry: str = ""  # where in it the packages are kept


@dataclass(frozen=True)
class Questions:
    """The settings of a task in questions.py."""

    kind: str
    file: Optional[str]
    count: Optional[int]
    categories: tuple[str, ...] = ()
    longest: Optional[int] = None  # tokens in a question
    tokenizer: Optional[str] = None


@dataclass(frozen=True)
class TaskChoice:
    """What lm-eval is to ask."""

    names: tuple[str, ...]  # the first is the headline
    options: tuple[str, ...] = ()  # for lm-eval's command line
    questions: Optional[Questions] = None


@dataclass(frozen=True)
class Evaluation(Spec):
    tasks: TaskChoice
    tokenizer: Optional[str]  # only for tasks that may score by log-probability
    context: Optional[int]
    tool: Tool
    concurrency: int
    chat: bool
    repeat: int
    max_tokens: int
    sampling: dict[str, Any]  # passed on to lm-eval
    metric: Optional[str]
    min_score: Optional[float]


@dataclass(frozen=True)
class Verification(Spec):
    point: str
    checks: tuple[str, ...]
    context: Optional[int]
    max_tokens: int
    scrapes: tuple[Scrape, ...]


@dataclass(frozen=True)
class Invocation:
    """One run of another project's load generator, which gives one measurement."""

    folder: str
    concurrency: Optional[int]
    argv: list[str]


@dataclass(frozen=True)
class Trace:
    path: str
    url: str = ""  # where to fetch it from, if it is not there
    send_all: bool = False  # no flag says when a measurement ends, so each sends every session once
    exports_all: bool = False  # no flag adds a warm-up, or cuts off the requests that are under way


@dataclass(frozen=True)
class Replay(Spec):
    """Measurements by another project's load generator."""

    client: str  # aiperf or sglang
    invocations: list[Invocation]
    before: list[Call]  # sent ahead of each measurement
    tool: Optional[Tool] = None
    tokenizer: str = ""
    trace: Optional[Trace] = None
    seed_flag: str = ""  # if given, each measurement gets a seed that no earlier run had


@dataclass(frozen=True)
class Agentic(Spec):
    tool: Tool
    point: str
    source: str  # a folder of traces if `local`, and otherwise the hub's name for the official corpus
    local: bool
    tokenizer: str
    context: Optional[int]
    data_flags: list[str]
    load_flags: list[str]
    duration_s: int
    warmup_calls: int
    concurrencies: tuple[int, ...]  # with `slo`, one value: the upper bound of the search
    slo: dict[str, float]
    fresh_workers: bool
    reset: list[Call]  # sent ahead of each measurement, to empty the caches
    before: list[Call]  # likewise, to start profilers
    metrics_urls: list[str]
    pool: PromptCache
    wait_for_go: bool  # start the client, then wait for a line on standard input before the first request


@dataclass(frozen=True)
class WorkspaceEvaluation(Spec):
    workspace: str  # an InferenceX checkout
    port: str
    min_score: Optional[float]
    command: tuple[str, ...] = ()  # without one, the checkout's library is called


@dataclass(frozen=True)
class MeteredGpu:
    url: str  # of its node's meter
    host: str
    index: int
    role: str
    worker: int
    rank: int  # of its node, in that worker


@dataclass(frozen=True)
class PowerLog:
    point: str
    load: str  # the one whose measurements get windows
    benchmark: str
    gpus: list[MeteredGpu]
    interval_s: float
    required: bool
    exporter_image: str
    producer: str

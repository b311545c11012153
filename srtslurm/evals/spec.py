"""What each client is to do. The planner writes one of these as JSON."""

from dataclasses import dataclass
from typing import Any, Optional

from srtslurm.rundir.steps import Call, Scrape


@dataclass(frozen=True)
class Destination:
    """Where a client sends its requests, and where it leaves its files."""

    url: str
    model: str  # the name that requests give
    output: str  # its own folder under the point's logs
    scratch: str
    simulated: bool


@dataclass(frozen=True)
class Spec:
    to: Destination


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
    package: Optional[str]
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


@dataclass(frozen=True)
class Replay(Spec):
    """Measurements by another project's load generator."""

    tool: str  # aiperf or sglang
    invocations: list[Invocation]
    before: list[Call]  # sent ahead of each measurement
    package: Optional[str] = None
    tokenizer: str = ""
    trace: Optional[Trace] = None

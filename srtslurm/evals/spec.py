"""What each client is to do. The planner writes one of these as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Client:
    url: str
    model: str  # the name that requests give
    output: str  # its folder under the point's logs
    scratch: str
    simulated: bool


@dataclass(frozen=True)
class Evaluation(Client):
    tasks: list[str]
    tokenizer: str | None  # only for tasks that may score by log-probability
    context: int | None
    package: str | None
    concurrency: int
    chat: bool
    repeat: int
    options: list[str]  # for lm-eval's command line
    generation: dict[str, Any]
    metric: str | None
    min_score: float | None
    questions: dict[str, Any] = field(default_factory=dict)  # settings of a task in questions.py


@dataclass(frozen=True)
class Verification(Client):
    point: str
    checks: list[str]
    context: int | None
    max_tokens: int
    scrapes: list[dict[str, Any]]


@dataclass(frozen=True)
class Replay(Client):
    """Measurements by another project's load generator."""

    tool: str  # aiperf or sglang
    runs: list[dict[str, Any]]  # {"folder", "concurrency", "argv"}
    before: list[dict[str, Any]]  # see loadgen.spec.Load
    package: str | None = None
    tokenizer: str = ""
    trace: str = ""
    trace_url: str = ""  # where to fetch the trace from

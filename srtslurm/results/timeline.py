"""Where one attempt's time went. Phases that overlap are counted once, along the path that the start waited for."""

from collections.abc import Iterable

from srtslurm.rundir.state import Phase, State, StepState

PHASES = {
    "import": "import",
    "install": "install",
    "weights": "weights",
    "compile": "compile",
    "capture": "graph capture",
    "waiting": "waiting",
    "warmup": "warm-up",
    "measuring": "measuring",
    "stopping": "stopping",
    "unexplained": "unexplained",
}  # in order, each to its title

_LOGGED = {"weights": "weights_s", "compile": "compile_s", "capture": "capture_s"}  # to the engines' log facts
_AFTER_START = {Phase.WARMUP: "warmup", Phase.MEASURE: "measuring", Phase.IDLE: "waiting", Phase.STOP: "stopping"}
_WORKER_ROLES = ("prefill", "decode", "agg")
_IMPORTS = ("import", "fetch-model")
_BESIDE_THE_START = ("read-ahead", "keep-kernels-")  # the workers do not wait for these

Span = tuple[float, float]


def phase_seconds(state: State, ended: float) -> dict[str, float]:
    """The seconds of each phase. They add up to the time from the attempt's start to `ended`."""
    seconds = dict.fromkeys(PHASES, 0.0)
    phases = [Phase.SETUP, *(mark.phase for mark in state.timeline)]
    starts = [state.started, *(mark.start for mark in state.timeline)]
    starting: list[Span] = []
    for phase, start, end in zip(phases, starts, [*starts[1:], ended], strict=True):
        if phase in _AFTER_START:
            seconds[_AFTER_START[phase]] += max(end - start, 0)
        elif end > start:
            starting.append((start, end))
    left = _length(starting)
    if starting:
        for name, duration in _start_phases(state, starting[-1][1]).items():
            taken = min(max(duration, 0), left)
            seconds[name] += taken
            left -= taken
    seconds["unexplained"] = left
    return seconds


def warm_start(state: State) -> bool | None:
    """Whether every worker started from cached kernels, or None if the kernel cache was not in use."""
    counts = [step.log_facts.get("restored_kernel_files") for step in _workers(state)]
    if all(count is None for count in counts):
        return None
    return all(counts)


def _start_phases(state: State, serving: float) -> dict[str, float]:
    workers = [step for step in _workers(state) if step.started and not step.kept]
    slowest = max(workers, key=lambda step: (step.started or 0) + _logged_s(step), default=None)
    launched = slowest.started if slowest and slowest.started else serving
    setup = {
        name: (step.started, min(step.ready or launched, launched))
        for name, step in state.steps.items()
        if step.role == "setup" and step.started and not name.startswith(_BESIDE_THE_START)
    }
    importing_s = _length(span for name, span in setup.items() if name in _IMPORTS)
    seconds = {"import": importing_s, "install": _length(setup.values()) - importing_s}
    if slowest:
        seconds |= {name: slowest.log_facts.get(fact, 0) for name, fact in _LOGGED.items()}
        seconds["waiting"] = serving - max(step.ready or serving for step in workers)  # for routers and registration
    return seconds


def _workers(state: State) -> list[StepState]:
    return [step for step in state.steps.values() if step.role in _WORKER_ROLES]


def _logged_s(step: StepState) -> float:
    return sum(step.log_facts.get(fact, 0) for fact in _LOGGED.values())


def _length(spans: Iterable[Span]) -> float:
    """The time that at least one of these covers."""
    total = 0.0
    covered_until = float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    return total

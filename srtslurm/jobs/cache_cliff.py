"""Warns before the queue of agentic loads whose sessions will outgrow the workers' KV cache."""

import functools
from collections.abc import Iterator
from pathlib import Path

from srtslurm.benchmarks.agentx import AgentX
from srtslurm.cache.store import Cache
from srtslurm.errors import UserError
from srtslurm.evals.agentx import cliff, memory
from srtslurm.evals.agentx.traces import Corpus, read_corpus, trace_files
from srtslurm.planning.checks.examine import ValidPoint
from srtslurm.planning.target import base_target
from srtslurm.recipe.findings import Finding
from srtslurm.sweep import Sweep


def cliff_warnings(sweep: Sweep, cache_dir: Path) -> list[Finding]:
    """A point is judged if its flags state the cache's size, or if an earlier run of its deployment logged that."""
    if sweep.site.simulate:
        return []
    judge = _Judge(Cache(cache_dir))
    return [finding for point in sweep.valid_points if not point.repeat for finding in judge.warnings(point)]


class _Judge:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._corpora: dict[str, Corpus | None] = {}
        self._cliff = functools.cache(self._find_cliff)  # many points of a sweep ask the same

    def warnings(self, point: ValidPoint) -> Iterator[Finding]:
        for benchmark in point.context.recipe.benchmarks:
            if isinstance(benchmark, AgentX) and (message := self._judge(point, benchmark)):
                where = point.raw.where(("benchmark", "concurrencies"))
                yield Finding("warning", where, message, [point.facts.name], "benchmark.concurrencies")

    def _judge(self, point: ValidPoint, benchmark: AgentX) -> str:
        target = base_target(point.context)
        earlier = memory.recall_deployment(self._cache, point.facts)
        capacity = earlier.capacity_tokens if earlier else target.prompt_cache.stated_tokens
        if not capacity or not benchmark.measured:
            return ""
        pace = earlier.seconds_per_token if earlier else None
        schedule = cliff.Schedule(benchmark.duration_s, benchmark.warmup_calls, pace)
        source = benchmark.source(target)
        edge = self._cliff(source, bool(benchmark.traces), benchmark.context(target), schedule, capacity)
        beyond = [str(lanes) for lanes in benchmark.measured if edge and lanes >= edge]
        if not edge or not beyond:
            return ""
        cause = f"{cliff.describe_cliff(edge, capacity)}, so expect far longer first tokens at {', '.join(beyond)}"
        return f"{cause}; use fewer lanes, or add workers or KV offload, which this prediction does not count"

    def _find_cliff(
        self, source: str, local: bool, context: int | None, schedule: cliff.Schedule, capacity: int
    ) -> int | None:
        whole = self._corpus(source, local)
        corpus = whole.within(context) if whole else None
        if not corpus or not corpus.sessions:
            return None
        return cliff.find_cliff(corpus, schedule, capacity)

    def _corpus(self, source: str, local: bool) -> Corpus | None:
        """None for the official corpus until a job has fetched it, and for traces that only the nodes can read."""
        if source not in self._corpora:
            try:
                self._corpora[source] = memory.recall_corpus(self._cache, source, local)
                if local and self._corpora[source] is None:
                    self._corpora[source] = read_corpus(trace_files(Path(source)))
            except (UserError, OSError):
                self._corpora[source] = None
        return self._corpora[source]

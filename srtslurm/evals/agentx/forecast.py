"""The prediction that goes beside a measurement, from the KV capacity that this job's workers have logged."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError
from srtslurm.evals.agentx import cliff, memory
from srtslurm.evals.spec import Agentic
from srtslurm.rundir.layout import PointDir
from srtslurm.rundir.points import read_facts, read_state


@dataclass(frozen=True)
class Prediction:
    """Its fields are columns."""

    kv_capacity_tokens: int | None = None
    predicted_cache_hit_rate: float | None = None
    predicted_cliff_concurrency: int | None = None


def forecast(spec: Agentic, lanes: int) -> Prediction:
    """Never raises for a file, since an hour's measurement must not be lost to its footnote."""
    if spec.to.simulated:
        return Prediction()
    try:
        return _forecast(spec, lanes)
    except (UserError, OSError) as error:
        print(f"warning: the cache's hit rate cannot be predicted: {error}", flush=True)
        return Prediction()


def _forecast(spec: Agentic, lanes: int) -> Prediction:
    point = PointDir(Path(spec.point))
    capacity = _capacity(spec, point)
    if not capacity:
        return Prediction()
    cache = memory.site_cache(spec)
    earlier = memory.recall_deployment(cache, read_facts(point))
    whole = memory.recall_corpus(cache, spec.source, spec.local)
    corpus = whole.within(spec.context) if whole else None
    if not corpus or not corpus.sessions:
        return Prediction(capacity)
    schedule = cliff.Schedule(spec.duration_s, spec.warmup_calls, earlier.seconds_per_token if earlier else None)
    rates = cliff.hit_rates(corpus, schedule, lanes, capacity)
    edge = cliff.find_cliff(corpus, schedule, capacity)
    print(f"{rates.predicted:.1%} of the prompts' tokens are predicted to hit, of a possible {rates.possible:.1%}")
    if edge and rates.past_cliff:
        print(f"warning: {cliff.describe_cliff(edge, capacity)}", flush=True)
    return Prediction(capacity, rates.predicted, edge)


def learn(spec: Agentic, prediction: Prediction, figures: dict[str, Any]) -> None:
    """Keep what a sound measurement showed, for the next one's prediction and for warnings before the queue."""
    if not prediction.kv_capacity_tokens or not figures["total_output_tokens"]:
        return
    reply_s = figures["mean_e2el_ms"] / 1000 * figures["completed"]
    experience = memory.Experience(prediction.kv_capacity_tokens, reply_s / figures["total_output_tokens"])
    with contextlib.suppress(UserError, OSError):
        memory.remember_deployment(memory.site_cache(spec), read_facts(PointDir(Path(spec.point))), experience)


def _capacity(spec: Agentic, point: PointDir) -> int | None:
    """Of all the workers that read prompts. Each of their ranks logs its own share."""
    pool = spec.pool
    state = read_state(point)
    steps = [step for step in state.steps.values() if step.role == pool.role] if state else []
    logged = [step.log_facts["kv_cache_tokens"] for step in steps if "kv_cache_tokens" in step.log_facts]
    if logged:
        return int(min(logged)) * pool.ranks
    return pool.stated_tokens

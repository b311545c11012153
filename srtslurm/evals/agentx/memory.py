"""What jobs leave in the site's cache for predicting the cliff: the sessions, and each deployment's size and pace."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from srtslurm.cache.entries import digest
from srtslurm.cache.store import LIMIT_VARIABLE, Cache
from srtslurm.evals.agentx.traces import Corpus, read_corpus, trace_files
from srtslurm.evals.spec import Agentic
from srtslurm.rundir import records
from srtslurm.rundir.facts import Facts, content_id
from srtslurm.rundir.measurement import fingerprint_of

_SESSIONS = "sessions.json"
_EXPERIENCE = "experience.json"


def site_cache(spec: Agentic) -> Cache:
    return Cache(Path(spec.tool.cache), int(os.environ.get(LIMIT_VARIABLE, 0)))


def hub_cache(spec: Agentic) -> Path:
    """Where the client downloads the official corpus: the user's choice, or else this node's disk."""
    if os.environ.get("HF_HUB_CACHE"):
        return Path(os.environ["HF_HUB_CACHE"])
    if os.environ.get("HF_HOME"):
        return Path(os.environ["HF_HOME"], "hub")
    if os.environ.get("HF_HUB_OFFLINE", "0") != "0":  # it can only be where it was downloaded to by default
        return Path.home() / ".cache/huggingface/hub"
    return Path(spec.to.scratch, "hub")


def corpus_key(source: str, local: bool) -> str:
    """`source` is a folder of traces if `local`, and otherwise the hub's name for a corpus."""
    if not local:
        return digest(source)
    return digest([(path.name, path.stat().st_mtime, fingerprint_of(path)) for path in trace_files(Path(source))])


def remember_corpus(spec: Agentic) -> None:
    if spec.local:
        files = trace_files(Path(spec.source))
    else:
        repository = hub_cache(spec) / f"datasets--{spec.source.replace('/', '--')}"
        files = sorted({path.name: path for path in repository.glob("snapshots/*/*.jsonl")}.values())
    if not files:
        return
    with site_cache(spec).claim(_corpus_entry(spec.source, spec.local), f"the sessions of {spec.source}") as draft:
        if draft:
            records.write(draft / _SESSIONS, read_corpus(files))


def recall_corpus(cache: Cache, source: str, local: bool) -> Corpus | None:
    entry = cache.find(_corpus_entry(source, local))
    return records.read(Corpus, entry / _SESSIONS) if entry else None


def _corpus_entry(source: str, local: bool) -> str:
    return f"tools/agentx-sessions-{corpus_key(source, local)}"


@dataclass(frozen=True)
class Experience:
    """What a deployment's first agentic measurement showed of it."""

    capacity_tokens: int
    seconds_per_token: float  # of a reply, the wait for its first token included


def remember_deployment(cache: Cache, facts: Facts, experience: Experience) -> None:
    with cache.claim(_deployment_entry(facts), "a deployment's KV capacity and pace") as draft:
        if draft:
            records.write(draft / _EXPERIENCE, experience)


def recall_deployment(cache: Cache, facts: Facts) -> Experience | None:
    entry = cache.find(_deployment_entry(facts))
    return records.read(Experience, entry / _EXPERIENCE) if entry else None


def _deployment_entry(facts: Facts) -> str:
    """By the recipe's settings alone, since a deployment's id is complete only once its image has been looked up."""
    return f"tools/agentx-deployment-{content_id(facts.deployment, facts.gpu_type)}"

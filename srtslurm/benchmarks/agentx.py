"""AgentX: recorded sessions of coding agents, played by that benchmark's official client."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat, model_validator

from srtslurm.benchmarks.base import READY, Benchmark, Target
from srtslurm.benchmarks.client import client_steps, destination, profile_calls, tool
from srtslurm.engines.flags import flags, kebab
from srtslurm.errors import Problem, did_you_mean
from srtslurm.evals.spec import Agentic
from srtslurm.fields import Count, Flags
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

_PACKAGE = "agentx-harness==1.0.12"
_SHORTEST_VALID_S = 900
_LONGEST_CALL = {"cc-traces-weka-062126": 990_016, "cc-traces-weka-062126-256k": 256_000}  # in tokens
_SLO_METRICS = (
    "interactivity",
    "p90_interactivity",
    *(f"{statistic}_e2e_interactivity" for statistic in ("mean", "median", "p75", "p90", "p95")),
    *(
        f"{statistic}_{latency}_ms"
        for latency in ("ttft", "tpot", "e2el")
        for statistic in ("mean", "median", "p75", "p90", "p95")
    ),
)
# The client's flags that follow from the recipe's other keys.
_WIRING = {
    "url": "the deployment",
    "model": "the deployment",
    "concurrency": "concurrencies",
    "benchmark-duration": "duration_s",
    "warmup-requests-per-lane": "warmup_calls",
    "max-context-length": "max_context_length",
    "input-file": "traces",
    "public-dataset": "corpus",
    "output-artifact-dir": "the point's folder",
    "artifact-dir": "the point's folder",
    "profile-export-prefix": "the point's folder",
    "server-metrics": "AIPERF_SERVER_METRICS_URLS in env",
    "api-key": "OPENAI_API_KEY in env",
    "unsafe-override": "traces",
    "scenario": "the type",
}
_HUB_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


class AgentX(Benchmark):
    type: Literal["agentx"] = "agentx"
    duration_s: Count = Field(3600, description="Of each measurement, after its warm-up.")
    traces: str | None = Field(None, description="A folder of your own traces, in place of the official corpus.")
    corpus: Literal["cc-traces-weka-062126", "cc-traces-weka-062126-256k"] = Field(
        "cc-traces-weka-062126", description="The official corpus: whole, or without the calls of over 256,000 tokens."
    )
    max_context_length: Count | None = Field(None, description="Longer traces are left out; by default the workers'.")
    warmup_calls: Count = Field(10, description="Calls that each lane makes before the measurement.")
    workers: Literal["fresh", "reuse"] = Field(
        "fresh", description="Start new workers for each concurrency, as the rules require, or empty their caches."
    )
    slo: dict[str, PositiveFloat] = Field(
        default_factory=dict, description="Limits to search within, in place of `concurrencies`."
    )
    max_concurrency: Count | None = Field(None, description="The most lanes that the search may try.")
    agentx_package: str | None = Field(None, description="Install this, even if agentx is on the PATH.")
    agentx_args: Flags = Field(default_factory=dict, description="Further flags for `agentx profile`.")

    sessions = True

    @model_validator(mode="after")
    def _complete(self) -> "AgentX":
        if self.slo and (self.concurrencies or not self.max_concurrency):
            raise ValueError("an slo search takes one upper bound; give max_concurrency and no concurrencies")
        if not (self.concurrencies or self.slo):
            raise ValueError("there is nothing to measure; give concurrencies, or an slo to search within")
        if self.max_concurrency and not self.slo:
            raise ValueError("max_concurrency bounds a search; add slo, or list concurrencies")
        if self.traces and "corpus" in self.model_fields_set:
            raise ValueError("traces takes the place of the official corpus; remove corpus")
        return self

    @property
    def kind(self) -> LoadKind:
        return LoadKind.SEARCH if self.slo else LoadKind.LISTED

    @property
    def dataset(self) -> str:
        return self.traces or self.corpus

    @property
    def fresh_workers(self) -> bool:
        return self.workers == "fresh"

    @property
    def empties_caches(self) -> bool:
        return self.workers == "reuse"

    @property
    def estimate_s(self) -> float:
        warmup_s = 600
        reload_s = 600 if self.fresh_workers else 0
        return (len(self.measured) or 6) * (self.duration_s + warmup_s + reload_s) - reload_s

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.traces,) if self.traces else ()

    def problems(self, target: Target) -> Iterator[Problem]:
        for name in ("isl", "osl"):
            if getattr(self, name):
                yield Problem(f"benchmark.{name}", "the traces decide the lengths", "remove it")
        for name in self.slo.keys() - set(_SLO_METRICS):
            yield Problem("benchmark.slo", f"agentx has no figure {name}", did_you_mean(name, _SLO_METRICS))
        for name in kebab(self.agentx_args).keys() & _WIRING.keys():
            yield Problem("benchmark.agentx_args", f"{name} follows from {_WIRING[name]}", "remove it")
        if not self.traces and self.duration_s < _SHORTEST_VALID_S:
            cause = f"the client declares a measurement of under {_SHORTEST_VALID_S} s invalid"
            yield Problem("benchmark.duration_s", cause, "raise it, or give your own traces for a trial")
        # On a standing server, the client's marker keeps its sessions apart from all that is cached.
        if self.fresh_workers and target.evaluation and not target.standing:
            cause = "agentx needs workers that have served nothing else"
            yield Problem("benchmark.workers", cause, "make it the recipe's `benchmark`, or give it `workers: reuse`")
        context = self.context(target)
        if not self.traces and context and context < _LONGEST_CALL[self.corpus]:
            cause = f"every trace with a call of over {context:,} tokens is left out, unlike in published results"
            fix = "raise the context length, or choose the corpus that fits it"
            yield Problem("benchmark.corpus", cause, fix, "warning")

    def steps(self, target: Target) -> list[Step]:
        assert target.cache_reset is not None or not self.empties_caches or target.standing or target.simulated
        client, fetch = tool("agentx", (_PACKAGE,), self.agentx_package, replace(target, container=None))
        spec = Agentic(
            to=destination(target),
            tool=client,
            point=tokens.POINT,
            source=self.source(target),
            local=bool(self.traces),
            tokenizer=self._tokenizer(target),
            context=self.context(target),
            data_flags=self._data_flags(target),
            load_flags=self._load_flags(target),
            duration_s=self.duration_s,
            warmup_calls=self.warmup_calls,
            concurrencies=(self.max_concurrency,) if self.max_concurrency else self.measured,
            slo=self.slo,
            fresh_workers=self.fresh_workers and not target.standing,
            reset=[] if self.fresh_workers else list(target.cache_reset or ()),
            before=profile_calls(target),
            metrics_urls=[url for url in target.env.get("AIPERF_SERVER_METRICS_URLS", "").split(",") if url],
            pool=target.prompt_cache,
            wait_for_go=not target.evaluation,
        )
        *setup, step = client_steps("agentx.driver", spec, replace(target, env=self._env(target)), fetch, on_host=True)
        if spec.wait_for_go:  # its processes start while the model loads
            step = replace(step, go_after=(READY,))
        return [*setup, step]

    def source(self, target: Target) -> str:
        """The folder of traces on the host, or the hub's name for the official corpus."""
        return target.on_host(self.traces) if self.traces else f"semianalysisai/{self.corpus}"

    def context(self, target: Target) -> int | None:
        return self.max_context_length or target.shape.context

    def _tokenizer(self, target: Target) -> str:
        return target.on_host(str(kebab(self.agentx_args).get("tokenizer") or target.model))

    def _load_flags(self, target: Target) -> list[str]:
        schedule = {"benchmark-duration": self.duration_s, "warmup-requests-per-lane": self.warmup_calls}
        return flags({"url": target.url, **schedule})

    def _data_flags(self, target: Target) -> list[str]:
        """The flags that may change the prepared prompts. The client's own defaults are the benchmark's rules."""
        given: Flags = {"model": target.served_name, "tokenizer-trust-remote-code": True, "ui": "none"}
        if self.traces:
            given |= {"input-file": target.on_host(self.traces), "custom-dataset-type": "weka_trace"}
            given["unsafe-override"] = True
        else:
            given["public-dataset"] = f"semianalysis_{self.corpus.replace('-', '_')}"
        given["max-context-length"] = self.context(target)
        return flags(given | kebab(self.agentx_args) | {"tokenizer": self._tokenizer(target)})

    def _env(self, target: Target) -> dict[str, str]:
        # Its default of three samples a second slows the process that streams a worker's tokens.
        env = {"AIPERF_SERVER_METRICS_COLLECTION_INTERVAL": "30"}
        if target.session_header:
            switch = target.session_header.upper().replace("-", "_")
            env[f"AIPERF_HTTP_{switch}_FROM_CORRELATION_ID"] = "true"
        folders = {name: target.on_host(target.env[name]) for name in _HUB_FOLDERS if name in target.env}
        return env | target.env | folders

"""Loads that another project's client sends: traces through aiperf, and SGLang's own benchmark."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat, model_validator

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import client_steps, destination, profile_calls, seen_by_client, tool
from srtslurm.benchmarks.sa_bench import Rate, SaBench
from srtslurm.engines.flags import flags, kebab
from srtslurm.errors import Problem
from srtslurm.evals.spec import Invocation, Replay, Tool, Trace
from srtslurm.fields import Count, Flags
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

_MOONCAKE = "https://raw.githubusercontent.com/kvcache-ai/Mooncake/main/FAST25-release"
_WIRING = ("url", "concurrency", "artifact-dir", "output-artifact-dir", "profile-export-prefix", "input-file")
# aiperf's flags that say when a measurement ends.
_ENDINGS = (
    "request-count",
    "num-requests",
    "benchmark-duration",
    "fixed-schedule",
    "conversation-num",
    "num-conversations",
    "num-sessions",
)
_HIDES_REQUESTS = re.compile("(num-)?warmup|benchmark-duration|request-cancellation|num-profile-runs")


class _External(Benchmark):
    container_image: str | None = Field(None, description="Where the client runs; by default the model's image.")

    needs: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _complete(self) -> "_External":
        if missing := [name for name in self.needs if not getattr(self, name)]:
            raise ValueError(f"{self.type} needs {' and '.join(missing)}; add that")
        return self

    @property
    def client_image(self) -> str | None:
        return self.container_image

    def steps(self, target: Target) -> list[Step]:
        if target.simulated:  # the tool needs a tokenizer and an install, so a short load of ours stands in
            bench = SaBench(isl=self.isl or 1024, osl=self.osl or 128, concurrencies=self.measured or (8,))
            return bench.steps(target)
        spec = self._replay(target)
        installed, fetch = self._tool(target)
        return client_steps("replay", replace(spec, tool=installed), target, fetch)

    def _tool(self, target: Target) -> tuple[Tool | None, list[Step]]:
        return None, []

    @abstractmethod
    def _replay(self, target: Target) -> Replay: ...


class _Aiperf(_External):
    ttft_threshold_ms: PositiveFloat = Field(2000, description="Requests within both thresholds count as goodput.")
    itl_threshold_ms: PositiveFloat = Field(25, description="Likewise.")
    aiperf_package: str | None = Field(None, description="Install this, even if aiperf is on the PATH.")
    aiperf_args: Flags = Field(
        default_factory=dict, description="Further flags for `aiperf profile`; they win over ours."
    )
    trace_file: str | None = Field(None, description="A trace in Mooncake's format.")

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.trace_file,) if self.trace_file else ()

    @property
    def dataset(self) -> str | None:
        return self.trace_file

    def problems(self, target: Target) -> Iterator[Problem]:
        for name in kebab(self.aiperf_args).keys() & {*_WIRING}:
            yield Problem("benchmark.aiperf_args", f"{name} is set from the recipe's other keys", "remove it")
        if target.standing and "random-seed" in kebab(self.aiperf_args):
            cause = "under a fixed seed, a standing server finds the prompts in its cache"
            yield Problem("benchmark.aiperf_args", cause, "remove random-seed")

    def _flags(self, target: Target, own: Flags) -> list[str]:
        metrics = target.env.get("AIPERF_SERVER_METRICS_URLS")
        usual = {
            "model": target.served_name,
            "url": target.url,
            "tokenizer-trust-remote-code": True,
            "custom-dataset-type": "mooncake_trace",
            "streaming": True,
            "ui": "simple",
            "goodput": f"time_to_first_token:{self.ttft_threshold_ms:g} inter_token_latency:{self.itl_threshold_ms:g}",
            "server-metrics": metrics.split(",") if metrics else None,
        }
        given = usual | own | kebab(self.aiperf_args)
        if target.standing:
            del given["random-seed"]
        return flags(given, skip=("tokenizer",))

    def _tool(self, target: Target) -> tuple[Tool | None, list[Step]]:
        return tool("aiperf", ("aiperf>=0.13,<0.14", "tiktoken"), self.aiperf_package, target)

    def _replay_of(self, trace: Trace, invocations: list[Invocation], target: Target) -> Replay:
        return Replay(
            to=destination(target),
            client="aiperf",
            invocations=invocations,
            before=profile_calls(target),
            tokenizer=str(kebab(self.aiperf_args).get("tokenizer") or target.model),
            trace=replace(trace, exports_all=not any(map(_HIDES_REQUESTS.match, kebab(self.aiperf_args)))),
            seed_flag="--random-seed" if target.standing else "",
        )


class TraceReplay(_Aiperf):
    type: Literal["trace-replay"] = "trace-replay"

    needs = ("trace_file", "concurrencies")

    def _replay(self, target: Target) -> Replay:
        given = kebab(self.aiperf_args)
        invocations = []
        for concurrency in self.measured:
            own = {
                "concurrency": concurrency,
                # Under one seed, each concurrency would find the one before's prompts in the servers' caches.
                "random-seed": 42 + concurrency,
                "extra-inputs": "ignore_eos:true",
                # A trace with timestamps is otherwise sent by them, whatever the concurrency.
                "no-fixed-schedule": not given.get("fixed-schedule"),
            }
            invocations.append(Invocation(f"concurrency_{concurrency}", concurrency, self._flags(target, own)))
        ends = any(given.get(name) for name in _ENDINGS)
        trace = Trace(seen_by_client(self.trace_file or "", target), send_all=not ends)
        return self._replay_of(trace, invocations, target)


class MooncakeRouter(_Aiperf):
    type: Literal["mooncake-router"] = "mooncake-router"
    mooncake_workload: Literal["mooncake", "conversation", "synthetic", "toolagent"] = Field(
        "conversation", description="Which published trace to fetch, unless `trace_file` has a copy."
    )

    @property
    def kind(self) -> LoadKind:
        return LoadKind.SINGLE

    @property
    def dataset(self) -> str | None:
        return self.trace_file or self.mooncake_workload

    @property
    def estimate_s(self) -> float:
        return 3900  # the traces last an hour

    def problems(self, target: Target) -> Iterator[Problem]:
        yield from super().problems(target)
        if self.concurrencies:
            cause = "mooncake-router sends requests at the trace's own times, at any concurrency"
            yield Problem("benchmark.concurrencies", cause, "remove it, or use trace-replay", "warning")

    def _replay(self, target: Target) -> Replay:
        argv = self._flags(target, {"fixed-schedule": True, "random-seed": 42})
        return self._replay_of(self._trace(target), [Invocation(self.mooncake_workload, None, argv)], target)

    def _trace(self, target: Target) -> Trace:
        if self.trace_file:
            return Trace(seen_by_client(self.trace_file, target))
        name = f"{self.mooncake_workload}_trace.jsonl"
        folder = "arxiv-trace" if self.mooncake_workload == "mooncake" else "traces"
        return Trace(f"{tokens.SCRATCH}/{name}", url=f"{_MOONCAKE}/{folder}/{name}")


class SglangBench(_External):
    type: Literal["sglang-bench"] = "sglang-bench"
    req_rate: Rate = Field(math.inf, description="Requests a second; fractions too.")
    num_requests: Count | None = Field(None, description="By default 128, or twice the concurrency if that is more.")
    dataset_name: Literal["random", "random-ids"] = Field("random", description="`random` downloads ShareGPT.")

    sends_lengths = True
    needs = ("isl", "osl", "concurrencies")

    @model_validator(mode="after")
    def _enough(self) -> "SglangBench":
        if self.num_requests and self.num_requests < max(self.concurrencies, default=0):
            raise ValueError(f"{self.num_requests} requests cannot fill the highest concurrency; send more")
        return self

    def _replay(self, target: Target) -> Replay:
        invocations = [Invocation(f"concurrency_{each}", each, self._flags(target, each)) for each in self.measured]
        seed_flag = "--seed" if target.standing else ""
        return Replay(destination(target), "sglang", invocations, profile_calls(target), seed_flag=seed_flag)

    def _flags(self, target: Target, concurrency: int) -> list[str]:
        return flags(
            {
                "backend": "sglang-oai",
                "base-url": target.url,
                "model": target.served_name,
                "tokenizer": target.model,
                "dataset-name": self.dataset_name,
                "seed": None if target.standing else concurrency,
                "random-input-len": self.isl,
                "random-output-len": self.osl,
                "random-range-ratio": 1,
                "max-concurrency": concurrency,
                "request-rate": self.req_rate or math.inf,
                "warmup-requests": 0,
                "num-prompts": self.num_requests or max(128, 2 * concurrency),
                "output-details": True,
            }
        )

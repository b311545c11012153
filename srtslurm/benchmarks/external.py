"""Loads that another project's client sends: traces through aiperf, and SGLang's own benchmark."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, model_validator

from srtslurm.benchmarks.base import Benchmark, Target
from srtslurm.benchmarks.client import client_steps, common, seen_by_client
from srtslurm.benchmarks.router import load_steps
from srtslurm.benchmarks.sa_bench import Rate, SaBench
from srtslurm.engines.base import flags, kebab
from srtslurm.errors import Problem
from srtslurm.evals.spec import Replay
from srtslurm.fields import Count, Flags
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.steps import Step

_MOONCAKE = "https://raw.githubusercontent.com/kvcache-ai/Mooncake/main/FAST25-release"
_WIRING = ("url", "concurrency", "artifact-dir", "output-artifact-dir", "profile-export-prefix", "input-file")


class _External(Benchmark):
    container_image: str | None = Field(None, description="Where the client runs; by default the model's image.")

    needs: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _complete(self) -> "_External":
        if missing := [name for name in self.needs if not getattr(self, name)]:
            raise ValueError(f"{self.type} needs {' and '.join(missing)}; add that")
        return self

    def steps(self, target: Target) -> list[Step]:
        if target.simulated:  # the tool needs a tokenizer and an install, so a short load of ours stands in
            bench = SaBench(isl=self.isl or 1024, osl=self.osl or 128, concurrencies=self.measured or (8,))
            return load_steps(self.type, bench, target)
        spec = Replay(**common(self.type, target), before=target.before, **self._replay(target))
        return client_steps(self.type, "replay", spec, target)

    @abstractmethod
    def _replay(self, target: Target) -> dict[str, Any]: ...

    def _runs(self, argv: Callable[[int], list[str]]) -> list[dict[str, Any]]:
        return [{"folder": f"concurrency_{each}", "concurrency": each, "argv": argv(each)} for each in self.measured]


class _Aiperf(_External):
    ttft_threshold_ms: PositiveFloat = Field(2000, description="Requests within both thresholds count as goodput.")
    itl_threshold_ms: PositiveFloat = Field(25, description="Likewise.")
    aiperf_package: str | None = Field(None, description="Install this, even if aiperf is on the PATH.")
    aiperf_args: Flags = Field({}, description="Further flags for `aiperf profile`; they win over ours.")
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
        return flags(usual | own | kebab(self.aiperf_args), skip=("tokenizer",))

    def _tool(self, target: Target) -> dict[str, Any]:
        tokenizer = str(kebab(self.aiperf_args).get("tokenizer") or target.model)
        return {"tool": "aiperf", "package": self.aiperf_package, "tokenizer": tokenizer}


class TraceReplay(_Aiperf):
    type: Literal["trace-replay"] = "trace-replay"

    needs = ("trace_file", "concurrencies")

    def _replay(self, target: Target) -> dict[str, Any]:
        def argv(concurrency: int) -> list[str]:
            # Under one seed, each concurrency would find the one before's prompts in the servers' caches.
            own = {"concurrency": concurrency, "random-seed": 42 + concurrency, "extra-inputs": "ignore_eos:true"}
            # A trace with timestamps is otherwise sent by them, whatever the concurrency.
            return self._flags(target, own | {"no-fixed-schedule": not kebab(self.aiperf_args).get("fixed-schedule")})

        trace = seen_by_client(self.trace_file or "", target)
        return {**self._tool(target), "trace": trace, "runs": self._runs(argv)}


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

    def _replay(self, target: Target) -> dict[str, Any]:
        name, argv = self.mooncake_workload, self._flags(target, {"fixed-schedule": True, "random-seed": 42})
        url = f"{_MOONCAKE}/{'arxiv-trace' if name == 'mooncake' else 'traces'}/{name}_trace.jsonl"
        trace = {"trace": f"{tokens.SCRATCH}/{name}_trace.jsonl", "trace_url": url}
        if self.trace_file:
            trace = {"trace": seen_by_client(self.trace_file, target)}
        runs = [{"folder": name, "concurrency": None, "argv": argv}]
        return {**self._tool(target), "runs": runs, **trace}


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

    def _replay(self, target: Target) -> dict[str, Any]:
        def argv(concurrency: int) -> list[str]:
            server = {"backend": "sglang-oai", "base-url": target.url, "model": target.served_name}
            prompts = {"tokenizer": target.model, "dataset-name": self.dataset_name, "seed": concurrency}
            lengths = {"random-input-len": self.isl, "random-output-len": self.osl, "random-range-ratio": 1}
            load = {"max-concurrency": concurrency, "request-rate": self.req_rate, "warmup-requests": 0}
            count = self.num_requests or max(128, 2 * concurrency)
            return flags({**server, **prompts, **lengths, **load, "num-prompts": count, "output-details": True})

        return {"tool": "sglang", "runs": self._runs(argv)}

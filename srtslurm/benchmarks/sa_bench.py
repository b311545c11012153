"""Fixed-length random prompts by sa-bench's method, sent by our own load generator."""

import json
import math
import zlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from srtslurm.benchmarks.base import READY, Benchmark, Target
from srtslurm.errors import Problem, UserError
from srtslurm.fields import Count, Model
from srtslurm.loadgen.spec import MAX_REQUESTS, Load, check_load
from srtslurm.rundir import tokens
from srtslurm.rundir.facts import LoadFacts, LoadKind
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Step
from srtslurm.simulator.load import shorten


def _infinity(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in (".inf", "inf", "infinity"):
        return math.inf
    return value


Rate = Annotated[NonNegativeFloat, BeforeValidator(_infinity, json_schema_input_type=float | str)]


class SteadyState(Model):
    tolerance: float = Field(0.02, gt=0, lt=1, description="Stop once the figures are known within this share.")
    metrics: tuple[str, ...] = Field((), description="Latencies that must be known too, such as `median_tpot_ms`.")


class SaBench(Benchmark):
    type: Literal["sa-bench"] = "sa-bench"
    req_rate: Rate = Field(math.inf, description="Requests a second; fractions too.")
    random_range_ratio: float = Field(0.8, ge=0, le=1, description="Lengths are uniform from this share upward.")
    num_prompts_mult: PositiveFloat = Field(10, description="Measured requests for each unit of concurrency.")
    num_warmup_mult: float = Field(2, description="Warm-up requests, likewise.")
    warmup_req_rate: Rate = Field(250, description="Requests a second during the warm-up.")
    use_chat_template: bool = Field(True, description="Wrap prompts in the model's chat template.")
    custom_tokenizer: str | None = Field(None, description="A tokenizer class in the engine's image.")
    tokenizer_mode: str | None = Field(None, description="A tokenizer mode of the engine's image.")
    endpoint: Literal["/v1/completions", "/v1/chat/completions"] = Field("/v1/completions", description="The route.")
    dataset_name: Literal["random", "custom"] = Field("random", description="`custom` reads `dataset_path`.")
    dataset_path: str | None = Field(None, description="A file of prompts.")
    prefix_ratio: float = Field(0, ge=0, lt=1, description="The share of each prompt that all have in common.")
    reuse_http_connections: bool = Field(False, description="Keep connections open between requests.")
    seed: NonNegativeInt | None = Field(None, description="Repeats an earlier run's prompts; by default a new one.")
    slow_down_sleep_time: float | None = Field(None, description="Stall decode steps by this long at first.")
    slow_down_wait_time: float | None = Field(None, description="Seconds until that stops.")
    stall_timeout_seconds: PositiveFloat = Field(Load.stall_s, description="Give up after this long with no token.")
    slo: dict[str, PositiveFloat] = Field(
        default_factory=dict, description="Limits to search within, in place of `concurrencies`."
    )
    max_concurrency: int | None = Field(None, gt=0, description="The search's bound; by default twice the batch caps.")
    start_concurrency: Count | None = Field(None, description="The search's first probe; by default the batch cap.")
    steady: SteadyState | None = Field(None, description="End each measurement once its figures have settled.")

    sends_lengths = True
    isolates = True

    @model_validator(mode="after")
    def _complete(self) -> "SaBench":
        if (self.dataset_name == "custom") != bool(self.dataset_path):
            raise ValueError("dataset_name: custom and dataset_path go together; give both or neither")
        if missing := [name for name in ("isl", "osl") if not (self.dataset_path or getattr(self, name))]:
            raise ValueError(f"sa-bench needs {' and '.join(missing)}; give the length in tokens")
        if not (self.concurrencies or self.slo):
            raise ValueError("there is nothing to measure; give concurrencies, or an slo to search within")
        if self.slo and (len(self.concurrencies) > 1 or (self.concurrencies and self.max_concurrency)):
            raise ValueError("an slo search takes one upper bound; give max_concurrency and no concurrencies")
        if self.max_concurrency and not self.slo:
            raise ValueError("max_concurrency bounds a search; add slo, or list concurrencies")
        if self.start_concurrency and not self.slo:
            raise ValueError("start_concurrency begins a search; add slo, or remove it")
        return self

    @property
    def kind(self) -> LoadKind:
        return LoadKind.SEARCH if self.slo else LoadKind.LISTED

    @property
    def step_name(self) -> str:
        return "benchmark"

    @property
    def folder(self) -> str:
        return f"sa-bench_isl_{self.isl or 0}_osl_{self.osl or 0}"

    @property
    def dataset(self) -> str | None:
        return self.dataset_path

    def describe(self) -> LoadFacts:
        return revised(super().describe(), prefix_ratio=self.prefix_ratio)

    @property
    def fresh_prompts(self) -> bool:
        return self.seed is None and not self.dataset_path

    @property
    def estimate_s(self) -> float:
        request_s = 0.02 * (self.osl or 1024) + 0.0002 * (self.isl or 1024)
        return (len(self.measured) or 6) * (self.num_prompts_mult + max(self.num_warmup_mult, 0)) * request_s

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.dataset_path,) if self.dataset_path else ()

    def problems(self, target: Target) -> Iterator[Problem]:
        if target.shape.spec_decoding != "none" and not self.use_chat_template and self.endpoint == "/v1/completions":
            cause = "speculative decoding accepts fewer drafts on prompts without the chat template"
            yield Problem("benchmark.use_chat_template", cause, "set it to true", "warning")
        if self.slo and not self._bound(target):
            yield Problem("benchmark.slo", "the search has no bound, as no batch cap is set", "give max_concurrency")
        elif self.slo or self.steady or max(self.concurrencies) * self.num_prompts_mult > MAX_REQUESTS:
            try:
                check_load(self._load(target))
            except UserError as error:
                cause, _, fix = str(error).partition("; ")
                yield Problem("benchmark.slo" if self.slo else "benchmark.steady", cause, fix or "change it")
        if self.num_prompts_mult < 1 and not self.slo:
            cause = "fewer requests than the concurrency can never reach it"
            yield Problem("benchmark.num_prompts_mult", cause, "give 1 or more")
        if self.random_range_ratio == 0:
            cause = "0 draws lengths from 1 up to isl and osl, though in vLLM's own client it means fixed lengths"
            yield Problem("benchmark.random_range_ratio", cause, "write 1 for fixed lengths", "warning")
        if self.req_rate == 0:
            yield Problem("benchmark.req_rate", "0 sets no limit on the rate", "write inf, or a rate", "warning")
        if (self.slow_down_sleep_time or self.slow_down_wait_time) and not self._slows_down:
            cause = "nothing is slowed down unless slow_down_sleep_time and slow_down_wait_time are both above 0"
            yield Problem("benchmark.slow_down_sleep_time", cause, "give both or neither", "warning")
        if self._slows_down and not target.direct_workers:
            cause = "slow_down needs decode workers with their own HTTP server"
            yield Problem(
                "benchmark.slow_down_sleep_time", cause, "use the engine's own router, or remove it", "warning"
            )

    def steps(self, target: Target) -> list[Step]:
        return self.steps_sending(None, target)

    def steps_sending(self, requests: int | None, target: Target) -> list[Step]:
        """The steps, with that many requests in each measurement in place of a multiple of the concurrency."""
        load = revised(self._load(target), num_prompts=requests)
        setup = []
        if target.simulated:
            load = _shortened(load)
        elif target.container or self.custom_tokenizer or self.tokenizer_mode:
            load, export = self._with_tokenizer(load, target)
            setup.append(export)
        else:
            load = revised(load, tokenizer=target.model)
        if target.isolated == "prefill":  # after any shortening, so that the prompts are as long as end to end
            load = revised(load, osl=1)
        file = "load.json" if target.name == self.step_name else f"{target.name}.json"
        client = revised(
            target.client([tokens.PYTHON, tokens.ZIPAPP, "loadgen", f"{tokens.FILES}/{file}"]),
            files={file: json.dumps(vars(load))},
            after=tuple(step.name for step in setup),
            go_after=(READY,),
        )
        return [*setup, client]

    def _bound(self, target: Target) -> int:
        return self.max_concurrency or max(self.concurrencies, default=2 * (target.capacity or 0))

    def _load(self, target: Target) -> Load:
        return Load(
            url=target.url,
            model=target.served_name,
            output=target.output,
            file_suffix=_file_suffix(target.gpus),
            isl=self.isl or 0,
            osl=self.osl or 0,
            concurrencies=[self._bound(target)] if self.slo else list(self.measured),
            endpoint=self.endpoint,
            request_rate=_limit(self.req_rate),
            range_ratio=self.random_range_ratio,
            num_prompts_mult=self.num_prompts_mult,
            num_warmup_mult=max(self.num_warmup_mult, 0),
            warmup_rate=_limit(self.warmup_req_rate),
            chat_template=self.use_chat_template,
            reuse_connections=self.reuse_http_connections,
            dataset_path=self.dataset_path and target.on_host(self.dataset_path),
            prefix_ratio=self.prefix_ratio,
            seed=self.seed,
            prompt_salt=_salt(target),
            wait_for_go=True,
            before=target.before + self._slow_down(target),
            stall_s=self.stall_timeout_seconds,
            slo=self.slo,
            capacity=target.capacity,
            simulated=target.mocked,
            first_probe=self.start_concurrency and min(self.start_concurrency, self._bound(target)),
            fake_prefill=target.fake_prefill,
            steady_tolerance=self.steady.tolerance if self.steady else None,
            steady_metrics=list(self.steady.metrics) if self.steady else [],
        )

    @property
    def _slows_down(self) -> bool:
        return (self.slow_down_sleep_time or 0) > 0 and (self.slow_down_wait_time or 0) > 0

    def _slow_down(self, target: Target) -> list[dict[str, Any]]:
        if target.simulated or not self._slows_down:
            return []
        return [
            {"url": f"http://{worker.address}/slow_down", "body": {"forward_sleep_time": sleep}, "delay_s": delay}
            for sleep, delay in ((self.slow_down_sleep_time, 0), (None, self.slow_down_wait_time))
            for worker in target.workers
            if worker.role == "decode" and worker.serves_http
        ]

    def _with_tokenizer(self, load: Load, target: Target) -> tuple[Load, Step]:
        """Add a step that exports the tokenizer, whose files and code may exist only in the engine's container."""
        options = {
            "model": target.model,
            "custom-tokenizer": self.custom_tokenizer,
            "tokenizer-mode": self.tokenizer_mode,
        }
        words = [f"--{name}={value}" for name, value in options.items() if value]
        folder = f"{tokens.SCRATCH}/tokenizer-{zlib.crc32(repr((words, target.mounts)).encode()):08x}"
        argv = ["python3", tokens.ZIPAPP, "loadgen.export", *words, f"--output={folder}"]
        # It belongs to no load, so that all those with this tokenizer can share it.
        step = revised(target.setup("tokenizer", argv), container=target.container, env=target.env, load="")
        return revised(load, tokenizer=folder), step


def _limit(rate: float) -> float | None:
    return rate if 0 < rate < math.inf else None


def _salt(target: Target) -> str:
    """A standing server may still hold the prompts of an earlier job that had the same seed."""
    if target.standing:
        return f"{target.point}/{target.name}/{tokens.JOB_ID}"
    return f"{target.point}/{target.name}"


def _file_suffix(gpus: dict[str, int]) -> str:
    if not gpus:
        return ""
    suffix = f"_gpus_{sum(gpus.values())}"
    if "prefill" in gpus and "decode" in gpus:
        suffix += f"_ctx_{gpus['prefill']}_gen_{gpus['decode']}"
    return suffix


def _shortened(load: Load) -> Load:
    short = shorten(load.isl or 1024, load.osl or 1024, load.concurrencies)
    return revised(
        load,
        isl=short.isl,
        osl=short.osl,
        num_prompts_mult=min(load.num_prompts_mult, short.num_prompts_mult),
        num_warmup_mult=min(load.num_warmup_mult, short.num_warmup_mult),
        num_prompts=None,
        warmup_rate=None,
        seed=load.seed or 0,  # so few requests would otherwise differ in length enough to look like a change
        dataset_path=None,
        chat_template=False,
        simulated=True,
    )

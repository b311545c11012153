"""vLLM's settings, and what they say about a worker. vllm_launch.py turns them into processes."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from srtslurm.engines import vllm_connectors, vllm_ranks
from srtslurm.engines.base import (
    FIND_HUNG_RANK,
    READ_TRACEBACK,
    CounterNames,
    Engine,
    Pool,
    Profile,
    ServerProcess,
    Serving,
    Shape,
    dynamo_too_old,
    over_ranks,
    unseen_file,
    wiring_problems,
)
from srtslurm.engines.flags import FlagNames, first, mapping, number, sets_mapping, switch, without
from srtslurm.engines.ports import Ports
from srtslurm.engines.vllm_launch import RoleLaunch
from srtslurm.errors import Problem
from srtslurm.fields import Flags, as_text
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Call

# These are on unless switched off, so leaving the flag out would ignore a recipe's `false`.
_ON_BY_DEFAULT = ("enable-prefix-caching", "enable-chunked-prefill", "async-scheduling", "enable-flashinfer-autotune")
_COMPILATION = ("compilation-config", "-cc")
_GRAPH_FIELDS = {"cudagraph_capture_sizes", "max_cudagraph_capture_size"}


class VLLM(Engine):
    type: Literal["vllm"] = "vllm"
    connector: str | None = Field(
        "nixl", description="KV connector: nixl, lmcache, lmcache-mp, kvbm, moriio, JSON, or null for none."
    )
    dp_launch_mode: Literal["per_node", "per_gpu"] = Field("per_node", description="Processes under data parallelism.")
    set_visible_devices: bool | None = Field(
        None, description="Mask GPUs rather than pass `--device-ids`; by default only where that flag may be missing."
    )
    vllm_serve_binary: str = Field("vllm", description="The program that has the `serve` command.")
    allow_prefill_decode_colocation: bool = Field(False, description="Use one node if all workers fit it.")
    allow_prefill_decode_colocation_across_nodes: bool = Field(False, description="Pack them over several, too.")

    nullable = ("connector",)
    frontends = ("dynamo", "vllm-router", "vllm")
    frontend_alone = "vllm"
    flag_names = FlagNames(
        model=("model",),
        tp=("tensor-parallel-size", "-tp"),
        pp=("pipeline-parallel-size", "-pp"),
        dp=("data-parallel-size", "-dp"),
        cp=("prefill-context-parallel-size", "-pcp"),
        expert_parallel=("enable-expert-parallel", "-ep", "no-enable-expert-parallel", "disable-expert-parallel"),
        max_batch=("max-num-seqs",),
        graph_max=("max-cudagraph-capture-size",),
        graph_sizes=("cudagraph-capture-sizes",),
        no_graphs=("enforce-eager", "no-enforce-eager", "no-en"),
        context=("max-model-len",),
        memory=("gpu-memory-utilization", "device-memory-utilization"),
        chunk=("max-num-batched-tokens",),
        stream_interval=("stream-interval",),
        kv_blocks=("num-gpu-blocks-override",),
        block_size=("block-size", "b"),
        spec_config=("speculative-config", "-sc"),
        spec_method=("spec-method",),
        spec_model=("spec-model",),
        spec_tokens=("spec-tokens",),
        config_file=("config",),
    )
    distribution = "vllm"
    repository = "vllm-openai"
    dynamo_releases: ClassVar = {
        (0, 14): "0.9.1",
        (0, 16): "1.0.0",
        (0, 19): "1.1.0",
        (0, 20): "1.2.1",
        (0, 23): "1.3.1",
        (0, 26): "1.4.2",
        (0, 31): "1.6.1",
    }
    sums: ClassVar = {
        "running_requests": r"vllm:num_requests_running\b",
        "queued_requests": r"vllm:num_requests_waiting\b",
        "requests_total": r"vllm:request_success_total\b",
        "prompt_tokens_total": r"vllm:prompt_tokens_total\b",
        "generation_tokens_total": r"vllm:generation_tokens_total\b",
        "prefix_hits_total": r"vllm:prefix_cache_hits_total\b",
        "prefix_queries_total": r"vllm:prefix_cache_queries_total\b",
        "spec_accepted_total": r"vllm:spec_decode_num_accepted_tokens_total\b",
        "spec_drafts_total": r"vllm:spec_decode_num_drafts_total\b",
    }
    means: ClassVar = {"kv_usage": r"vllm:kv_cache_usage_perc\b"}
    counters = CounterNames(sums["requests_total"], sums["prefix_hits_total"], sums["prefix_queries_total"])
    log_facts: ClassVar = {
        "kv_cache_tokens": r"KV cache size: ([\d,]+) tokens",
        "max_concurrency": r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x",
        "weights_s": r"Loading weights took ([\d.]+)",
        "compile_s": r"torch\.compile (?:took|takes) ([\d.]+)",
        "capture_s": r"Graph capturing finished in ([\d.]+)",
    }
    # Each data-parallel rank of a dense model says that it is the only one, so that size is read from the server.
    size_patterns: ClassVar = {
        "logged_tp": r"LLM engine \(.*? tensor_parallel_size=(\d+)",
        "logged_pp": r"LLM engine \(.*? pipeline_parallel_size=(\d+)",
        "logged_dp": r"non-default args: .*'data_parallel_size': (\d+)",
    }
    size_variables = ("VLLM_DP_SIZE",)
    fatal: ClassVar = {
        r"EngineCore (failed to start|encountered a fatal error)|EngineDeadError: ": READ_TRACEBACK,
        r"WorkerProc (failed to start|hit an exception)|Worker proc \S+ died unexpectedly": READ_TRACEBACK,
        r"TimeoutError: RPC call to \w+ timed out": FIND_HUNG_RANK,
        r"ValueError: No available memory for the cache": "raise gpu-memory-utilization, or give the worker more GPUs",
        r"ValueError: Free memory on .* less than desired": "another process holds the GPU; or lower that setting",
        r"out of memory occurred when warming up sampler": "lower max-num-seqs or gpu-memory-utilization",
    }
    cache_variables: ClassVar = {"VLLM_CACHE_ROOT": "vllm", "FLASHINFER_WORKSPACE_BASE": "flashinfer"}
    must_agree = ("kv-cache-dtype", "dtype")
    parser_check = """\
import importlib.util, sys
from vllm.utils.argparse_utils import FlexibleArgumentParser
home = next(name for name in ("common", "launchers", "openai") if importlib.util.find_spec(f"vllm.entrypoints.{name}")
            and importlib.util.find_spec(f"vllm.entrypoints.{name}.cli_args"))
make = importlib.import_module(f"vllm.entrypoints.{home}.cli_args").make_arg_parser
make(FlexibleArgumentParser()).parse_args(sys.argv[1:])
"""

    @property
    def announces(self) -> str:
        return "moriio" if self.connector == "moriio" else ""

    def shares_nodes(self, total_gpus: int, gpus_per_node: int) -> bool:
        fits = total_gpus <= gpus_per_node or self.allow_prefill_decode_colocation_across_nodes
        return self.allow_prefill_decode_colocation and fits

    def settings(self, args: Flags) -> Flags:
        args = super().settings(args)
        args |= {f"no-{name}": True for name in _ON_BY_DEFAULT if args.get(name) is False}
        if not self.acceptance_length or self._spec_decoding(args) == "none":
            return args
        names = self.flag_names.spec_config
        forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": self.acceptance_length}
        others = {name: value for name, value in args.items() if not sets_mapping(name, names)}
        return others | {names[0]: mapping(args, names) | forced}

    def shape(self, args: Flags) -> Shape:
        names = self.flag_names
        tp = number(args, *names.tp) or 1
        pp = number(args, *names.pp) or 1
        dp = number(args, *names.dp) or 1
        cp = number(args, *names.cp) or 1
        experts = switch(args, *names.expert_parallel)
        context = as_text(first(args, *names.context))
        unreadable = unseen_file(names, args, (names.tp, names.pp, names.dp, names.cp))
        blocks = over_ranks(number(args, *names.kv_blocks), dp)
        block_size = number(args, *names.block_size)
        return Shape(
            gpus=None if unreadable else tp * pp * dp * cp,
            unreadable=unreadable,
            tp=tp,
            pp=pp,
            ep=tp * dp if experts else 1,
            dp=dp,
            dp_attention=dp > 1 and experts,
            max_batch=over_ranks(number(args, *names.max_batch), dp),
            graph_max=self._graph_max(args),
            context=int(context) if context.isdecimal() else None,  # it may also be auto, or 32k
            stream_interval=number(args, *names.stream_interval) or 1,
            spec_decoding=self._spec_decoding(args),
            kv_cache_tokens=blocks * block_size if blocks and block_size else None,
        )

    def _graph_max(self, args: Flags) -> int | None:
        if switch(args, *self.flag_names.no_graphs):
            return None
        graph_tokens = number(args, *self.flag_names.graph_max)
        return graph_tokens // self._tokens_per_request(args) if graph_tokens else None

    def _tokens_per_request(self, args: Flags) -> int:
        """Capture sizes count tokens, and a request brings its drafts with it."""
        speculative = mapping(args, self.flag_names.spec_config)
        return 1 + (number(speculative, "num_speculative_tokens") or number(args, *self.flag_names.spec_tokens) or 0)

    def _spec_decoding(self, args: Flags) -> str:
        names = self.flag_names
        speculative = mapping(args, names.spec_config)
        method = speculative.get("method") or first(args, *names.spec_method)
        drafter = method or speculative.get("model") or first(args, *names.spec_model)
        if not drafter:
            return "none"
        return "mtp" if "mtp" in str(drafter) else "draft_model"

    def forced_acceptance(self, effective: Flags, env: dict[str, str]) -> object:
        speculative = mapping(effective, self.flag_names.spec_config)
        if speculative.get("rejection_sample_method") != "synthetic":
            return None
        rates = speculative.get("synthetic_acceptance_rates")  # of each position in a draft
        if isinstance(rates, list) and all(isinstance(rate, int | float) for rate in rates):
            return 1 + sum(rates)
        return speculative.get("synthetic_acceptance_length")

    def services(self, effective: Flags) -> tuple[str, ...]:
        return ("lmcache-server",) if self._connector(effective) == "lmcache-mp" else ()

    def flush(self, process: ServerProcess, serving: Serving) -> Call | None:
        if serving.dynamo and serving.dynamo.at_least((1, 3)):
            return Call(f"http://{tokens.ip(process.nodes[0])}:{process.system}/engine/flush_cache", {})
        if not serving.dynamo and serving.empties_caches:
            return Call(f"http://{process.address}/reset_prefix_cache", {})
        return None

    def offload_backend(self, effective: Flags) -> str:
        if effective.get("kv-offloading-size"):
            return as_text(effective.get("kv-offloading-backend") or "native")
        return vllm_connectors.offload_backend(self._connector(effective))

    def _connector(self, args: Flags) -> str:
        """The name of a role's KV connector, or its settings as JSON."""
        return as_text(args.get("kv-transfer-config") or args.get("connector") or self.connector)

    def logged_sizes(self, shape: Shape) -> dict[str, int]:
        return {"logged_tp": shape.tp, "logged_pp": shape.pp, "logged_dp": shape.dp}

    def with_batch(self, args: Flags, batch: int) -> Flags:
        names = self.flag_names
        effective = self.effective(self.settings(args), ())
        per_rank = math.ceil(batch / self.shape(effective).dp)
        changed = without(names, args, names.max_batch, names.graph_max, names.graph_sizes)
        changed[names.max_batch[0]] = per_rank
        compilation = mapping(effective, _COMPILATION)
        if compilation.keys() & _GRAPH_FIELDS:  # vLLM refuses sizes that are given both there and as a flag
            changed = {name: value for name, value in changed.items() if not sets_mapping(name, _COMPILATION)}
            changed[_COMPILATION[0]] = {key: value for key, value in compilation.items() if key not in _GRAPH_FIELDS}
        if not switch(effective, *names.no_graphs):
            # Its graphs step by 8 tokens, and by 16 from 256; a limit between two steps is rounded down.
            graph_tokens = per_rank * self._tokens_per_request(effective)
            changed[names.graph_max[0]] = math.ceil(graph_tokens / 16) * 16
        return changed

    def prefetches_weights(self, args: Flags) -> bool:
        if args.get("safetensors-load-strategy") == "prefetch":
            return True
        return args.get("load-format") in ("fastsafetensors", "dummy")

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        yield from wiring_problems(pool, self.flag_names, serving)
        if serving.dynamo and serving.dynamo.installs_before((0, 9)) and self.release(serving.image) >= (0, 14):
            yield dynamo_too_old(serving, self.dynamo_for(serving.image))
        yield from vllm_ranks.problems(pool, serving, self.dp_launch_mode == "per_gpu")
        yield from vllm_connectors.problems(self._connector(pool.args), pool)
        most = self._tokens_per_request(pool.effective)
        if most > 1 and (pool.shape.forced_acceptance or 0) > most:
            cause = f"{pool.role} yields at most {most} tokens in a step, not {pool.shape.forced_acceptance:g}"
            yield Problem("/engine.acceptance_length", cause, "lower it, or raise num_speculative_tokens")

    def changed_defaults(self, shape: Shape) -> Iterator[Problem]:
        if shape.dp > 1 and "dp_launch_mode" not in self.model_fields_set:
            cause = (
                "data-parallel ranks will share a process on each node; until August 2026 srt-slurm gave each its own"
            )
            fix = "state per_node, or per_gpu to repeat a result from before then"
            yield Problem("engine.dp_launch_mode", cause, fix, "note")

    def profile(self, kind: str, start_step: int, steps: int, folder: str) -> Profile:
        profiler = {"profiler": "torch", "torch_profiler_dir": folder} if kind == "torch" else {"profiler": "cuda"}
        config = {**profiler, "delay_iterations": start_step, "max_iterations": steps}
        return Profile(args={"profiler-config": config}, start={})

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        launch = RoleLaunch(
            pool,
            serving,
            program=self.vllm_serve_binary,
            connector=self._connector(pool.args) if self._has_connector(pool, serving) else None,
            per_gpu=self.dp_launch_mode == "per_gpu",
            masks=self._masks(pool, serving),
        )
        return launch.processes(ports)

    def _masks(self, pool: Pool, serving: Serving) -> bool:
        """Masking works in every release. `--device-ids` leaves neighbours' GPUs reachable, but came only in 0.24."""
        if self.set_visible_devices is not None:
            return self.set_visible_devices
        if release := self.release(serving.image):
            return release < (0, 24)
        if "mega" in as_text(pool.args.get("moe-backend")):  # these kernels reach into their neighbours' GPUs
            return False
        return not (serving.dynamo and serving.dynamo.at_least((1, 4)))

    def _has_connector(self, pool: Pool, serving: Serving) -> bool:
        named = pool.effective.keys() & {"connector", "kv-transfer-config"} or "connector" in self.model_fields_set
        return bool(pool.role != "agg" or serving.dynamo or named)

"""TensorRT-LLM: one MPI launch for each worker, with its settings in a generated YAML file."""

import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import yaml
from pydantic import Field, NonNegativeInt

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
    over_ranks,
)
from srtslurm.engines.dynamo import Dynamo
from srtslurm.engines.flags import FlagNames, number, parse_words
from srtslurm.engines.ports import Ports
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags
from srtslurm.rundir import tokens

_GRACE_GPUS = ("gb200", "gb300", "vrnvl72")  # their GPU memory shows as further NUMA nodes, which the host must not use

# The flags of trtllm-serve and of Dynamo's worker that set what the YAML does. Which one wins depends on the release.
_COMMAND_LINE = FlagNames(
    model=("model-path", "model"),
    tp=("tensor-parallel-size", "tp-size"),
    pp=("pipeline-parallel-size", "pp-size"),
    ep=("moe-expert-parallel-size", "expert-parallel-size", "ep-size"),
    cp=("context-parallel-size", "cp-size"),
    dp_attention=("enable-attention-dp", "no-enable-attention-dp"),
    max_batch=("max-batch-size",),
    context=("max-seq-len",),
    config_file=("config", "extra-llm-api-options", "extra-engine-args", "override-engine-args"),
)
DECODE_ALONE_ENV = {"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "1"}  # for the worker, and for the server before it
_ACCEPTED_DRAFTS = "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"  # it leaves out the token that every step yields
_LARGEST_GRAPH = 65536
_OVERRIDDEN = "overridden_by"  # in effective settings: the extra argument that may change any of them

# Binds a rank to the cores beside its GPU. $1 is the memory policy, if there is one.
_BIND = """\
policy=$1; shift
IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES:-}"
rank=${SLURM_LOCALID:-0}
bus=$(nvidia-smi --id="${visible[rank]:-$rank}" --query-gpu=pci.bus_id --format=csv,noheader | tr A-F a-f)
node=$(<"/sys/bus/pci/devices/${bus: -12}/numa_node")
((node >= 0)) || exec "$@"
exec numactl --cpunodebind="$node" ${policy:+"${policy/NODE/$node}"} "$@"
"""
_POLICIES = {True: "--membind=0,1", False: "", "local": "--membind=NODE", "preferred": "--preferred=NODE"}


class TensorRTLLM(Engine):
    type: Literal["trtllm"] = "trtllm"
    served_model_name: str | None = Field(None, description="By default the checkpoint folder's name.")
    publish_metrics: bool = Field(False, description="Under Dynamo, pass `--publish-metrics`, which old builds reject.")
    publish_events_and_metrics: bool = Field(False, description="Pass that flag instead.")
    sequential_node_start: NonNegativeInt = Field(0, description="Load this many workers at a time on each node.")
    numa_cpu_bind: bool = Field(False, description="Bind each rank to the cores beside its GPU.")
    numa_memory_bind: bool | Literal["local", "preferred"] | None = Field(
        None, description="Keep host memory on NUMA nodes 0 and 1; by default for prefill and decode on Grace."
    )

    frontends = ("dynamo", "trtllm_serve")
    frontend_alone = "trtllm_serve"
    flag_names = FlagNames(
        tp=("tensor_parallel_size",),
        pp=("pipeline_parallel_size",),
        ep=("moe_expert_parallel_size",),
        cp=("context_parallel_size",),
        max_batch=("max_batch_size",),
        graph_max=("cuda_graph_config",),
        context=("max_seq_len",),
        memory=("kv_cache_config.free_gpu_memory_fraction",),
        chunk=("max_num_tokens",),
        stream_interval=("stream_interval",),
        dp_attention=("enable_attention_dp",),
    )
    distribution = "tensorrt_llm"
    uses_mpi = True
    metrics_path = "/prometheus/metrics"  # /metrics is JSON, and reading it takes the figures away
    sums: ClassVar = {
        "running_requests": r"trtllm_num_requests_running\b",
        "queued_requests": r"trtllm_num_requests_waiting\b",
        "requests_total": r"trtllm_request_success_total\b",
    }
    means: ClassVar = {"kv_usage": r"trtllm_kv_cache_utilization\b", "prefix_hit_rate": r"trtllm_kv_cache_hit_rate\b"}
    counters = CounterNames(sums["requests_total"])
    log_facts: ClassVar = {"kv_cache_tokens": r"for max tokens in paged KV cache \((\d+)\)"}
    # The ranks that follow wait for the first without a time limit, so these lines are often the only sign.
    fatal: ClassVar = {
        r"Executor worker returned error|MPI_ABORT was invoked|Rank\d+ Task exit code: [1-9]": READ_TRACEBACK,
        r"\[E\].*Failed to initialize executor on rank": "read the cause on that line; if it is memory, lower the caps",
        r"\[E\].*(error in forward function: CUDA error|Error in event loop|Executor loop crashed)": READ_TRACEBACK,
        r"\[E\].*Hang detected on rank": FIND_HUNG_RANK,
        r"_initiate_shutdown.* (Initiating graceful shutdown due to|Forcing process exit)": READ_TRACEBACK,
        r"Extra inputs are not permitted \[type=|LLM got invalid argument": "this image does not know a key in args",
    }
    cache_variables: ClassVar = {"TLLM_AUTOTUNER_CACHE_PATH": "autotuner.json"}
    must_agree = ("kv_cache_config.dtype", "kv_cache_config.tokens_per_block", "cache_transceiver_config.backend")

    @property
    def starts_per_node(self) -> int:
        return self.sequential_node_start

    def settings(self, args: Flags) -> Flags:
        args = {name.replace("-", "_"): value for name, value in args.items()}
        graphs = _section(args, "cuda_graph_config")
        if graphs.get("batch_sizes") == "auto":
            cap = number(args, *self.flag_names.max_batch)
            if not cap:
                raise RecipeError(Problem("cuda_graph_config", "batch_sizes: auto has no cap", "set max_batch_size"))
            args["cuda_graph_config"] = {**graphs, "batch_sizes": _graph_sizes(cap)}
        return args

    def served_name(self, args: Flags) -> str | None:
        return self.served_model_name

    def effective(self, args: Flags, extra_args: Sequence[str]) -> Flags:
        for word, _ in parse_words(extra_args):
            name = _COMMAND_LINE.resolve(word)
            if name in _COMMAND_LINE.config_file or word.startswith("trtllm."):
                args = {**args, _OVERRIDDEN: word}
            elif name:
                cause = f"{word} may or may not win over the role's args, depending on the release"
                raise RecipeError(Problem(word, cause, "set it in args instead"))
        return args

    def shape(self, args: Flags) -> Shape:
        names = self.flag_names
        tp = number(args, *names.tp) or 1
        pp = number(args, *names.pp) or 1
        cp = number(args, *names.cp) or 1
        attention_ranks = tp if args.get(names.dp_attention[0]) else 1
        method = str(_section(args, "speculative_config").get("decoding_type", "none")).lower()
        unreadable = f"--{args[_OVERRIDDEN]} may change its parallelism" if _OVERRIDDEN in args else ""
        return Shape(
            gpus=None if unreadable else tp * pp * cp,
            unreadable=unreadable,
            tp=tp,
            pp=pp,
            ep=number(args, *names.ep) or 1,
            dp=attention_ranks,
            dp_attention=attention_ranks > 1,
            max_batch=over_ranks(number(args, *names.max_batch), attention_ranks),
            graph_max=_graph_max(_section(args, "cuda_graph_config")),
            context=number(args, *names.context),
            stream_interval=number(args, *names.stream_interval) or 1,
            spec_decoding=method if method in ("none", "mtp") else "draft_model",
            kv_cache_tokens=over_ranks(number(_section(args, "kv_cache_config"), "max_tokens"), attention_ranks),
        )

    def forced_acceptance(self, effective: Flags, env: dict[str, str]) -> object:
        if self.acceptance_length:
            return self.acceptance_length
        drafts = env.get(_ACCEPTED_DRAFTS, "0")
        try:
            return float(drafts) + 1 if float(drafts) else None
        except ValueError:
            return drafts

    def offload_backend(self, effective: Flags) -> str:
        connector = _section(effective, "kv_connector_config")
        if name := connector.get("connector") or connector.get("connector_module"):
            return re.split(r"[-.]", str(name))[0]  # as in mooncake-store, or kvbm.trtllm_integration.connector
        return "native" if _section(effective, "kv_cache_config").get("host_cache_size") else ""

    def with_batch(self, args: Flags, batch: int) -> Flags:
        changed = {name.replace("-", "_"): value for name, value in args.items()}
        per_rank = math.ceil(batch / self.shape(changed).dp)
        changed["max_batch_size"] = per_rank
        if changed.get("cuda_graph_config", {}) is not None:  # null turns graphs off
            graphs = _section(changed, "cuda_graph_config")
            kept = {key: value for key, value in graphs.items() if key != "max_batch_size"}
            sizes = [size for size in _graph_sizes(per_rank) if size < per_rank]
            changed["cuda_graph_config"] = {**kept, "batch_sizes": [*sizes, per_rank]}
        # One step must hold a token of each request, and its drafts.
        drafts = number(_section(changed, "speculative_config"), "max_draft_len")
        drafts = drafts or number(_section(changed, "speculative_config"), "num_nextn_predict_layers") or 0
        if stated := number(changed, "max_num_tokens"):
            changed["max_num_tokens"] = max(stated, per_rank * (1 + drafts))
        return changed

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        if pool.shape.ep > pool.shape.tp:
            cause = f"expert parallelism of {pool.shape.ep} needs more GPUs than tensor_parallel_size {pool.shape.tp}"
            yield Problem("moe_expert_parallel_size", cause, "lower it, or raise tensor_parallel_size", "warning")
        if pool.uses_store and not pool.args.get("kv_connector_config"):
            cause = f"{pool.role} has settings for a Mooncake store, but no connector that would use it"
            fix = "add kv_connector_config: {connector: mooncake-store} to its args"
            yield Problem(f"/roles.{pool.role}.mooncake_store_config", cause, fix, "warning")
        if self.acceptance_length == 1:
            yield Problem("/engine.acceptance_length", "TensorRT-LLM takes a length of 1 for no forcing", "raise it")
        if isinstance(self.numa_memory_bind, str) and not self.numa_cpu_bind:
            yield Problem("/engine.numa_memory_bind", "this policy follows the CPU binding", "set numa_cpu_bind: true")

    def profile(self, kind: str, start_step: int, steps: int, folder: str) -> Profile:
        env = {"TLLM_PROFILE_START_STOP": f"{start_step}-{start_step + steps}", "TLLM_LLMAPI_ENABLE_NVTX": "1"}
        return Profile(env=env, rank_file_variables=("TLLM_TORCH_PROFILE_TRACE",) if kind == "torch" else ())

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        name = f"trtllm_{pool.role}.yaml"
        files = {name: _as_yaml(json.dumps(pool.args))}
        config = f"{tokens.FILES}/{name}"
        launcher = [*self._binding(pool.role, serving), "trtllm-llmapi-launch"]
        processes = []
        for worker in pool.workers:
            host, http = serving.listen(worker.nodes[0], ports)
            if serving.dynamo:
                command = self._dynamo(pool, serving, serving.dynamo, config)
            else:
                command = [*self._server(pool, serving, config), "--host", host, "--port", http]
            process = ServerProcess(
                launcher + command,
                worker.nodes,
                worker,
                worker.gpus,
                env={"TRTLLM_EPLB_SHM_NAME": f"moe_shared_{tokens.JOB_ID}_{pool.role}{worker.index}"},
                ports=[http],
                files=files,
                http=http,
                srun_options={"oversubscribe": "", "cpu-bind": "none"},
            )
            if self.numa_cpu_bind:  # or else each rank throws away the binding that it was started with
                process.defaults["TLLM_NUMA_AWARE_WORKER_AFFINITY"] = "0"
            if self.acceptance_length and pool.shape.forced_acceptance:
                process.env[_ACCEPTED_DRAFTS] = f"{self.acceptance_length - 1:g}"
            if pool.alone and pool.role == "decode":
                process.env |= DECODE_ALONE_ENV
            processes.append(process)
        return processes

    def _binding(self, role: str, serving: Serving) -> list[str]:
        memory = self.numa_memory_bind
        if memory is None:
            memory = serving.gpu_type in _GRACE_GPUS and role != "agg"
        if self.numa_cpu_bind:
            return ["bash", "-ec", _BIND, "bind", _POLICIES[memory]]
        return ["numactl", "-m", "0,1"] if memory else []

    def _dynamo(self, pool: Pool, serving: Serving, dynamo: Dynamo, config: str) -> list[str]:
        argv = ["python3", "-m", "dynamo.trtllm", "--model-path", serving.model]
        argv += ["--served-model-name", serving.served_name, "--extra-engine-args", config]
        argv += ["--request-plane", dynamo.request_plane, *pool.mode_flags]
        if self.publish_events_and_metrics or pool.kv_events is not None:
            argv.append("--publish-events-and-metrics")
        elif self.publish_metrics:
            argv.append("--publish-metrics")
        return argv

    def _server(self, pool: Pool, serving: Serving, config: str) -> list[str]:
        argv = ["trtllm-serve", serving.model, "--config", config]
        for name in (self.flag_names.tp[0], self.flag_names.ep[0], self.flag_names.pp[0]):
            if pool.args.get(name):
                argv += [f"--{name}", str(pool.args[name])]
        if self.served_model_name:
            argv += ["--served_model_name", self.served_model_name]
        return argv


def _graph_sizes(cap: int) -> list[int]:
    if cap > _LARGEST_GRAPH:
        raise RecipeError(Problem("max_batch_size", f"{cap} is too many requests for CUDA graphs", "lower it"))
    return sorted({1, 2, 4, *range(8, cap + 1, 8), max(cap, 4)})


def _graph_max(graphs: dict[str, Any]) -> int | None:
    sizes = graphs.get("batch_sizes")
    if isinstance(sizes, list) and sizes and all(isinstance(size, int) for size in sizes):
        return int(max(sizes))
    return number(graphs, "max_batch_size")


def _section(args: Flags, name: str) -> dict[str, Any]:
    value = args.get(name)
    return value if isinstance(value, dict) else {}


@functools.lru_cache(maxsize=256)
def _as_yaml(settings: str) -> str:
    """Turns JSON into YAML. It is cached, since dumping is most of what planning a point costs."""
    return yaml.dump(json.loads(settings), Dumper=yaml.CSafeDumper, default_flow_style=None)

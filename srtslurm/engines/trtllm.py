"""TensorRT-LLM: one MPI launch for each worker, with its settings in a generated YAML file."""

import functools
import json
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import yaml
from pydantic import Field, NonNegativeInt

from srtslurm.engines.base import Engine, Pool, Profile, ServerProcess, Serving, Shape, number
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags
from srtslurm.rundir import tokens

_GRACE_GPUS = ("gb200", "gb300", "vrnvl72")  # their GPU memory shows as further NUMA nodes, which the host must not use
_PARALLELISM = ("tensor_parallel_size", "moe_expert_parallel_size", "pipeline_parallel_size")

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

    distribution = "tensorrt_llm"
    uses_mpi = True
    metrics_path = "/prometheus/metrics"  # /metrics is JSON, and reading it takes the figures away
    sums: ClassVar = {
        "running_requests": r"trtllm_num_requests_running\b",
        "queued_requests": r"trtllm_num_requests_waiting\b",
        "requests_total": r"trtllm_request_success_total\b",
    }
    means: ClassVar = {"kv_usage": r"trtllm_kv_cache_utilization\b", "prefix_hit_rate": r"trtllm_kv_cache_hit_rate\b"}
    log_facts: ClassVar = {"kv_cache_tokens": r"for max tokens in paged KV cache \((\d+)\)"}
    fatal: ClassVar = {
        r"Executor worker returned error|MPI_ABORT was invoked": "read the first traceback in the step's log",
        r"Extra inputs are not permitted \[type=|LLM got invalid argument": "this image does not know a key in args",
    }
    vocabulary: ClassVar = {
        "tp": "tensor_parallel_size",
        "batch": "max_batch_size",
        "context": "max_seq_len",
        "memory": "kv_cache_config.free_gpu_memory_fraction",
        "chunk": "max_num_tokens",
    }
    must_agree = ("kv_cache_config.dtype", "kv_cache_config.tokens_per_block", "cache_transceiver_config.backend")

    @property
    def starts_per_node(self) -> int:
        return self.sequential_node_start

    def settings(self, args: Flags) -> Flags:
        args = {name.replace("-", "_"): value for name, value in args.items()}
        graphs = _section(args, "cuda_graph_config")
        if graphs.get("batch_sizes") == "auto":
            if not (cap := number(args, "max_batch_size")):
                raise RecipeError(Problem("cuda_graph_config", "batch_sizes: auto has no cap", "set max_batch_size"))
            sizes = sorted({1, 2, 4, *range(8, cap + 1, 8), max(cap, 4)})
            args["cuda_graph_config"] = {**graphs, "batch_sizes": sizes}
        return args

    def served_name(self, args: Flags) -> str | None:
        return self.served_model_name

    def shape(self, args: Flags) -> Shape:
        tp, ep, pp = (number(args, name) or 1 for name in _PARALLELISM)
        ranks = tp if args.get("enable_attention_dp") else 1
        cap, graphs = number(args, "max_batch_size"), _section(args, "cuda_graph_config")
        sizes = graphs.get("batch_sizes")
        listed = isinstance(sizes, list) and all(isinstance(size, int) for size in sizes)
        method = str(_section(args, "speculative_config").get("decoding_type", "none")).lower()
        return Shape(
            gpus=tp * pp * (number(args, "context_parallel_size") or 1),
            tp=tp,
            pp=pp,
            ep=ep,
            dp=ranks,
            dp_attention=ranks > 1,
            max_batch=cap and cap * ranks,
            graph_max=max(sizes) if sizes and listed else number(graphs, "max_batch_size"),
            context=number(args, "max_seq_len"),
            stream_interval=number(args, "stream_interval") or 1,
            spec_decoding=method if method in ("none", "mtp") else "draft_model",
        )

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        if pool.shape.ep > pool.shape.tp:
            cause = f"expert parallelism of {pool.shape.ep} needs more GPUs than tensor_parallel_size {pool.shape.tp}"
            yield Problem("moe_expert_parallel_size", cause, "lower it, or raise tensor_parallel_size", "warning")
        if isinstance(self.numa_memory_bind, str) and not self.numa_cpu_bind:
            yield Problem("/engine.numa_memory_bind", "this policy follows the CPU binding", "set numa_cpu_bind: true")

    def profile(self, kind: str, start_step: int, steps: int, folder: str) -> Profile:
        env = {"TLLM_PROFILE_START_STOP": f"{start_step}-{start_step + steps}", "TLLM_LLMAPI_ENABLE_NVTX": "1"}
        return Profile(env={**env, "TLLM_TORCH_PROFILE_TRACE": f"{folder}/trace.json"} if kind == "torch" else env)

    def launch(self, pool: Pool, serving: Serving) -> list[ServerProcess]:
        name = f"trtllm_{pool.role}.yaml"
        files, config = {name: _as_yaml(json.dumps(pool.args))}, f"{tokens.FILES}/{name}"
        processes = []
        for worker in pool.workers:
            host, http = serving.listen(worker.nodes[0])
            command = self._dynamo(pool, serving, config) if serving.dynamo else self._server(pool, serving, config)
            processes.append(
                ServerProcess(
                    [*self._binding(pool.role, serving), "trtllm-llmapi-launch", *command]
                    + ([] if serving.dynamo else ["--host", host, "--port", http]),
                    worker.nodes,
                    worker,
                    worker.gpus,
                    env={"TRTLLM_EPLB_SHM_NAME": f"moe_shared_{tokens.JOB_ID}_{pool.role}{worker.index}"},
                    # Unless this is set, each rank throws away the binding that it was started with.
                    defaults={"TLLM_NUMA_AWARE_WORKER_AFFINITY": "0"} if self.numa_cpu_bind else {},
                    ports=[http],
                    files=files,
                    http=http,
                    srun_options={"oversubscribe": "", "cpu-bind": "none"},
                )
            )
        return processes

    def _binding(self, role: str, serving: Serving) -> list[str]:
        memory = self.numa_memory_bind
        if memory is None:
            memory = serving.gpu_type in _GRACE_GPUS and role != "agg"
        if self.numa_cpu_bind:
            return ["bash", "-ec", _BIND, "bind", _POLICIES[memory]]
        return ["numactl", "-m", "0,1"] if memory else []

    def _dynamo(self, pool: Pool, serving: Serving, config: str) -> list[str]:
        assert serving.dynamo
        argv = ["python3", "-m", "dynamo.trtllm", "--model-path", serving.model]
        argv += ["--served-model-name", serving.served_name, "--extra-engine-args", config]
        argv += ["--request-plane", serving.dynamo.request_plane, *pool.mode_flags]
        if self.publish_events_and_metrics or pool.kv_events is not None:
            return [*argv, "--publish-events-and-metrics"]
        return [*argv, "--publish-metrics"] if self.publish_metrics else argv

    def _server(self, pool: Pool, serving: Serving, config: str) -> list[str]:
        argv = ["trtllm-serve", serving.model, "--config", config]
        for name in _PARALLELISM:
            argv += [f"--{name}", str(pool.args[name])] if pool.args.get(name) else []
        return [*argv, "--served_model_name", self.served_model_name] if self.served_model_name else argv


def _section(args: Flags, name: str) -> dict[str, Any]:
    value = args.get(name)
    return value if isinstance(value, dict) else {}


@functools.lru_cache(maxsize=256)
def _as_yaml(settings: str) -> str:
    """Cached on the settings' JSON, since dumping is most of what planning a point costs."""
    return yaml.dump(json.loads(settings), Dumper=yaml.CSafeDumper, default_flow_style=None)

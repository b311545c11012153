"""SGLang: one process for each node of a worker."""

import json
import math
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from srtslurm.engines.base import (
    FIND_HUNG_RANK,
    READ_TRACEBACK,
    SESSION_KEEP_ALIVE_S,
    CounterNames,
    Engine,
    Pool,
    Profile,
    ServerProcess,
    Serving,
    Shape,
    Worker,
    dynamo_too_old,
    over_ranks,
    unseen_file,
    wiring_problems,
)
from srtslurm.engines.dynamo import without_dynamo_flags
from srtslurm.engines.flags import FlagNames, first, flags, number, switch, without
from srtslurm.engines.ports import Ports
from srtslurm.errors import Problem
from srtslurm.fields import Flags
from srtslurm.rundir import tokens

_WIRING = frozenset(
    {"model", "model-path", "served-model-name", "host", "port", "nccl-port", "dist-init-addr", "nnodes", "node-rank"}
    | {"disaggregation-mode", "disaggregation-bootstrap-port"}
)
_HICACHE_SWITCHES = ("enable-hierarchical-cache", "enable-hicache", "disaggregation-decode-enable-offload-kvcache")
_ACCEPTANCE = "SGLANG_SIMULATE_ACC_LEN"


class SGLang(Engine):
    type: Literal["sglang"] = "sglang"
    gpu_type: str | None = Field(None, description="Accepted, and without effect, as in srt-slurm.")

    frontends = ("dynamo", "sglang-router", "sglang")
    frontend_alone = "sglang"
    decode_alone_fields: ClassVar = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}  # its mark for no prefill
    flag_names = FlagNames(
        model=("model-path", "model"),
        tp=("tensor-parallel-size", "tp-size", "tp"),
        pp=("pipeline-parallel-size", "pp-size", "pp"),
        dp=("data-parallel-size", "dp-size", "dp"),
        ep=("expert-parallel-size", "ep-size", "ep"),
        attention_dp=("attn-dp-size", "attention-data-parallel-size"),
        dp_attention=("enable-dp-attention",),
        max_batch=("max-running-requests",),
        graph_max=("cuda-graph-max-bs", "cuda-graph-max-bs-decode"),
        graph_sizes=("cuda-graph-bs", "cuda-graph-bs-decode"),
        no_graphs=("disable-cuda-graph",),
        context=("context-length",),
        memory=("mem-fraction-static",),
        chunk=("chunked-prefill-size",),
        stream_interval=("stream-interval",),
        kv_tokens=("max-total-tokens",),
        spec_method=("speculative-algorithm",),
        spec_model=("speculative-draft-model-path", "speculative-draft-model"),
        config_file=("config",),
        unrelated=("attn", "attn-"),
    )
    distribution = "sglang"
    repository = "sglang"
    dynamo_releases: ClassVar = {(0, 5, 11): "1.2.1", (0, 5, 14): "1.3.1", (0, 5, 16): "1.4.2", (0, 5, 21): "1.6.1"}
    flush_path = "/flush_cache"
    sums: ClassVar = {
        "running_requests": r"sglang[:_]num_running_reqs\b",
        "queued_requests": r"sglang[:_]num_(queue_reqs|(prefill|decode)_(prealloc|bootstrap)_queue_reqs)\b",
        "requests_total": r"sglang[:_]num_requests_total\b",
        "prompt_tokens_total": r"sglang[:_]prompt_tokens_total\b",
        "generation_tokens_total": r"sglang[:_]generation_tokens_total\b",
    }
    means: ClassVar = {
        "kv_usage": r"sglang[:_]token_usage\b",
        "prefix_hit_rate": r"sglang[:_]cache_hit_rate\b",
        "accept_length": r"sglang[:_]spec_accept_length\b",
    }
    counters = CounterNames(sums["requests_total"], r"sglang[:_]cached_tokens_total\b", sums["prompt_tokens_total"])
    log_facts: ClassVar = {
        "kv_cache_tokens": r"max_total_num_tokens=(\d+)",
        "weights_s": r"Load weight end\..*?elapsed=([\d.]+)",
        "capture_s": r"Capture .*?(?:cuda|CUDA) graph end\..*?(?:Time elapsed: |elapsed=)([\d.]+)",
    }
    # It prints its settings as a record before 1.0, and as a dict since.
    size_patterns: ClassVar = {
        "logged_tp": r"server_args=.*?[ (']tp_size(?:=|': )(\d+)",
        "logged_pp": r"server_args=.*?[ (']pp_size(?:=|': )(\d+)",
        "logged_replicas": r"server_args=(?!.*enable_dp_attention(?:=|': )True).*?[ (']dp_size(?:=|': )(\d+)",
    }
    fatal: ClassVar = {
        r"(Scheduler|DataParallelController|okenizerManager) hit an exception": READ_TRACEBACK,
        r"Received sigquit from a child|SIGQUIT received\. |Triggering SIGQUIT for cleanup": READ_TRACEBACK,
        r"watchdog timeout \(.*soft=False": FIND_HUNG_RANK,
        r"RuntimeError: Not enough memory\. Please": "raise mem-fraction-static, or give the worker more GPUs",
        r"Exception: Capture (prefill )?(cuda|CUDA) graph failed": "lower cuda-graph-max-bs or mem-fraction-static",
        r"Server error: \[Errno 98\]": "another process holds the bootstrap port; end it, or ask for exclusive nodes",
        r"Prefill instance failed to register to bootstrap server: ": "check that the worker's nodes reach each other",
        r"Unexpected transfer worker error|nixlBackendError: ": "KV transfer fails; check RDMA and UCX settings",
    }
    cache_variables: ClassVar = {
        "SGLANG_CACHE_DIR": "sglang",
        "SGLANG_DG_CACHE_DIR": "deep_gemm",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    }
    prefill_sees_output = True
    must_agree = ("page-size", "kv-cache-dtype", "disaggregation-transfer-backend")
    parser_check = """\
import argparse, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
parser.parse_args(["--model-path", "model", *sys.argv[1:]])
"""

    def shape(self, args: Flags) -> Shape:
        names = self.flag_names
        tp = number(args, *names.tp) or 1
        pp = number(args, *names.pp) or 1
        replicas = number(args, *names.dp) or 1
        attention_ranks = number(args, *names.attention_dp) or 1
        if switch(args, *names.dp_attention):  # the ranks split the tensor-parallel group rather than copy it
            attention_ranks = replicas
            replicas = 1
        sizes = [names.tp, names.pp, names.dp]
        if replicas > 1:
            sizes.append(names.dp_attention)
        unreadable = unseen_file(names, args, sizes)
        return Shape(
            gpus=None if unreadable else tp * pp * replicas,
            unreadable=unreadable,
            tp=tp,
            pp=pp,
            ep=number(args, *names.ep) or 1,
            dp=replicas * attention_ranks,
            dp_attention=attention_ranks > 1,
            max_batch=over_ranks(number(args, *names.max_batch), replicas),
            graph_max=self._graph_max(args),
            context=number(args, *names.context),
            stream_interval=number(args, *names.stream_interval) or 1,
            spec_decoding=self._spec_decoding(args),
            kv_cache_tokens=over_ranks(number(args, *names.kv_tokens), replicas * attention_ranks),
        )

    def _graph_max(self, args: Flags) -> int | None:
        names = self.flag_names
        largest = number(args, *names.graph_max)
        listed = first(args, *names.graph_sizes)
        if isinstance(listed, list) and listed:
            largest = number({names.graph_sizes[0]: listed[-1]}, names.graph_sizes[0])
        return None if switch(args, *names.no_graphs) else largest

    def _spec_decoding(self, args: Flags) -> str:
        method = first(args, *self.flag_names.spec_method)
        if not method:
            return "none"
        # Without a draft model it uses the model's own MTP layers, unless it drafts from the text so far.
        if first(args, *self.flag_names.spec_model) or str(method).upper() == "NGRAM":
            return "draft_model"
        return "mtp"

    def forced_acceptance(self, effective: Flags, env: dict[str, str]) -> object:
        return self.acceptance_length or env.get(_ACCEPTANCE)

    def offload_backend(self, effective: Flags) -> str:
        if store := _outside_store(effective):
            return store
        return "hicache" if any(map(effective.get, _HICACHE_SWITCHES)) else ""

    def outlives_flush(self, effective: Flags) -> bool:
        return bool(effective.get("hicache-storage-backend") or _outside_store(effective))

    def logged_sizes(self, shape: Shape) -> dict[str, int]:
        return {"logged_tp": shape.tp, "logged_pp": shape.pp, "logged_replicas": _replicas(shape)}

    def with_batch(self, args: Flags, batch: int) -> Flags:
        names = self.flag_names
        effective = self.effective(self.settings(args), ())
        shape = self.shape(effective)
        per_rank = math.ceil(batch / shape.dp)
        # The graphs' flags were renamed after 0.5.11, and each release refuses the other name.
        renamed = any(name.endswith("-decode") for name in effective.keys() & {*names.graph_max, *names.graph_sizes})
        changed = {
            names.max_batch[0]: per_rank * shape.dp // _replicas(shape),
            names.graph_max[1] if renamed else names.graph_max[0]: per_rank,
        }
        return without(names, args, names.max_batch, names.graph_max, names.graph_sizes) | changed

    def prefetches_weights(self, args: Flags) -> bool:
        return bool(args.get("weight-loader-prefetch-checkpoints")) or args.get("load-format") == "dummy"

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        yield from wiring_problems(pool, self.flag_names, serving)
        if serving.dynamo and serving.dynamo.installs_before((1, 1)) and self.release(serving.image) >= (0, 5, 11):
            yield dynamo_too_old(serving, self.dynamo_for(serving.image))
        shape = pool.shape
        for kind, size in (("expert", shape.ep), ("data", shape.dp if shape.dp_attention else 1)):
            if size > shape.tp:
                cause = f"{kind} parallelism of {size} needs more GPUs than the tensor-parallel group of {shape.tp}"
                yield Problem(f"{kind}-parallel-size", cause, "lower it, or raise tensor-parallel-size", "warning")

    def profile(self, kind: str, start_step: int, steps: int, folder: str) -> Profile:
        activities = ["CPU", "GPU", "MEM"] if kind == "torch" else ["CUDA_PROFILER"]
        start = {"output_dir": folder, "start_step": start_step, "num_steps": steps, "activities": activities}
        return Profile(env={"SGLANG_TORCH_PROFILER_DIR": folder}, start=start)

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        module = "dynamo.sglang" if serving.dynamo else "sglang.launch_server"
        command = ["python3", "-m", module, "--model-path", serving.model, "--served-model-name", serving.served_name]
        command += pool.mode_flags
        if serving.dynamo:
            command += ["--request-plane", serving.dynamo.request_plane]
        args = {"enable-metrics": True} | pool.args
        if pool.alone:
            args = without_dynamo_flags(args)
        if pool.alone and pool.role == "decode":
            command += ["--disaggregation-mode", "decode"]
            args["disaggregation-transfer-backend"] = "fake"
        if serving.sessions:
            args.setdefault("enable-cache-report", True)
        settings = flags(args, _WIRING)
        processes = []
        for worker in pool.workers:
            processes += _worker_processes(pool, worker, serving, ports)
        for process in processes:
            process.argv = [*command, *process.argv, *settings]
            if serving.sessions:
                process.defaults["SGLANG_TIMEOUT_KEEP_ALIVE"] = str(SESSION_KEEP_ALIVE_S)
            if self.acceptance_length and pool.shape.forced_acceptance:
                process.env[_ACCEPTANCE] = f"{self.acceptance_length:g}"
                process.defaults["SGLANG_SIMULATE_ACC_METHOD"] = "match-expected"
                process.defaults["SGLANG_SIMULATE_ACC_TOKEN_MODE"] = "real-draft-token"
        return processes


def _outside_store(effective: Flags) -> str:
    """The other project's cache that these settings put behind the GPUs' own, if any."""
    if effective.get("enable-lmcache"):
        return "lmcache"
    if effective.get("enable-flexkv") or effective.get("radix-cache-backend") == "flexkv":
        return "flexkv"
    if effective.get("enable-unified-cache-external-linker"):
        return str(effective.get("unified-cache-external-linker-backend") or "mooncake")
    return ""


def _replicas(shape: Shape) -> int:
    """The whole copies of the model in one worker."""
    if shape.gpus:
        return shape.gpus // (shape.tp * shape.pp)
    return 1 if shape.dp_attention else shape.dp


def _worker_processes(pool: Pool, worker: Worker, serving: Serving, ports: Ports) -> list[ServerProcess]:
    """One worker's processes, each with only the flags that connect it to the others."""
    bootstrap = ports.one(*worker.nodes) if pool.mode == "prefill" else ""
    # With attention ranks SGLang also uses the ports that follow the rendezvous port.
    rendezvous = ports.take(16, worker.nodes) if len(worker.nodes) > 1 else []
    processes = []
    for rank, node in enumerate(worker.nodes):
        host, http = serving.listen(node, ports) if rank == 0 else (tokens.ip(node), ports.http(node))
        process = ServerProcess(
            ["--host", host, "--port", http],
            (node,),
            worker,
            worker.gpus,
            # It listens on --host, but would send decode workers to the default route's address.
            defaults={"SGLANG_HOST_IP": tokens.ip(node)},
            ports=[http],
            leads=rank == 0,
            own_metrics=pool.shape.dp > 1,
            http=http,
            scheme="grpc" if pool.effective.get("grpc-mode") else "http",
            bootstrap=bootstrap,
        )
        if pool.shape.dp == 1 or pool.shape.dp_attention:  # whole replicas would all bind the one given
            nccl = ports.one(node)
            process.argv += ["--nccl-port", nccl]
            process.ports.append(nccl)
        if bootstrap:
            process.argv += ["--disaggregation-bootstrap-port", bootstrap]
        if rendezvous:
            process.argv += ["--dist-init-addr", f"{tokens.ip(worker.nodes[0])}:{rendezvous[0]}"]
            process.argv += ["--nnodes", str(len(worker.nodes)), "--node-rank", str(rank)]
        if pool.kv_events is not None:
            events = ports.take(pool.shape.dp, [node])  # each rank adds its number
            process.argv += ["--kv-events-config", json.dumps({**pool.kv_events, "endpoint": f"tcp://*:{events[0]}"})]
            process.ports += events
        processes.append(process)
    if bootstrap:
        processes[0].ports.append(bootstrap)
    processes[0].ports += rendezvous
    return processes

"""SGLang: one process for each node of a worker."""

import json
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from srtslurm.engines.base import (
    Engine,
    Pool,
    Profile,
    ServerProcess,
    Serving,
    Shape,
    dynamo_too_old,
    flags,
    number,
    wiring_problems,
)
from srtslurm.errors import Problem
from srtslurm.fields import Flags
from srtslurm.rundir import tokens

_WIRING = frozenset(
    {"model", "model-path", "served-model-name", "host", "port", "nccl-port", "dist-init-addr", "nnodes", "node-rank"}
    | {"disaggregation-mode", "disaggregation-bootstrap-port"}
)


class SGLang(Engine):
    type: Literal["sglang"] = "sglang"
    gpu_type: str | None = Field(None, description="Accepted, and without effect, as in srt-slurm.")

    distribution = repository = "sglang"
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
    log_facts: ClassVar = {"kv_cache_tokens": r"max_total_num_tokens=(\d+)"}
    fatal: ClassVar = {
        r"Scheduler hit an exception|Received sigquit from a child": "read the traceback above it in the step's log",
        r"Not enough memory\. Please try to increase": "raise mem-fraction-static, or give the worker more GPUs",
        r"Capture (prefill )?(cuda|CUDA) graph failed": "lower cuda-graph-max-bs or mem-fraction-static",
    }
    vocabulary: ClassVar = {
        "tp": "tensor-parallel-size",
        "batch": "max-running-requests",
        "context": "context-length",
        "memory": "mem-fraction-static",
        "chunk": "chunked-prefill-size",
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
        tp = number(args, "tensor-parallel-size", "tp-size", "tp") or 1
        pp = number(args, "pipeline-parallel-size", "pp-size") or 1
        replicas = number(args, "data-parallel-size", "dp-size", "dp") or 1
        attention_ranks = replicas if args.get("enable-dp-attention") else number(args, "attn-dp-size") or 1
        if args.get("enable-dp-attention"):
            replicas = 1  # the ranks split the tensor-parallel group rather than copy it
        cap, listed = number(args, "max-running-requests"), args.get("cuda-graph-bs")
        graph_max = number(args, "cuda-graph-max-bs", "cuda-graph-max-bs-decode")
        if isinstance(listed, list) and listed:
            graph_max = number({"cuda-graph-bs": listed[-1]}, "cuda-graph-bs")
        speculative = args.get("speculative-algorithm") or args.get("speculative-algo")
        drafter = "draft_model" if "speculative-draft-model-path" in args else "mtp"
        return Shape(
            gpus=None if "config" in args else tp * pp * replicas,
            tp=tp,
            pp=pp,
            ep=number(args, "expert-parallel-size", "ep-size", "ep") or 1,
            dp=replicas * attention_ranks,
            dp_attention=attention_ranks > 1,
            max_batch=cap and cap * replicas,
            graph_max=None if args.get("disable-cuda-graph") else graph_max,
            context=number(args, "context-length"),
            stream_interval=number(args, "stream-interval") or 1,
            spec_decoding=drafter if speculative else "none",
        )

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        yield from wiring_problems(pool, ("model-path", "model"), serving)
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

    def launch(self, pool: Pool, serving: Serving) -> list[ServerProcess]:
        module = "dynamo.sglang" if serving.dynamo else "sglang.launch_server"
        command = ["python3", "-m", module, "--model-path", serving.model, "--served-model-name", serving.served_name]
        command += pool.mode_flags
        if serving.dynamo:
            command += ["--request-plane", serving.dynamo.request_plane]
        settings = flags({"enable-metrics": True} | pool.args, _WIRING)
        scheme = "grpc" if pool.args.get("grpc-mode") else "http"
        processes = []
        for worker in pool.workers:
            bootstrap = serving.ports.one() if pool.role == "prefill" else ""
            # With attention ranks SGLang also uses the ports that follow the rendezvous port.
            rendezvous = serving.ports.take(16) if len(worker.nodes) > 1 else []
            for rank, node in enumerate(worker.nodes):
                host, http = serving.listen(node) if rank == 0 else (tokens.ip(node), serving.ports.http())
                argv, ports = [*command, "--host", host, "--port", http], [http]
                if pool.shape.dp == 1 or pool.shape.dp_attention:  # whole replicas would all bind the one given
                    ports.append(serving.ports.one())
                    argv += ["--nccl-port", ports[-1]]
                if bootstrap:
                    argv += ["--disaggregation-bootstrap-port", bootstrap]
                if rendezvous:
                    argv += ["--dist-init-addr", f"{tokens.ip(worker.nodes[0])}:{rendezvous[0]}"]
                    argv += ["--nnodes", str(len(worker.nodes)), "--node-rank", str(rank)]
                if pool.kv_events is not None:
                    events = serving.ports.take(pool.shape.dp)  # each rank adds its number
                    argv += ["--kv-events-config", json.dumps({**pool.kv_events, "endpoint": f"tcp://*:{events[0]}"})]
                    ports += events
                if rank == 0:
                    ports += filter(None, [bootstrap, *rendezvous])
                processes.append(
                    ServerProcess(
                        argv + settings,
                        (node,),
                        worker,
                        worker.gpus,
                        # It listens on --host, but would send decode workers to the default route's address.
                        defaults={"SGLANG_HOST_IP": tokens.ip(node)},
                        ports=ports,
                        leads=rank == 0,
                        own_metrics=pool.shape.dp > 1,
                        http=http,
                        scheme=scheme,
                        bootstrap=bootstrap,
                    )
                )
        return processes

"""vLLM: one process for each node of a worker, or for each data-parallel rank."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field

from srtslurm.engines.base import (
    Engine,
    Pool,
    Profile,
    ServerProcess,
    Serving,
    Shape,
    Worker,
    dynamo_too_old,
    flags,
    number,
    wiring_problems,
)
from srtslurm.errors import Problem, RecipeError, did_you_mean
from srtslurm.fields import Flags, as_text
from srtslurm.rundir import tokens

_WIRING = frozenset(
    {"model", "served-model-name", "host", "port", "disaggregation-mode", "connector", "kv-transfer-config"}
    | {"headless", "master-addr", "master-port", "nnodes", "node-rank"}
    | {f"data-parallel-{name}" for name in ("address", "rpc-port", "size-local", "start-rank", "rank", "hybrid-lb")}
)
# These are on unless switched off, so leaving the flag out would ignore a recipe's `false`.
_ON_BY_DEFAULT = ("enable-prefix-caching", "enable-chunked-prefill", "async-scheduling", "enable-flashinfer-autotune")
_CONNECTORS: dict[str, dict[str, Any]] = {
    "nixl": {"kv_connector": "NixlConnector", "kv_role": "kv_both"},
    "lmcache": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"},
    "kvbm": {
        "kv_connector": "DynamoConnector",
        "kv_connector_module_path": "kvbm.vllm_integration.connector",
        "kv_role": "kv_both",
    },
    "moriio": {"kv_connector": "MoRIIOConnector"},
}


@dataclass(frozen=True)
class _Part:
    """The share of a worker that one process runs."""

    node: int
    gpus: tuple[int, ...]
    flags: list[str]
    leads: bool = True


class VLLM(Engine):
    type: Literal["vllm"] = "vllm"
    connector: str | None = Field(
        "nixl", description="KV connector: nixl, lmcache, kvbm, moriio, JSON, or null for none."
    )
    dp_launch_mode: Literal["per_node", "per_gpu"] = Field("per_node", description="Processes under data parallelism.")
    set_visible_devices: bool | None = Field(
        None, description="Mask GPUs rather than pass `--device-ids`; by default only where that flag may be missing."
    )
    vllm_serve_binary: str = Field("vllm", description="The program that has the `serve` command.")
    allow_prefill_decode_colocation: bool = Field(False, description="Use one node if all workers fit it.")
    allow_prefill_decode_colocation_across_nodes: bool = Field(False, description="Pack them over several, too.")

    nullable = ("connector",)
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
    log_facts: ClassVar = {
        "kv_cache_tokens": r"KV cache size: ([\d,]+) tokens",
        "max_concurrency": r"Maximum concurrency for [\d,]+ tokens per request: ([\d.]+)x",
    }
    fatal: ClassVar = {
        r"EngineCore (failed to start|encountered a fatal error)": "read the traceback below it in the step's log",
        r"No available memory for the cache blocks": "raise gpu-memory-utilization, or give the worker more GPUs",
        r"is less than desired GPU memory utilization": "another process holds the GPU; or lower that setting",
    }
    vocabulary: ClassVar = {
        "tp": "tensor-parallel-size",
        "batch": "max-num-seqs",
        "context": "max-model-len",
        "memory": "gpu-memory-utilization",
        "chunk": "max-num-batched-tokens",
    }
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
        return args | {f"no-{name}": True for name in _ON_BY_DEFAULT if args.get(name) is False}

    def shape(self, args: Flags) -> Shape:
        tp = number(args, "tensor-parallel-size") or 1
        pp = number(args, "pipeline-parallel-size") or 1
        dp = number(args, "data-parallel-size") or 1
        cap, speculative = number(args, "max-num-seqs"), _json(args, "speculative-config")
        method = speculative.get("method") or args.get("spec-method") or speculative.get("model")
        # Capture sizes count tokens, and a request brings its drafts with it.
        drafts = number(speculative, "num_speculative_tokens") or number(args, "spec-tokens") or 0
        graph_tokens = None if args.get("enforce-eager") else number(args, "max-cudagraph-capture-size")
        experts = bool(args.get("enable-expert-parallel"))
        return Shape(
            gpus=None if "config" in args else tp * pp * dp * (number(args, "prefill-context-parallel-size") or 1),
            tp=tp,
            pp=pp,
            ep=tp * dp if experts else 1,
            dp=dp,
            dp_attention=dp > 1 and experts,
            max_batch=cap and cap * dp,
            graph_max=graph_tokens and graph_tokens // (1 + drafts),
            context=int(length) if (length := as_text(args.get("max-model-len"))).isdecimal() else None,  # or auto, 32k
            stream_interval=number(args, "stream-interval") or 1,
            spec_decoding="none" if not method else "mtp" if "mtp" in str(method) else "draft_model",
        )

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        yield from wiring_problems(pool, ("model",), serving)
        if serving.dynamo and serving.dynamo.installs_before((0, 9)) and self.release(serving.image) >= (0, 14):
            yield dynamo_too_old(serving, self.dynamo_for(serving.image))
        worker, replica = pool.workers[0], pool.shape.tp * pool.shape.pp
        local, total = len(worker.gpus), len(worker.gpus) * len(worker.nodes)
        if self._splits(pool, serving) and pool.shape.gpus and pool.shape.gpus <= total:
            if len(worker.nodes) > 1 and (pool.shape.gpus < total or max(replica, local) % min(replica, local)):
                cause = f"{pool.shape.dp} ranks of {replica} GPUs do not divide {len(worker.nodes)} nodes of {local}"
                yield Problem("data-parallel-size", cause, "make the ranks fill the worker's nodes evenly", "unfit")
            elif self.dp_launch_mode == "per_gpu" and replica > local:
                yield Problem("/engine.dp_launch_mode", "per_gpu cannot start a rank across nodes", "use per_node")
        connector = as_text(pool.args.get("connector", self.connector))
        if connector.lower() not in (*_CONNECTORS, "", "none", "null") and not connector.startswith("{"):
            yield Problem(
                "/engine.connector", f"no connector is named {connector}", did_you_mean(connector, _CONNECTORS)
            )

    def profile(self, kind: str, start_step: int, steps: int, folder: str) -> Profile:
        profiler = {"profiler": "torch", "torch_profiler_dir": folder} if kind == "torch" else {"profiler": "cuda"}
        config = {**profiler, "delay_iterations": start_step, "max_iterations": steps}
        return Profile(args={"profiler-config": config}, start={})

    def launch(self, pool: Pool, serving: Serving) -> list[ServerProcess]:
        names = pool.args.get("served-model-name")
        served = ["--served-model-name", *(map(as_text, names) if isinstance(names, list) else [serving.served_name])]
        if serving.dynamo:
            command = ["python3", "-m", "dynamo.vllm", "--model", serving.model, *served]
            command += [*pool.mode_flags, "--request-plane", serving.dynamo.request_plane]
        else:
            command = [self.vllm_serve_binary, "serve", serving.model, *served]
        leading, following = flags(pool.args, _WIRING), flags(pool.args, _WIRING | {"api-server-count"})
        processes = []
        for worker in pool.workers:
            # Each data-parallel rank adds its number to the side channel's port and to the events' port.
            rendezvous, side_channel = serving.ports.take(2), serving.ports.take(pool.shape.dp)
            for index, part in enumerate(self._parts(pool, worker, serving, rendezvous)):
                process = self._process(pool, worker, part, serving, command)
                process.argv += leading if part.leads else following
                process.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = side_channel[0]
                process.ports += [] if index else rendezvous + side_channel
                processes.append(process)
        return processes

    def _splits(self, pool: Pool, serving: Serving) -> bool:
        """Whether its data-parallel ranks take requests separately. Without a router, one server leads them all."""
        return pool.shape.dp > 1 and not serving.public_host

    def _parts(self, pool: Pool, worker: Worker, serving: Serving, rendezvous: list[str]) -> list[_Part]:
        head, replica = tokens.ip(worker.nodes[0]), pool.shape.tp * pool.shape.pp
        coordinator = ["--data-parallel-address", head, "--data-parallel-rpc-port", rendezvous[0]]
        if self._splits(pool, serving) and replica <= len(worker.gpus):
            local = min(len(worker.gpus) // replica, pool.shape.dp)
            if self.dp_launch_mode == "per_gpu":
                places = [(node, worker.gpus[i * replica :][:replica]) for node in worker.nodes for i in range(local)]
                return [
                    _Part(node, gpus, ["--data-parallel-rank", str(rank), *coordinator])
                    for rank, (node, gpus) in enumerate(places)
                ]
            if serving.dynamo or len(worker.nodes) > 1:
                shared = ["--data-parallel-size-local", str(local), *coordinator, "--data-parallel-hybrid-lb"]
                return [
                    _Part(node, worker.gpus, [*shared, "--data-parallel-start-rank", str(index * local)])
                    for index, node in enumerate(worker.nodes)
                ]
        if len(worker.nodes) == 1:
            return [_Part(worker.nodes[0], worker.gpus, [])]
        shared = ["--master-addr", head, "--master-port", rendezvous[1], "--nnodes", str(len(worker.nodes))]
        shared += coordinator if pool.shape.dp > 1 else []
        return [
            _Part(node, worker.gpus, [*shared, "--node-rank", str(rank), *(["--headless"] if rank else [])], not rank)
            for rank, node in enumerate(worker.nodes)
        ]

    def _process(self, pool: Pool, worker: Worker, part: _Part, serving: Serving, command: list[str]) -> ServerProcess:
        process = ServerProcess([*command, *part.flags], (part.node,), worker, part.gpus, leads=part.leads)
        process.wrapper = serving.dynamo.wrapper if serving.dynamo else ()
        process.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = tokens.ip(part.node)
        if part.leads and not serving.dynamo:
            host, process.http = serving.listen(part.node)
            process.argv += ["--host", host, "--port", process.http]
            process.ports.append(process.http)
        if len(worker.nodes) == 1:  # it scans upward from here, so workers on one node need a range each
            process.env["VLLM_PORT"] = str(serving.ports.block(50))
        else:  # ranks on several nodes would race for the same ones
            process.unset = ("VLLM_PORT",)
            process.defaults["GLOO_SOCKET_IFNAME"] = tokens.nic(part.node)
        if transfer := self._transfer(pool, process, serving):
            process.argv += ["--kv-transfer-config", transfer]
        if serving.dynamo or pool.kv_events is not None:
            events = serving.ports.take(pool.shape.dp)
            process.env["DYN_VLLM_KV_EVENT_PORT"] = events[0]
            process.ports += events
        if pool.kv_events is not None and "kv-events-config" not in pool.args:
            config = {"enable_kv_cache_events": True, **pool.kv_events, "endpoint": f"tcp://*:{events[0]}"}
            process.argv += ["--kv-events-config", json.dumps(config)]
        if len(part.gpus) < serving.gpus_per_node and not self._masks(pool, serving):
            process.masked = False
            process.argv += ["--device-ids", ",".join(map(str, part.gpus))]
        return process

    def _masks(self, pool: Pool, serving: Serving) -> bool:
        """Masking works in every release. `--device-ids` leaves neighbours' GPUs reachable, but came only in 0.24."""
        if self.set_visible_devices is not None:
            return self.set_visible_devices
        if release := self.release(serving.image):
            return release < (0, 24)
        needs_neighbours = "mega" in as_text(pool.args.get("moe-backend"))
        return not (needs_neighbours or (serving.dynamo and (serving.dynamo.version or (0, 0)) >= (1, 4)))

    def _transfer(self, pool: Pool, process: ServerProcess, serving: Serving) -> str:
        if given := pool.args.get("kv-transfer-config"):
            return as_text(given)
        if pool.role == "agg" and not serving.dynamo and "connector" not in {*pool.args, *self.model_fields_set}:
            return ""
        name = as_text(pool.args.get("connector") or self.connector)
        if name.lower() not in _CONNECTORS:
            return name if name.startswith("{") else ""
        config, one_way = _CONNECTORS[name.lower()], "kv_producer" if pool.role == "prefill" else "kv_consumer"
        # vLLM 0.23 warns of kv_both for NIXL, and 0.36 refuses it with pipelines. Published Dynamo runs used it.
        if name == "nixl" and pool.role != "agg" and (pool.shape.pp > 1 or not serving.dynamo):
            config = {**config, "kv_role": one_way}
        if name == "moriio" and serving.registry:
            ranks = pool.shape.tp * pool.shape.pp * pool.shape.dp
            handshake, notify = serving.ports.take(ranks), serving.ports.take(ranks)
            process.ports += handshake + notify
            process.env |= {"VLLM_HOST_IP": tokens.ip(process.nodes[0]), "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"}
            host, port = serving.registry.host, serving.registry.port
            extra = {"proxy_ip": host, "proxy_ping_port": port, "http_port": process.http, "read_mode": True}
            config = {
                **config,
                "kv_role": one_way,
                "kv_connector_extra_config": {**extra, "handshake_port": handshake[0], "notify_port": notify[0]},
            }
        return json.dumps(config)


def _json(args: Flags, name: str) -> dict[str, Any]:
    value = args.get(name) or {}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RecipeError(Problem(name, f"{name} is not valid JSON ({error})", "check its quotes and braces")) from None
    fields = {key.partition(".")[2]: item for key, item in args.items() if key.startswith(f"{name}.")}
    return (value if isinstance(value, dict) else {}) | fields

"""AMD's ATOM: one process for each worker, on one node."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from srtslurm.engines.base import (
    READ_TRACEBACK,
    SESSION_KEEP_ALIVE_S,
    CounterNames,
    Engine,
    Pool,
    ServerProcess,
    Serving,
    Shape,
    Worker,
    over_ranks,
    wiring_problems,
)
from srtslurm.engines.flags import FlagNames, first, flags, kebab, number, switch, without
from srtslurm.engines.ports import LMCACHE_PORT, Ports, json_with_ports
from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags, as_text
from srtslurm.rundir import tokens

# As in srt-slurm, these two keys of `args` are no flags: they add to the KV connectors.
_EXTRA_CONNECTORS = "extra-kv-connectors"
_MOONCAKE_SETTINGS = "mooncake-connector-config"
_WIRING = {"model", "served-model-name", "host", "server-port", "port", _EXTRA_CONNECTORS, _MOONCAKE_SETTINGS}
_ON_BY_DEFAULT = ("enable-prefix-caching", "enable-chunked-prefill")
_ACCEPTANCE = "spec-decode-acceptance-length"


class Atom(Engine):
    type: Literal["atom"] = "atom"
    connector: Literal["mooncake"] = Field("mooncake", description="What moves KV from prefill to decode.")
    mooncake_protocol: Literal["rdma", "tcp"] | None = Field(None, description="By default ATOM's own choice.")

    frontends = ("atomesh",)
    flag_names = FlagNames(
        model=("model",),
        tp=("tensor-parallel-size", "-tp"),
        pp=("pipeline-parallel-size", "-pp"),
        dp=("data-parallel-size", "-dp"),
        cp=("prefill-context-parallel-size", "-pcp"),
        dp_attention=("enable-dp-attention",),
        expert_parallel=("enable-expert-parallel",),
        max_batch=("max-num-seqs",),
        graph_sizes=("cudagraph-capture-sizes",),
        no_graphs=("enforce-eager",),
        context=("max-model-len",),
        memory=("gpu-memory-utilization",),
        chunk=("max-num-batched-tokens",),
        spec_method=("method",),
    )
    distribution = "atom"
    sums: ClassVar = {
        "running_requests": r"atom:requests_running\b",
        "queued_requests": r"atom:requests_waiting\b",
        "requests_total": r"atom:requests_finished_total\b",
        "prompt_tokens_total": r"atom:prompt_tokens_total\b",
        "generation_tokens_total": r"atom:generation_tokens_total\b",
        "prefix_hits_total": r"atom:prefix_cache_cached_tokens_total\b",
        "prefix_queries_total": r"atom:prefix_cache_full_tokens_total\b",
    }
    means: ClassVar = {"kv_usage": r"atom:kv_cache_usage_ratio\b"}
    counters = CounterNames(sums["requests_total"], sums["prefix_hits_total"], sums["prefix_queries_total"])
    log_facts: ClassVar = {"capture_s": r"cudagraph capture.* cost: ([\d.]+)"}
    fatal: ClassVar = {r"proc died unexpectedly \(exitcode": READ_TRACEBACK}
    must_agree = ("kv_cache_dtype", "kv-cache-dtype", "block-size")

    def settings(self, args: Flags) -> Flags:
        """Keeps each name as it is spelt: some of ATOM's flags have underscores, and older releases insist on them."""
        spelt = {name.removeprefix("--"): value for name, value in args.items()}
        for name, value in list(spelt.items()):
            if value is False and name.replace("_", "-") in _ON_BY_DEFAULT:
                spelt[f"no-{name}"] = True
        if self.acceptance_length and spelt.get("method"):
            spelt = {name: value for name, value in spelt.items() if name.replace("_", "-") != _ACCEPTANCE}
            spelt[_ACCEPTANCE] = self.acceptance_length
        return spelt

    def effective(self, args: Flags, extra_args: Sequence[str]) -> Flags:
        return super().effective(kebab(args), extra_args)

    def filling(self, effective: Flags, gpus: int) -> Flags:
        names = self.flag_names
        if number(effective, *names.tp):
            return {}
        others = math.prod(number(effective, *size) or 1 for size in (names.pp, names.dp, names.cp))
        if gpus % others:
            cause = f"its other parallel sizes multiply to {others}, which does not divide {gpus} GPUs"
            raise RecipeError(Problem(names.tp[0], cause, "change them, or the worker's GPUs", "unfit"))
        return {names.tp[0]: gpus // others}

    def shape(self, args: Flags) -> Shape:
        names = self.flag_names
        stated_tp = number(args, *names.tp)
        tp = stated_tp or 1
        pp = number(args, *names.pp) or 1
        dp = number(args, *names.dp) or 1
        cp = number(args, *names.cp) or 1
        dp_attention = switch(args, *names.dp_attention)
        ranks = tp * dp if dp_attention else dp
        method = first(args, *names.spec_method) or "none"
        return Shape(
            gpus=tp * pp * dp * cp if stated_tp else None,
            tp=tp,
            pp=pp,
            ep=tp * dp if switch(args, *names.expert_parallel) else 1,
            dp=ranks,
            dp_attention=dp_attention and ranks > 1,
            max_batch=over_ranks(number(args, *names.max_batch), ranks),
            graph_max=self._graph_max(args),
            context=number(args, *names.context),
            spec_decoding=str(method) if method in ("none", "mtp") else "draft_model",
        )

    def _graph_max(self, args: Flags) -> int | None:
        listed = as_text(first(args, *self.flag_names.graph_sizes)).strip("[] ").split(",")
        sizes = [int(size) for size in listed if size.strip().isdecimal()]
        if switch(args, *self.flag_names.no_graphs):
            return None
        return max(sizes, default=None)

    def forced_acceptance(self, effective: Flags, env: dict[str, str]) -> object:
        return effective.get(_ACCEPTANCE)

    def with_batch(self, args: Flags, batch: int) -> Flags:
        names = self.flag_names
        per_rank = math.ceil(batch / self.shape(self.effective(args, ())).dp)
        sizes = sorted({*(2**power for power in range(per_rank.bit_length())), per_rank})
        changed = {names.max_batch[0]: per_rank, names.graph_sizes[0]: json.dumps(sizes)}
        return without(names, args, names.max_batch, names.graph_sizes) | changed

    def offload_backend(self, effective: Flags) -> str:
        connectors = as_text([effective.get(_EXTRA_CONNECTORS), effective.get("kv-transfer-config")])
        return "lmcache" if "lmcache" in connectors else ""

    def services(self, effective: Flags) -> tuple[str, ...]:
        return ("lmcache-server",) if "lmcache_mp" in as_text(effective.get(_EXTRA_CONNECTORS)) else ()

    def problems(self, pool: Pool, serving: Serving) -> Iterator[Problem]:
        yield from wiring_problems(pool, self.flag_names, serving)
        if len(pool.workers[0].nodes) > 1:
            yield Problem(f"/roles.{pool.role}.gpus", "an ATOM worker must fit one node", "give it fewer GPUs", "unfit")
        extra = pool.effective.get(_EXTRA_CONNECTORS, [])
        if not (isinstance(extra, list) and all(isinstance(connector, dict) for connector in extra)):
            yield Problem(_EXTRA_CONNECTORS, f"{_EXTRA_CONNECTORS} is not a list of mappings", "write one")
        if not isinstance(pool.effective.get(_MOONCAKE_SETTINGS, {}), dict):
            yield Problem(_MOONCAKE_SETTINGS, f"{_MOONCAKE_SETTINGS} is not a mapping", "write one")

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        command = ["python3", "-m", "atom.entrypoints.openai_server", "--model", serving.model]
        command += ["--served-model-name", serving.served_name]
        if serving.sessions and "timeout-keep-alive" not in pool.effective:
            command += ["--timeout-keep-alive", str(SESSION_KEEP_ALIVE_S)]
        settings = flags(pool.args, skip=[name for name in pool.args if name.replace("_", "-") in _WIRING])
        processes = []
        for worker in pool.workers:
            node = worker.nodes[0]
            host, http = serving.listen(node, ports)
            internal = ports.one(node)
            process = ServerProcess(
                [*command, "--host", host, "--server-port", http, "--port", internal],
                (node,),
                worker,
                worker.gpus,
                defaults={"ATOM_HOST_IP": tokens.ip(node)},
                ports=[http, internal],
                http=http,
            )
            if "kv-transfer-config" not in pool.effective:
                process.argv += self._transfer_flags(pool, worker, process, ports)
            process.argv += settings
            processes.append(process)
        return processes

    def _transfer_flags(self, pool: Pool, worker: Worker, process: ServerProcess, ports: Ports) -> list[str]:
        connectors = [_with_lmcache_port(connector) for connector in pool.effective.get(_EXTRA_CONNECTORS, [])]
        if pool.mode != "agg":
            handshake = ports.take(len(worker.gpus), worker.nodes)  # each rank adds its number
            process.ports += handshake
            mooncake = {
                **pool.effective.get(_MOONCAKE_SETTINGS, {}),
                "kv_connector": self.connector,
                "kv_role": "kv_producer" if pool.mode == "prefill" else "kv_consumer",
                "proxy_ip": tokens.ip(worker.nodes[0]),
                "handshake_port": handshake[0],
            }
            if self.mooncake_protocol:
                mooncake["protocol"] = self.mooncake_protocol
            connectors.insert(0, mooncake)
        if not connectors:
            return []
        config = connectors[0] if len(connectors) == 1 else {"kv_connector": "multi", "connectors": connectors}
        return ["--kv-transfer-config", json_with_ports(config)]


def _with_lmcache_port(connector: dict[str, Any]) -> dict[str, Any]:
    if connector.get("kv_connector") != "lmcache_mp":
        return connector
    extra = {"lmcache.mp.port": tokens.port(LMCACHE_PORT), **connector.get("kv_connector_extra_config", {})}
    return {**connector, "kv_connector_extra_config": extra}

"""The processes of vLLM's workers: one for each node of a worker, or for each data-parallel rank."""

import json
from dataclasses import dataclass

from srtslurm.engines import vllm_connectors, vllm_ranks
from srtslurm.engines.base import SESSION_KEEP_ALIVE_S, Pool, ServerProcess, Serving, Worker
from srtslurm.engines.dynamo import without_dynamo_flags
from srtslurm.engines.flags import flags
from srtslurm.engines.ports import NIXL_PORTS, Ports
from srtslurm.fields import as_text
from srtslurm.rundir import tokens

_WIRING = frozenset(
    {"model", "served-model-name", "host", "port", "disaggregation-mode", "connector", "kv-transfer-config"}
    | {"headless", "master-addr", "master-port", "nnodes", "node-rank"}
    | {f"data-parallel-{name}" for name in ("address", "rpc-port", "size-local", "start-rank", "rank", "hybrid-lb")}
)


@dataclass(frozen=True)
class RoleLaunch:
    """How one role's workers are started."""

    pool: Pool
    serving: Serving
    program: str  # it has the `serve` command
    connector: str | None  # the KV connector's name, or its settings as JSON
    per_gpu: bool  # each data-parallel rank is a process
    masks: bool  # processes find their GPUs through the visible-devices variable, rather than --device-ids

    def processes(self, ports: Ports) -> list[ServerProcess]:
        pool = self.pool
        serving = self.serving
        command = self._command()
        args = without_dynamo_flags(pool.args) if pool.alone else dict(pool.args)
        follower_settings = flags(args, _WIRING | {"api-server-count"})
        if serving.sessions and not serving.dynamo:
            args.setdefault("enable-prompt-tokens-details", True)
        leader_settings = flags(args, _WIRING)
        processes = []
        for worker in pool.workers:
            rendezvous = ports.take(2, worker.nodes)
            # Each data-parallel rank adds its number to the first port of these two.
            side_channel = _side_channel(pool, worker, ports)
            events = ports.take(pool.shape.dp, worker.nodes) if serving.dynamo or pool.kv_events is not None else []
            parts = vllm_ranks.parts(pool, worker, serving, rendezvous, self.per_gpu)
            for index, part in enumerate(parts):
                process = self._process(worker, part, ports)
                if events:
                    _publish_events(pool, process, events[0])
                process.argv = [*command, *process.argv, *(leader_settings if part.leads else follower_settings)]
                if self.connector is not None:
                    process.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = side_channel[0]
                if len(parts) == 1:  # the ranks of later parts would not be numbered from 0
                    process.ranks = pool.shape.dp
                if index == 0:
                    process.ports += rendezvous + side_channel + events
                processes.append(process)
        return processes

    def _command(self) -> list[str]:
        serving = self.serving
        names = self.pool.args.get("served-model-name")
        if not isinstance(names, list):
            names = [serving.served_name]
        served = ["--served-model-name", *map(as_text, names)]
        if not serving.dynamo:
            return [self.program, "serve", serving.model, *served]
        command = ["python3", "-m", "dynamo.vllm", "--model", serving.model, *served]
        return [*command, *self.pool.mode_flags, "--request-plane", serving.dynamo.request_plane]

    def _process(self, worker: Worker, part: vllm_ranks.WorkerPart, ports: Ports) -> ServerProcess:
        """A part's process, with only the flags that connect it to the others."""
        serving = self.serving
        process = ServerProcess(list(part.flags), (part.node,), worker, part.gpus, leads=part.leads)
        process.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = tokens.ip(part.node)
        if serving.dynamo:
            process.wrapper = serving.dynamo.wrapper
        elif part.leads:
            host, process.http = serving.listen(part.node, ports)
            process.argv += ["--host", host, "--port", process.http]
            process.ports.append(process.http)
            if serving.sessions:
                process.defaults["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"] = str(SESSION_KEEP_ALIVE_S)
            if serving.empties_caches:  # it has no other way to serve /reset_prefix_cache
                process.env["VLLM_SERVER_DEV_MODE"] = "1"
        if len(worker.nodes) == 1:  # it scans upward from here, so workers on one node need a range each
            process.env["VLLM_PORT"] = str(ports.block(50, worker.nodes))
        else:  # ranks on several nodes would race for the same ones
            process.unset = ("VLLM_PORT",)
            process.defaults["GLOO_SOCKET_IFNAME"] = tokens.nic(part.node)
        if transfer := self._transfer(process, ports):
            process.argv += ["--kv-transfer-config", transfer]
        if len(part.gpus) < serving.gpus_per_node and not self.masks:
            process.masked = False
            process.argv += ["--device-ids", ",".join(map(str, part.gpus))]
        return process

    def _transfer(self, process: ServerProcess, ports: Ports) -> str:
        """The value of `--kv-transfer-config`, if the process needs one."""
        if self.connector is None:
            return ""
        return vllm_connectors.settings(self.connector, self.pool, process, self.serving, ports)


def _side_channel(pool: Pool, worker: Worker, ports: Ports) -> list[str]:
    """NIXL's ports. vLLM keys its compiled code by the first, so workers on the same GPUs of any node get the same."""
    by_gpu = NIXL_PORTS[worker.gpus[0] :][: pool.shape.dp]
    if len(by_gpu) < pool.shape.dp:
        return ports.take(pool.shape.dp, worker.nodes)
    return [tokens.port(number) for number in by_gpu]


def _publish_events(pool: Pool, process: ServerProcess, port: str) -> None:
    process.env["DYN_VLLM_KV_EVENT_PORT"] = port
    if pool.kv_events is not None and "kv-events-config" not in pool.args:
        config = {"enable_kv_cache_events": True, **pool.kv_events, "endpoint": f"tcp://*:{port}"}
        process.argv += ["--kv-events-config", json.dumps(config)]

"""The vLLM router."""

from dataclasses import replace
from typing import ClassVar, Literal

from srtslurm.engines.base import Serving
from srtslurm.engines.ports import Ports
from srtslurm.fields import Flags
from srtslurm.frontends.base import Endpoint, RouterProcess, Workers
from srtslurm.frontends.routers import StaticRouter, worker_flags
from srtslurm.rundir.steps import Probe


class VLLMRouter(StaticRouter):
    type: Literal["vllm-router"] = "vllm-router"

    runs_setup_script = True  # vLLM's images lack the router, so recipes install it there
    session_header = "X-Session-ID"
    session_flags: ClassVar = {"policy": "consistent_hash"}

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        # Workers that announce themselves never show at /workers (0.1.17), but /health waits for them.
        return [Probe("http", f"{url}/health")] if serving.registry else super().probes(url, workers, serving)

    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        if not serving.registry:
            command = ["vllm-router", *worker_flags(workers, "--vllm-pd-disaggregation")]
            return self.process(command, endpoint, serving, ports, _rank_flags(workers))
        command = ["vllm-router", "--vllm-pd-disaggregation", "--kv-connector", serving.registry.connector]
        command += ["--vllm-discovery-address", f"{serving.registry.host}:{serving.registry.port}"]
        process = self.process(command, endpoint, serving, ports, _rank_flags(workers))
        return replace(process, other_ports=(*process.other_ports, serving.registry.port))


def _rank_flags(workers: Workers) -> Flags:
    """Without this flag a worker chooses the rank, and a session loses its cache. One number holds for all workers."""
    sizes = {process.ranks for process in workers.values()}
    if len(sizes) > 1 or sizes == {1}:
        return {}
    return {"intra-node-data-parallel-size": sizes.pop()}

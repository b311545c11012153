"""The vLLM router."""

from typing import Literal

from srtslurm.engines.base import ServerProcess, Serving
from srtslurm.engines.vllm import VLLM
from srtslurm.frontends.base import Workers
from srtslurm.frontends.routers import StaticRouter, worker_flags
from srtslurm.rundir.steps import Probe


class VLLMRouter(StaticRouter):
    type: Literal["vllm-router"] = "vllm-router"

    engines = (VLLM,)

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        # Workers that announce themselves never show at /workers (0.1.17), but /health waits for them.
        return [Probe("http", f"{url}/health")] if serving.registry else super().probes(url, workers, serving)

    def launch(self, workers: Workers, node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        if not serving.registry:
            command = ["vllm-router", *worker_flags(workers, "--vllm-pd-disaggregation")]
            return self.process(command, node, host, port, serving)
        command = ["vllm-router", "--vllm-pd-disaggregation", "--kv-connector", serving.registry.connector]
        command += ["--vllm-discovery-address", f"{serving.registry.host}:{serving.registry.port}"]
        process = self.process(command, node, host, port, serving)
        process.ports.append(serving.registry.port)
        return process

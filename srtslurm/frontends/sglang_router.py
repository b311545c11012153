"""The SGLang router."""

from typing import ClassVar, Literal

from srtslurm.engines.base import Serving
from srtslurm.engines.ports import Ports
from srtslurm.frontends.base import Endpoint, RouterProcess, Workers
from srtslurm.frontends.routers import StaticRouter, worker_flags


class SGLangRouter(StaticRouter):
    type: Literal["sglang-router"] = "sglang-router"

    session_header = "X-SMG-Routing-Key"
    session_flags: ClassVar = {"policy": "manual", "assignment-mode": "min_load"}

    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        command = ["python3", "-m", "sglang_router.launch_router", *worker_flags(workers, "--pd-disaggregation")]
        return self.process(command, endpoint, serving, ports)

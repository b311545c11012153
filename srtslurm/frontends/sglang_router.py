"""The SGLang router."""

from typing import Literal

from srtslurm.engines.base import ServerProcess, Serving
from srtslurm.engines.sglang import SGLang
from srtslurm.frontends.base import Workers
from srtslurm.frontends.routers import StaticRouter, worker_flags


class SGLangRouter(StaticRouter):
    type: Literal["sglang-router"] = "sglang-router"

    engines = (SGLang,)

    def launch(self, workers: Workers, node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        command = ["python3", "-m", "sglang_router.launch_router", *worker_flags(workers, "--pd-disaggregation")]
        return self.process(command, node, host, port, serving)

"""AToMesh, ATOM's fork of the SGLang router. It asks each worker for its KV transfer ports itself."""

from typing import Literal

from srtslurm.engines.base import Serving
from srtslurm.engines.ports import Ports
from srtslurm.frontends.base import Endpoint, RouterProcess, Workers
from srtslurm.frontends.routers import StaticRouter, worker_flags


class Atomesh(StaticRouter):
    type: Literal["atomesh"] = "atomesh"

    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        command = ["atomesh", "launch", "--backend", "atom", *worker_flags(workers, "--pd-disaggregation")]
        return self.process(command, endpoint, serving, ports)

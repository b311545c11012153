"""What `--simulate` puts in any router's place."""

from typing import Literal

from srtslurm.engines.base import Serving
from srtslurm.engines.ports import Ports
from srtslurm.engines.simulated import COMMAND, Simulation
from srtslurm.frontends.base import Endpoint, RouterFrontend, RouterProcess, Workers, listed_workers
from srtslurm.rundir.steps import Probe


class SimulatedRouter(RouterFrontend):
    type: Literal["simulator"] = "simulator"
    simulation: Simulation

    replicates = False
    starts_last = False

    def launch(self, workers: Workers, endpoint: Endpoint, serving: Serving, ports: Ports) -> RouterProcess:
        argv = [*COMMAND, "router", "--host", endpoint.host, "--port", endpoint.port, f"--model={serving.served_name}"]
        for process in workers.values():
            argv += [f"--{process.role}", f"http://{process.address}"]
        return RouterProcess([*argv, *self.simulation.fault_flags("router")])

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        return listed_workers(url, workers)

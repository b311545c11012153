"""What `--simulate` puts in any router's place."""

from typing import Literal

from srtslurm.engines.base import ServerProcess, Serving
from srtslurm.engines.simulated import COMMAND, Simulation
from srtslurm.frontends.base import Frontend, Workers, listed_workers
from srtslurm.rundir.steps import Probe


class SimulatedRouter(Frontend):
    type: Literal["simulator"] = "simulator"
    simulation: Simulation

    replicates = False
    starts_last = False

    def launch(self, workers: Workers, node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        argv = [*COMMAND, "router", "--host", host, "--port", port, f"--model={serving.served_name}"]
        for process in workers.values():
            argv += [f"--{process.role}", f"http://{process.address}"]
        return ServerProcess([*argv, *self.simulation.fault_flags("router")], (node,), ports=[port], http=port)

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        return listed_workers(url, workers)

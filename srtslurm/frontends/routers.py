"""What the SGLang router and its fork, the vLLM router, have in common."""

from typing import ClassVar

from srtslurm.engines.base import Serving
from srtslurm.engines.flags import flags, kebab
from srtslurm.engines.ports import Ports
from srtslurm.fields import Flags
from srtslurm.frontends.base import Endpoint, RouterFrontend, RouterProcess, Workers, by_role, listed_workers
from srtslurm.rundir.steps import Probe


class StaticRouter(RouterFrontend):
    """A router that is given its workers' addresses."""

    session_flags: ClassVar[Flags] = {}  # the policy that follows `session_header`

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        return listed_workers(url, workers)

    def process(
        self, command: list[str], endpoint: Endpoint, serving: Serving, ports: Ports, defaults: Flags | None = None
    ) -> RouterProcess:
        """The command with the recipe's flags, which win over `defaults`."""
        metrics = ports.one(endpoint.node)
        wiring = {"host": endpoint.host, "port": endpoint.port}
        wiring |= {"prometheus-host": endpoint.host, "prometheus-port": metrics}
        # Left alone, it looks for its workers only every 30 seconds.
        args = {"worker-startup-check-interval": 1, **(defaults or {}), **kebab(self.args), **wiring}
        if serving.sessions and "policy" not in args:
            args = self.session_flags | args
        return RouterProcess([*command, *flags(args)], other_ports=(metrics,))


def worker_flags(workers: Workers, disaggregation_flag: str) -> list[str]:
    if agg := by_role(workers).get("agg"):
        return ["--worker-urls", *(f"{process.scheme}://{process.address}" for process in agg.values())]
    argv = [disaggregation_flag]
    for process in workers.values():
        argv += [f"--{process.role}", f"{process.scheme}://{process.address}"]
        if process.bootstrap:
            argv.append(process.bootstrap)
    return argv

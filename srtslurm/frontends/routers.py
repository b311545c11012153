"""What the SGLang router and its fork, the vLLM router, have in common."""

from srtslurm.engines.base import ServerProcess, Serving, flags, kebab
from srtslurm.frontends.base import Frontend, Workers, by_role, listed_workers
from srtslurm.rundir.steps import Probe


class StaticRouter(Frontend):
    """A router that is given its workers' addresses."""

    def probes(self, url: str, workers: Workers, serving: Serving) -> list[Probe]:
        return listed_workers(url, workers)

    def process(self, command: list[str], node: int, host: str, port: str, serving: Serving) -> ServerProcess:
        metrics = serving.ports.one()
        wiring = {"host": host, "port": port, "prometheus-host": host, "prometheus-port": metrics}
        # Left alone, it looks for its workers only every 30 seconds.
        args = {"worker-startup-check-interval": 1, **kebab(self.args), **wiring}
        return ServerProcess([*command, *flags(args)], (node,), ports=[port, metrics], http=port)


def worker_flags(workers: Workers, disaggregation: str) -> list[str]:
    if agg := by_role(workers).get("agg"):
        return ["--worker-urls", *(f"{process.scheme}://{process.address}" for process in agg.values())]
    argv = [disaggregation]
    for process in workers.values():
        argv += [f"--{process.role}", f"{process.scheme}://{process.address}", *filter(None, [process.bootstrap])]
    return argv

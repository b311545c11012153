"""What `--simulate` puts in any engine's place: one simulator process for each worker, shaped by the real settings."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from srtslurm.engines.base import Engine, Pool, ServerProcess, Serving, Shape, flags
from srtslurm.errors import UserError
from srtslurm.fields import Flags, Model
from srtslurm.rundir import tokens
from srtslurm.simulator.faults import parse_fault

COMMAND = (tokens.PYTHON, tokens.ZIPAPP, "simulator")


class Simulation(Model):
    load_time_s: NonNegativeFloat = Field(0, description="How long a simulated worker takes to load.")
    speed: PositiveFloat | None = Field(None, description="Scales the simulated GPUs' speed.")
    faults: dict[Literal["prefill", "decode", "agg", "router"], str] = Field(
        {}, description="A fault, such as `crash:20`, for the role's first process. It fires once."
    )

    @field_validator("faults")
    @classmethod
    def _known(cls, faults: dict[Any, str]) -> dict[Any, str]:
        for fault in faults.values():
            try:
                parse_fault(fault)
            except UserError as error:
                raise ValueError(str(error)) from None
        return faults

    def fault_flags(self, role: str) -> list[str]:
        fault = next((fault for name, fault in self.faults.items() if name == role), None)
        return ["--fault", fault, "--fault-once", f"{tokens.POINT}/fault-{role}"] if fault else []


class Simulated(Engine):
    type: Literal["simulator"] = "simulator"
    simulation: Simulation

    simulated = True
    flush_path = "/flush_cache"
    sums: ClassVar = {
        name: rf"sim_{name}\b"
        for name in (
            *("running_requests", "queued_requests", "requests_total"),
            *("prompt_tokens_total", "generation_tokens_total", "busy_seconds_total"),
        )
    }
    means: ClassVar = {"kv_usage": r"sim_kv_usage\b"}
    log_facts: ClassVar = {"kv_cache_tokens": r"KV cache: ([\d,]+) tokens"}

    def shape(self, args: Flags) -> Shape:
        return Shape()  # it has no settings of its own: a pool brings the real engine's shape

    def launch(self, pool: Pool, serving: Serving) -> list[ServerProcess]:
        shape, first = pool.shape, pool.workers[0]
        settings = {
            "role": pool.role,
            "gpus": shape.gpus or len(first.gpus) * len(first.nodes),
            "max-batch": shape.max_batch,
            "graph-max": shape.graph_max and shape.graph_max * shape.dp,
            "stream-interval": shape.stream_interval,
            "load-time-s": self.simulation.load_time_s,
            "speed": self.simulation.speed,
        }
        command = [*COMMAND, "worker", f"--model={serving.served_name}", *flags(settings)]
        processes = []
        for worker in pool.workers:
            host, http = serving.listen(worker.nodes[0])
            argv = [*command, "--host", host, "--port", http, "--seed", str(worker.index)]
            argv += self.simulation.fault_flags(pool.role) if worker is first else []
            processes.append(ServerProcess(argv, worker.nodes[:1], worker, worker.gpus, ports=[http], http=http))
        return processes

"""What `--simulate` puts in any engine's place: one simulator process for each worker, shaped by the real settings."""

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from srtslurm.engines.base import (
    CounterNames,
    Engine,
    Pool,
    ServerProcess,
    Serving,
    Shape,
    over_ranks,
)
from srtslurm.engines.flags import flags
from srtslurm.engines.ports import Ports
from srtslurm.errors import UserError
from srtslurm.fields import Flags, Model
from srtslurm.rundir import tokens
from srtslurm.simulator.faults import parse_fault

COMMAND = (tokens.PYTHON, tokens.ZIPAPP, "simulator")


class Simulation(Model):
    load_time_s: NonNegativeFloat = Field(0, description="How long a simulated worker takes to load.")
    speed: PositiveFloat | None = Field(None, description="Scales the simulated GPUs' speed.")
    faults: dict[Literal["prefill", "decode", "agg", "router"], str] = Field(
        default_factory=dict, description="A fault, such as `crash:20`, for the role's first process. It fires once."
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
        for name, fault in self.faults.items():
            if name == role:
                return ["--fault", fault, "--fault-once", f"{tokens.POINT}/fault-{role}"]
        return []


class Simulated(Engine):
    type: Literal["simulator"] = "simulator"
    simulation: Simulation

    simulated = True
    flush_path = "/flush_cache"
    fatal: ClassVar = {
        r"CUDA out of memory.*\(simulated\)": "lower the memory fraction, the batch cap or the largest CUDA graph"
    }
    sums: ClassVar = {
        "running_requests": r"sim_running_requests\b",
        "queued_requests": r"sim_queued_requests\b",
        "requests_total": r"sim_requests_total\b",
        "prompt_tokens_total": r"sim_prompt_tokens_total\b",
        "generation_tokens_total": r"sim_generation_tokens_total\b",
        "busy_seconds_total": r"sim_busy_seconds_total\b",
    }
    means: ClassVar = {"kv_usage": r"sim_kv_usage\b"}
    counters = CounterNames(sums["requests_total"])
    log_facts: ClassVar = {"kv_cache_tokens": r"KV cache: ([\d,]+) tokens"}

    def shape(self, args: Flags) -> Shape:
        return Shape()  # it has no settings of its own: a pool brings the real engine's shape

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        shape = pool.shape
        first = pool.workers[0]
        settings = {
            "role": pool.role,
            "alone": pool.alone,
            "gpus": shape.gpus or len(first.gpus) * len(first.nodes),
            "max-batch": shape.max_batch,
            "graph-max": over_ranks(shape.graph_max, shape.dp),
            "stream-interval": shape.stream_interval,
            "load-time-s": self.simulation.load_time_s,
            "speed": self.simulation.speed,
        }
        command = [*COMMAND, "worker", f"--model={serving.served_name}", *flags(settings)]
        processes = []
        for worker in pool.workers:
            host, http = serving.listen(worker.nodes[0], ports)
            argv = [*command, "--host", host, "--port", http, "--seed", str(worker.index)]
            if worker is first:
                argv += self.simulation.fault_flags(pool.role)
            processes.append(ServerProcess(argv, worker.nodes[:1], worker, worker.gpus, ports=[http], http=http))
        return processes

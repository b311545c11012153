"""Dynamo's mocker: workers that need no GPU, behind the real Dynamo frontend."""

from typing import Literal

from pydantic import Field, PositiveFloat

from srtslurm.engines.base import (
    MODEL_PATH,
    Engine,
    Pool,
    ServerProcess,
    Serving,
    Shape,
)
from srtslurm.engines.flags import flags, kebab, number
from srtslurm.engines.ports import Ports
from srtslurm.fields import Count, Flags

_SWITCHES = ("enable-prefix-caching", "enable-chunked-prefill")


class Mocker(Engine):
    type: Literal["mocker"] = "mocker"
    engine_type: str = Field("vllm", description="The scheduler to imitate.")
    speedup_ratio: PositiveFloat = Field(100.0, description="How much faster than a GPU to run.")
    decode_speedup_ratio: PositiveFloat | None = Field(None, description="The same again, for decoding.")
    num_gpu_blocks_override: Count = Field(16384, description="KV cache blocks.")
    max_num_seqs: Count = Field(256, description="Batch cap.")
    max_num_batched_tokens: Count = Field(8192, description="Tokens in a step.")
    block_size: Count | None = Field(None, description="Tokens in a block.")
    data_parallel_size: Count = Field(1, description="Ranks in a worker.")
    num_workers: Count | None = Field(None, description="Mock workers in a process.")
    startup_time: float | None = Field(None, description="Seconds to load.")
    kv_transfer_bandwidth: float | None = Field(None, description="GB/s.")
    kv_cache_dtype: str | None = Field(None, description="Sizes the transfers.")
    enable_prefix_caching: bool = Field(True, description="Reuse cached prefixes.")
    enable_chunked_prefill: bool = Field(True, description="Split long prompts.")
    preemption_mode: str | None = Field(None, description="Which request to evict first.")

    frontends = ("dynamo",)
    simulated = True

    def settings(self, args: Flags) -> Flags:
        args = kebab({**self.model_dump(exclude={"type"}, exclude_none=True), **args})
        return args | {f"no-{name}": not args.pop(name) for name in _SWITCHES}

    def served_name(self, args: Flags) -> str | None:
        # With --model-name, the frontend of Dynamo 1.1 looks for that name on the hub. Without, the path is the name.
        return args.get("model-name") or MODEL_PATH

    def shape(self, args: Flags) -> Shape:
        ranks = number(args, "data-parallel-size") or 1
        return Shape(dp=ranks, max_batch=(number(args, "max-num-seqs") or 1) * ranks)

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        command = ["python3", "-m", "dynamo.mocker", "--model-path", serving.model]
        command += [*pool.mode_flags, *flags(pool.args)]
        wrapper = serving.dynamo.wrapper if serving.dynamo else ()
        processes = []
        for worker in pool.workers:
            process = ServerProcess(list(command), worker.nodes[:1], worker, worker.gpus, wrapper=wrapper)
            if pool.role == "prefill":
                process.ports = ports.take(number(pool.args, "num-workers") or 1)
                process.argv += ["--bootstrap-ports", ",".join(process.ports)]
            processes.append(process)
        return processes

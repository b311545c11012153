"""Dynamo's mocker: workers that need no GPU, behind the real Dynamo frontend."""

import math
from typing import Literal

from pydantic import Field, PositiveFloat

from srtslurm.engines.base import (
    MODEL_PATH,
    Engine,
    Pool,
    ServerProcess,
    Serving,
    Shape,
    over_ranks,
)
from srtslurm.engines.flags import FlagNames, flags, kebab, number, without
from srtslurm.engines.ports import Ports
from srtslurm.fields import Count, Flags

_SWITCHES = ("enable-prefix-caching", "enable-chunked-prefill")
_BLOCK_SIZES = {"vllm": 64, "sglang": 1, "trtllm": 32}  # its defaults, by the scheduler that it imitates
_PREFILL_SPEEDUP = 1000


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
    frontend_alone = "dynamo"
    flag_names = FlagNames(
        dp=("data-parallel-size",),
        max_batch=("max-num-seqs",),
        kv_blocks=("num-gpu-blocks-override",),
        block_size=("block-size",),
    )
    simulated = True

    def settings(self, args: Flags) -> Flags:
        args = kebab({**self.model_dump(exclude={"type", "acceptance_length"}, exclude_none=True), **args})
        return args | {f"no-{name}": not args.pop(name) for name in _SWITCHES}

    def served_name(self, args: Flags) -> str | None:
        # With --model-name, the frontend of Dynamo 1.1 looks for that name on the hub. Without, the path is the name.
        return args.get("model-name") or MODEL_PATH

    def shape(self, args: Flags) -> Shape:
        names = self.flag_names
        ranks = number(args, *names.dp) or 1
        block_size = number(args, *names.block_size) or _BLOCK_SIZES.get(str(args.get("engine-type")))
        blocks = over_ranks(number(args, *names.kv_blocks), ranks)
        return Shape(
            dp=ranks,
            max_batch=over_ranks(number(args, *names.max_batch), ranks),
            kv_cache_tokens=blocks * block_size if blocks and block_size else None,
        )

    def with_batch(self, args: Flags, batch: int) -> Flags:
        names = self.flag_names
        ranks = self.shape(self.settings(args)).dp
        return without(names, args, names.max_batch) | {names.max_batch[0]: math.ceil(batch / ranks)}

    def launch(self, pool: Pool, serving: Serving, ports: Ports) -> list[ServerProcess]:
        command = ["python3", "-m", "dynamo.mocker", "--model-path", serving.model]
        args = _without_prefill(pool.args) if pool.alone and pool.role == "decode" else pool.args
        command += [*pool.mode_flags, *flags(args)]
        wrapper = serving.dynamo.wrapper if serving.dynamo else ()
        processes = []
        for worker in pool.workers:
            process = ServerProcess(list(command), worker.nodes[:1], worker, worker.gpus, wrapper=wrapper)
            if pool.mode == "prefill":
                process.ports = ports.take(number(pool.args, "num-workers") or 1, process.nodes)
                process.argv += ["--bootstrap-ports", ",".join(process.ports)]
            processes.append(process)
        return processes


def _without_prefill(args: Flags) -> Flags:
    """The frontend serves no decode worker without a prefill one, so an aggregated one prefills in next to no time."""
    speedup = float(args["speedup-ratio"]) * _PREFILL_SPEEDUP
    decode_speedup = float(args.get("decode-speedup-ratio", 1)) / _PREFILL_SPEEDUP  # it multiplies the other
    return args | {"speedup-ratio": speedup, "decode-speedup-ratio": decode_speedup}

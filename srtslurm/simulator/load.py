"""How `--simulate` shortens a load. The planner imports this, so it stays within the standard library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Past this many streams, requests are made longer, so that a small machine has fewer to start each second.
MANY_STREAMS = 8192


@dataclass(frozen=True)
class Shortened:
    isl: int
    osl: int
    num_prompts_mult: float
    num_warmup_mult: float


def shorten(isl: int, osl: int, concurrencies: Sequence[int]) -> Shortened:
    """A load that takes seconds, with the same ratio of prefill to decode work and the same tokens per second."""
    most = max(concurrencies, default=1)
    # A root, where a fixed length would do, keeps 1k1k and 2k2k apart.
    crowding = max(1, most / MANY_STREAMS)
    factor = max(8, math.sqrt(osl) / crowding)
    return Shortened(
        isl=max(round(isl / factor), min(isl, 4)),
        osl=max(round(osl / factor), min(osl, 4)),
        num_prompts_mult=3 if most <= 512 else 2,
        # Simulated workers have nothing to warm. A few requests still take the step through its paces.
        num_warmup_mult=min(1, 16 / most),
    )

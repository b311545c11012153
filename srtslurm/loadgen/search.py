"""Find the highest concurrency that meets a set of limits, in few measurements."""

import math
from collections.abc import Mapping
from typing import Any

Result = Mapping[str, Any]


def strain(result: Result, name: str, limit: float) -> float:
    """A figure as a share of what its limit allows: above 1 is a miss."""
    if name == "interactivity":
        name, limit = "median_tpot_ms", 1000 / limit
    value = result.get(name)
    return math.inf if value is None or result["status"] != "ok" else float(value / limit)


def meets(result: Result, limits: Mapping[str, float]) -> bool:
    return all(strain(result, name, limit) <= 1 for name, limit in limits.items())


def answer(probes: Mapping[int, Result], limits: Mapping[str, float]) -> int | None:
    return max((c for c, result in probes.items() if meets(result, limits)), default=None)


def next_probe(probes: Mapping[int, Result], limits: Mapping[str, float], bound: int, cap: int | None) -> int | None:
    low = answer(probes, limits) or 0
    high = min((c for c in probes if c > low), default=bound + 1)
    if high <= max(low + 1, low * 1.05):
        return None
    return min(max(round(math.sqrt(max(low, 1) * high)), low + 1), high - 1)


def conclusion(probes: Mapping[int, Result], limits: Mapping[str, float]) -> str:
    wanted = ", ".join(f"{name} {'>=' if name == 'interactivity' else '<='} {limits[name]:g}" for name in limits)
    best = answer(probes, limits)
    if best is None:
        return f"no concurrency meets {wanted}; the lowest measured was {min(probes)}"
    return f"highest concurrency that meets {wanted}: {best}"

"""Find the highest concurrency that meets a set of limits, in few measurements.

The answer lies between the highest probe that met the limits and the lowest above it that missed. Each latency is
modelled as a curve through the probes nearest that bracket, and the next probe goes just beside the first crossing of
a limit, on the side that would close the bracket. Where a curve turns out to have a cliff, the batch cap says where.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

RESOLUTION = 1.05  # the search ends when a miss is known within this ratio of the answer
ENOUGH = 6  # or, after this many probes, when the answer is at a limit and the curve puts the miss that near
MARGIN = 0.985
LEAP = 16  # the furthest that a curve is trusted beyond its probes

Result = Mapping[str, Any]
Probes = Mapping[int, Result]
Limits = Mapping[str, float]
Point = tuple[float, float]  # concurrency, strain


def strain(result: Result, name: str, limit: float) -> float:
    """A figure as a share of what its limit allows: above 1 is a miss."""
    if name == "interactivity":
        name, limit = "median_tpot_ms", 1000 / limit
    value = result.get(name)
    return math.inf if value is None or result["status"] != "ok" else float(value / limit)


def meets(result: Result, limits: Limits) -> bool:
    return all(strain(result, name, limit) <= 1 for name, limit in limits.items())


def answer(probes: Probes, limits: Limits) -> int | None:
    return max((c for c, result in probes.items() if meets(result, limits)), default=None)


def conclusion(probes: Probes, limits: Limits) -> str:
    wanted = ", ".join(f"{name} {'>=' if name == 'interactivity' else '<='} {limits[name]:g}" for name in limits)
    best = answer(probes, limits)
    doubt = "" if all(probe["status"] == "ok" for probe in probes.values()) else " (some probes were not ok)"
    if best is None:
        return f"no concurrency meets {wanted}; the lowest measured was {min(probes)}{doubt}"
    return f"highest concurrency that meets {wanted}: {best}{doubt}"


def next_probe(probes: Probes, limits: Limits, bound: int, capacity: int | None = None) -> int | None:
    """The concurrency to measure next, or None when the search is over."""
    low = answer(probes, limits) or 0
    high = min((c for c in probes if c > low), default=bound + 1)
    if low >= bound or (high in probes and _close(low, high)):
        return None
    if not probes:
        return min(capacity or math.ceil(bound / 4), bound)
    guess = _between(low, high) if _creeping(probes, low, high) else _guess(probes, limits, low, high, capacity)
    if high not in probes and guess * RESOLUTION >= bound:
        return bound
    if len(probes) >= ENOUGH and low and guess <= low * RESOLUTION and _at_limit(probes[low], limits):
        return None
    # Aim a little low, and keep far enough from either end that a probe beside it can finish the search.
    least = max(low + 1, math.floor(low * RESOLUTION))
    most = min(high - 1, math.floor(high / math.sqrt(RESOLUTION)))
    aim = guess if guess == capacity else guess * MARGIN
    return max(min(max(round(aim), least), most), low + 1)


def _close(low: int, high: int) -> bool:
    """Whether the limit, which is below `high`, must be within the resolution of `low`."""
    return high - 1 <= low * RESOLUTION


def _creeping(probes: Probes, low: int, high: int) -> bool:
    """Whether an end has moved in three small steps, as on a plateau, so that the curve is not to be trusted."""
    under = sorted((c for c in probes if c <= low), reverse=True)
    over = sorted(c for c in probes if c >= high)
    return any(len(end) > 3 and 0.7 < end[3] / end[0] < 1 / 0.7 for end in (under, over)) or len(probes) > 2 * ENOUGH


def _at_limit(result: Result, limits: Limits) -> bool:
    return any(strain(result, name, limit) > 0.98 for name, limit in limits.items())


def _guess(probes: Probes, limits: Limits, low: int, high: int, capacity: int | None) -> float:
    """Where the first limit is crossed."""
    if low and capacity and low < capacity < high:
        return capacity
    if high in probes and any(strain(probes[high], name, limits[name]) == math.inf for name in limits):
        ceiling = _between(low, high)  # a failed probe has no figures to go by
    else:
        ceiling = math.inf
    knee = capacity or _knee(probes)
    guesses = [ceiling]
    for name, limit in limits.items():
        points = sorted((c, value) for c, result in probes.items() if (value := strain(result, name, limit)) < math.inf)
        under = [point for point in reversed(points) if point[0] <= low]
        over = [point for point in points if point[0] >= high]
        if points and not (over and over[0][1] <= 1):
            guesses.append(_crossing(under, over, knee, queues="ttft" in name or "e2el" in name))
    return min(guesses)


def _between(low: float, high: float) -> float:
    return math.sqrt(low * high) if low else high / 4


def _knee(probes: Probes) -> float | None:
    """By Little's law, how many of the top probe's requests were served rather than queued: the batch cap, if hit."""
    fine = sorted(c for c, result in probes.items() if result["status"] == "ok")
    if not fine:
        return None
    top = probes[fine[-1]]
    unqueued_ms = probes[fine[0]]["mean_ttft_ms"] if len(fine) > 1 else 0
    if unqueued_ms > 0.3 * probes[fine[0]]["mean_e2el_ms"]:  # the lowest probe queued too
        unqueued_ms = 0
    queued = (top["mean_ttft_ms"] - unqueued_ms) / top["mean_e2el_ms"]
    return fine[-1] * (1 - queued) if queued > 0.1 else None


def _crossing(under: Sequence[Point], over: Sequence[Point], knee: float | None, queues: bool) -> float:
    """Where a curve reaches 1, from its points on either side of that, nearest first."""
    if not over:
        return min(_extend(under) or math.inf, under[0][0] * LEAP)
    low, high = under[0][0] if under else 0, over[0][0]
    # The curve on one side of the knee says nothing of the other.
    if knee and high <= knee:
        over = [point for point in over if point[0] <= knee]
    elif knee and low > knee:
        under = [point for point in under if point[0] > knee]
    elif knee:
        if len(under) > 1 and (guess := _extend(under)) and guess < knee:
            return guess
        if queues:  # past the knee, waiting grows in a straight line
            guess = _line(over[0], over[1] if len(over) > 1 else (knee, under[0][1] if under else 0))
            if guess and guess > knee:
                return guess
            if high > knee * 1.1 or low * 1.1 > knee:
                return knee
    if not under:
        return max(_extend(over) or 0, high / LEAP)
    others = [*under[1:], *over[1:]]
    if not others:
        return _line(under[0], over[0]) or _between(low, high)
    third = min(others, key=lambda point: max(point[0] / high, low / point[0]))
    return _curve(sorted([under[0], over[0], third])) or _between(low, high)


def _extend(points: Sequence[Point]) -> float | None:
    if len(points) == 1:
        concurrency, value = points[0]
        return float(concurrency / max(value, 1e-9) ** 1.5)  # most latencies grow less than in proportion
    return (_curve(sorted(points[:3])) if len(points) > 2 else None) or _line(points[0], points[1])


def _line(a: Point, b: Point) -> float | None:
    """Where the line through two points reaches 1, if it rises."""
    slope = (b[1] - a[1]) / (b[0] - a[0])
    return a[0] + (1 - a[1]) / slope if slope > 0 else None


def _curve(points: Sequence[Point]) -> float | None:
    """Where a smooth curve through three points reaches 1. None if they look more like a step."""
    (x0, y0), (x1, y1), (x2, y2) = points
    if not 0 < y0 < y1 < y2:
        return None
    if abs((1 / y1 - 1 / y0) / (1 / y2 - 1 / y0) * (x2 - x0) / (x1 - x0) - 1) < 0.1:
        # As a queue nears its service rate, it is the inverse of the latency that falls in a straight line.
        a, b = points[:2] if y1 > 1 else points[1:]
        return _line((a[0], 2 - 1 / a[1]), (b[0], 2 - 1 / b[1]))

    def bend(power: float) -> float:
        return float(((x1 / x2) ** power - (x0 / x2) ** power) / (1 - (x0 / x2) ** power))

    # Otherwise a + b * concurrency ** power.
    flat, steep, wanted = 0.1, 6.0, (y1 - y0) / (y2 - y0)
    if not bend(steep) < wanted < bend(flat):
        return None
    for _ in range(30):
        power = (flat + steep) / 2
        flat, steep = (power, steep) if bend(power) > wanted else (flat, power)
    root = _line(((x0 / x2) ** power, y0), (1, y2))
    return float(x2 * root ** (1 / power)) if root and root > 0 else None

"""Find the highest concurrency that meets a set of limits, in few measurements.

The answer lies between the highest probe that met the limits and the lowest above it that missed. Each latency is
modelled as a curve through the probes nearest that bracket, and the next probe goes just beside the first crossing of
a limit, on the side that would close the bracket. Where a curve turns out to have a cliff, the batch cap says where.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from srtslurm.loadgen.result import Result, figure
from srtslurm.rundir.status import Status

RESOLUTION = 1.05  # the search ends when a miss is known within this ratio of the answer
ENOUGH_PROBES = 6  # or after this many, when the answer is at a limit and the curve puts the miss that near
MARGIN = 0.985  # a probe goes this far towards a crossing, so that it is likely to pass
LEAP = 16  # the furthest that a curve is trusted beyond its probes

Probes = Mapping[int, Result]
Limits = Mapping[str, float]


class CurvePoint(NamedTuple):
    concurrency: float
    share: float  # of the limit


def share_of_limit(result: Result, name: str, limit: float) -> float:
    """A figure as a share of what its limit allows. Above 1 is a miss, and a probe that is not ok is infinite."""
    if name == "interactivity":
        return share_of_limit(result, "median_tpot_ms", 1000 / limit)
    value = figure(result, name)
    if value is None or result["status"] != Status.OK:
        return math.inf
    return value / limit


def meets(result: Result, limits: Limits) -> bool:
    return _worst_share(result, limits) <= 1


def answer(probes: Probes, limits: Limits) -> int | None:
    return max((concurrency for concurrency, result in probes.items() if meets(result, limits)), default=None)


def conclusion(probes: Probes, limits: Limits) -> str:
    wanted = ", ".join(f"{name} {'>=' if name == 'interactivity' else '<='} {limits[name]:g}" for name in limits)
    best = answer(probes, limits)
    if best is None:
        text = f"no concurrency meets {wanted}; the lowest measured was {min(probes)}"
    else:
        text = f"highest concurrency that meets {wanted}: {best}"
    if any(probe["status"] != Status.OK for probe in probes.values()):
        text += " (some probes were not ok)"
    return text


def next_probe(
    probes: Probes, limits: Limits, bound: int, capacity: int | None = None, first: int | None = None
) -> int | None:
    """The concurrency to measure next, or None when the search is over."""
    low = answer(probes, limits) or 0
    high = min((concurrency for concurrency in probes if concurrency > low), default=bound + 1)
    bracket_closed = high in probes and high - 1 <= low * RESOLUTION
    if low >= bound or bracket_closed:
        return None
    if not probes:
        return min(first or capacity or math.ceil(bound / 4), bound)
    guess = _between(low, high) if _creeping(probes, low, high) else _guess(probes, limits, low, high, capacity)
    if high not in probes and guess * RESOLUTION >= bound:
        return bound
    at_limit = low > 0 and _worst_share(probes[low], limits) > 0.98
    if len(probes) >= ENOUGH_PROBES and at_limit and guess <= low * RESOLUTION:
        return None
    if guess != capacity:
        guess *= MARGIN
    # Keep far enough from either end that a probe beside it can finish the search.
    least = math.floor(low * RESOLUTION)
    most = min(high - 1, math.floor(high / math.sqrt(RESOLUTION)))
    probe = min(max(round(guess), least), most)
    return max(probe, low + 1)


def _worst_share(result: Result, limits: Limits) -> float:
    return max((share_of_limit(result, name, limit) for name, limit in limits.items()), default=0)


def _creeping(probes: Probes, low: int, high: int) -> bool:
    """Whether an end has moved in three small steps, as on a plateau, so that the curve is not to be trusted."""
    if len(probes) > 2 * ENOUGH_PROBES:
        return True
    under = sorted((concurrency for concurrency in probes if concurrency <= low), reverse=True)
    over = sorted(concurrency for concurrency in probes if concurrency >= high)
    return any(len(end) > 3 and 0.7 < end[3] / end[0] < 1 / 0.7 for end in (under, over))


def _guess(probes: Probes, limits: Limits, low: int, high: int, capacity: int | None) -> float:
    """Where the first limit is crossed."""
    if low and capacity and low < capacity < high:
        return capacity
    guess = math.inf
    if high in probes and _worst_share(probes[high], limits) == math.inf:
        guess = _between(low, high)  # a failed probe has no figures to go by
    knee = capacity or _knee(probes)
    for name, limit in limits.items():
        points = [CurvePoint(each, share_of_limit(probes[each], name, limit)) for each in sorted(probes)]
        points = [point for point in points if point.share < math.inf]
        under = [point for point in reversed(points) if point.concurrency <= low]
        over = [point for point in points if point.concurrency >= high]
        met_at_both_ends = bool(over) and over[0].share <= 1
        if points and not met_at_both_ends:
            guess = min(guess, _crossing(under, over, knee, queues="ttft" in name or "e2el" in name))
    return guess


def _between(low: float, high: float) -> float:
    return math.sqrt(low * high) if low else high / 4


def _knee(probes: Probes) -> float | None:
    """By Little's law, how many of the top probe's requests were served rather than queued: the batch cap, if hit."""
    measured = sorted(concurrency for concurrency, result in probes.items() if result["status"] == Status.OK)
    if not measured:
        return None
    bottom = probes[measured[0]]
    top = probes[measured[-1]]
    bottom_queued = bottom["mean_ttft_ms"] > 0.3 * bottom["mean_e2el_ms"]
    unqueued_ms = 0 if bottom is top or bottom_queued else bottom["mean_ttft_ms"]
    queued_share = (top["mean_ttft_ms"] - unqueued_ms) / top["mean_e2el_ms"]
    if queued_share <= 0.1:
        return None
    return measured[-1] * (1 - queued_share)


def _crossing(under: Sequence[CurvePoint], over: Sequence[CurvePoint], knee: float | None, queues: bool) -> float:
    """Where a curve reaches 1, from its points on either side of that, nearest first."""
    if not over:
        return min(_extend(under) or math.inf, under[0].concurrency * LEAP)
    low = under[0].concurrency if under else 0
    high = over[0].concurrency
    # The curve on one side of the knee says nothing of the other.
    if knee and high <= knee:
        over = [point for point in over if point.concurrency <= knee]
    elif knee and low > knee:
        under = [point for point in under if point.concurrency > knee]
    elif knee and (guess := _crossing_around_knee(under, over, knee, queues)):
        return guess
    if not under:
        return max(_extend(over) or 0, high / LEAP)
    others = [*under[1:], *over[1:]]
    if not others:
        return _line(under[0], over[0]) or _between(low, high)
    third = min(others, key=lambda point: max(point.concurrency / high, low / point.concurrency))
    return _curve(sorted([under[0], over[0], third])) or _between(low, high)


def _crossing_around_knee(
    under: Sequence[CurvePoint], over: Sequence[CurvePoint], knee: float, queues: bool
) -> float | None:
    if len(under) > 1 and (guess := _extend(under)) and guess < knee:
        return guess
    if not queues:
        return None
    # Past the knee, waiting grows in a straight line.
    below = under[0] if under else CurvePoint(0, 0)
    second = over[1] if len(over) > 1 else CurvePoint(knee, below.share)
    guess = _line(over[0], second)
    if guess and guess > knee:
        return guess
    if over[0].concurrency > knee * 1.1 or below.concurrency * 1.1 > knee:
        return knee
    return None


def _extend(points: Sequence[CurvePoint]) -> float | None:
    """Where a curve reaches 1, from points that are all on one side of that."""
    if len(points) == 1:
        # Most latencies grow less than in proportion.
        return float(points[0].concurrency / max(points[0].share, 1e-9) ** 1.5)
    if len(points) > 2 and (guess := _curve(sorted(points[:3]))):
        return guess
    return _line(points[0], points[1])


def _line(a: CurvePoint, b: CurvePoint) -> float | None:
    """Where the line through two points reaches 1, if it rises."""
    slope = (b.share - a.share) / (b.concurrency - a.concurrency)
    if slope <= 0:
        return None
    return a.concurrency + (1 - a.share) / slope


def _curve(points: Sequence[CurvePoint]) -> float | None:
    """Where a smooth curve through three points reaches 1. None if they look more like a step."""
    (x0, y0), (x1, y1), (x2, y2) = points
    if not 0 < y0 < y1 < y2:
        return None
    # As a queue nears its service rate, it is the inverse of the latency that falls in a straight line.
    near_slope = (1 / y1 - 1 / y0) / (x1 - x0)
    far_slope = (1 / y2 - 1 / y0) / (x2 - x0)
    if abs(near_slope / far_slope - 1) < 0.1:
        pair = points[:2] if y1 > 1 else points[1:]
        return _line(*(CurvePoint(point.concurrency, 2 - 1 / point.share) for point in pair))

    # Otherwise fit a + b * concurrency ** power, by bisecting for the power that bends as the points do.
    def bend(power: float) -> float:
        return float(((x1 / x2) ** power - (x0 / x2) ** power) / (1 - (x0 / x2) ** power))

    flat = 0.1
    steep = 6.0
    wanted = (y1 - y0) / (y2 - y0)
    if not bend(steep) < wanted < bend(flat):
        return None
    for _ in range(30):
        power = (flat + steep) / 2
        if bend(power) > wanted:
            flat = power
        else:
            steep = power
    root = _line(CurvePoint((x0 / x2) ** power, y0), CurvePoint(1, y2))
    if not root or root < 0:
        return None
    return float(x2 * root ** (1 / power))

"""The trials that time one worker alone, and the reasons for sparing a shape that."""

import math

from srtslurm.tuning.forecast import Forecast, price
from srtslurm.tuning.records import Role, Space, Trial

PREFILL_WAVES = 8  # a prompt is quick, so many cost little
DECODE_WAVES = 2
PREFILL_TOKENS = 2**18  # the prompts in flight at the top of a prefill worker's ladder
PROMPTS_PER_GPU = 16  # and no more than these, however short they are
CACHE_TOKENS_PER_GPU = 1_200_000  # a guess, for the top of a decode worker's first ladder
RUNG = 3  # the ratio of one batch on that ladder to the next
IN_REACH = 0.8  # of the leader's throughput per GPU: a first step in width, or a larger batch, may make up the rest
LEVEL = 0.99  # likewise, for a shape that has kept up, so that the next step in width may pay too


def alone_trials(forecast: Forecast) -> list[Trial]:
    space = forecast.space
    trials = [_prefill_alone(space, name) for name in _next_shapes(forecast, "prefill")]
    if not trials and not any(timing.alone for timing in forecast.estimates.prefill.values()):
        return []  # nothing could feed a decode worker within the TTFT limit
    trials += [_decode_alone(space, name, _first_ladder(space, name)) for name in _next_shapes(forecast, "decode")]
    for name in forecast.estimates.decode:
        if batches := _higher_ladder(forecast, name):
            trials.append(_decode_alone(space, name, batches))
    return trials


def why_not_tried(forecast: Forecast, role: Role, name: str) -> str | None:
    """Why a shape that has not run cannot pay for a job. None if it may."""
    space = forecast.space
    gpus = space.shapes(role)[name]
    other_role = space.decode if role == "prefill" else space.prefill
    if gpus + min(other_role.values()) > space.max_gpus:
        return f"its {gpus} GPUs leave no room for the other role within {space.max_gpus}"
    leaders = [leader for target in forecast.targets if (leader := forecast.leader(target))]
    if not leaders:
        return None
    if role == "decode" and len(leaders) == len(forecast.targets):
        to_beat = min(leader.match.per_gpu for leader in leaders) * (1 + price(space, gpus))
        if _best_prefill_per_gpu(forecast) * (space.max_gpus - gpus) / space.max_gpus <= to_beat:
            return f"the {space.max_gpus - gpus} GPUs that it leaves for prefill could not feed it"
    return _widening_has_stopped(forecast, role, gpus)


def _best_prefill_per_gpu(forecast: Forecast) -> float:
    workers = [forecast.prefill_worker(name, hopeful=True) for name in forecast.estimates.prefill]
    return max(worker.requests_per_s / worker.gpus for worker in workers)


def _widening_has_stopped(forecast: Forecast, role: Role, gpus: int) -> str | None:
    shapes = forecast.space.shapes(role)
    timed = forecast.estimates.prefill if role == "prefill" else forecast.estimates.decode
    width = max((shapes[name] for name in timed if shapes[name] < gpus), default=0)
    if not width:
        return None
    widest = [name for name in timed if shapes[name] == width]
    needed = LEVEL
    if width <= _narrow_width(forecast.space, role):
        if role == "decode":
            return None  # narrow shapes say little of the first wide one, which may split the model in another way
        needed = IN_REACH
    if any(_standing(forecast, role, name, target) >= needed for name in widest for target in forecast.targets):
        return None
    return f"at {width} GPUs, {role} workers had already fallen behind narrower ones"


def _standing(forecast: Forecast, role: Role, name: str, target: float) -> float:
    """The best that a shape should do at a target, as a share of the best of all."""
    leader = forecast.leader(target)
    best = forecast.best_with(role, name, target)
    return best.merit / leader.merit if best and leader else 0


def _narrow_width(space: Space, role: Role) -> int:
    """Shapes up to this width are cheap enough to try on no evidence."""
    return max(2 * min(space.shapes(role).values()), space.gpus_per_node)


def _next_shapes(forecast: Forecast, role: Role) -> list[str]:
    """Of the shapes that have not run and may pay, the narrow ones, or else those of the next width."""
    shapes = forecast.space.shapes(role)
    tried = {each.trial.shape(role) for each in forecast.outcomes}
    left = [name for name in shapes if name not in tried and not why_not_tried(forecast, role, name)]
    width = max(_narrow_width(forecast.space, role), min((shapes[name] for name in left), default=0))
    return [name for name in left if shapes[name] <= width]


def _prefill_alone(space: Space, name: str) -> Trial:
    top = min(max(PREFILL_TOKENS // space.isl, 4 * space.prefill[name]), PROMPTS_PER_GPU * space.prefill[name])
    concurrencies = tuple(2**power for power in range(top.bit_length()))
    return Trial(prefill=name, prefill_workers=1, waves=PREFILL_WAVES, concurrencies=concurrencies)


def _decode_alone(space: Space, name: str, batches: list[int]) -> Trial:
    return Trial(
        decode=name, decode_workers=1, waves=DECODE_WAVES, concurrencies=tuple(batches), max_batch=max(batches)
    )


def _first_ladder(space: Space, name: str) -> list[int]:
    per_gpu = min(max(CACHE_TOKENS_PER_GPU // (space.isl + space.osl), 1), 256)
    top = space.decode[name] * 2 ** int(math.log2(per_gpu))
    top = min(top, space.max_batch.get(name, top))
    batches = {1, top}
    # A wide shape is there for large batches, and each rung costs all its GPUs.
    bottom = space.decode[name] if space.decode[name] > _narrow_width(space, "decode") else 2
    while top > bottom:
        batches.add(top)
        top //= RUNG
    return sorted(batches)


def _higher_ladder(forecast: Forecast, name: str) -> list[int]:
    """Larger batches, for a shape that was neither full nor too slow at its largest, and might lead with them."""
    timing = forecast.estimates.decode[name]
    asked = [each for each in forecast.outcomes if each.trial.decode == name and each.trial.isolated]
    top = max(max(each.trial.concurrencies) for each in asked)
    cap = forecast.space.max_batch.get(name, math.inf)
    if timing.full_at < math.inf or top >= cap or timing.alone.batches[-1] < top / 2:
        return []
    slowest = forecast.targets[0]
    if _standing(forecast, "decode", name, slowest) < IN_REACH and forecast.leader(slowest):
        return []
    if timing.end_to_end(forecast.estimates.typical_decode_slowdown).at(top) > 0.95 * 1000 / slowest:
        return []
    return sorted({int(min(factor * top, cap)) for factor in (2, 4)})

"""What one worker of each shape should do end to end, from its timing alone and from how far that has flattered it."""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from srtslurm.tuning.records import Outcome, Space

EXPECTED_SLOWDOWN = 1.12  # until one is measured: the middle of the 0 to 25% in TensorRT-LLM's blog on disaggregation
QUEUED = 0.2  # with this share of its requests waiting, a decode worker that runs alone is taken to be full
LEAST_SLOWDOWN = 0.9  # a worker that seems much faster end to end than alone was measured wrongly
NEARNESS = 0.03  # a measurement whose batch is off by a factor of e counts about this much
MEAN_OUTPUT_SHARE = 0.9  # of the output length, at sa-bench's range ratio; measurements replace it


@dataclass(frozen=True)
class Curve:
    """The time for an output token at some batches. Between them it is a straight line on logarithmic axes."""

    batches: list[float]  # rising
    tpot_ms: list[float]

    def at(self, batch: float) -> float:
        if batch <= self.batches[0] or len(self.batches) == 1:
            return self.tpot_ms[0]
        high = min(bisect.bisect_left(self.batches, batch), len(self.batches) - 1)
        share = math.log(batch / self.batches[high - 1]) / math.log(self.batches[high] / self.batches[high - 1])
        return float(self.tpot_ms[high - 1] * (self.tpot_ms[high] / self.tpot_ms[high - 1]) ** share)

    def largest_batch(self, limit_ms: float) -> float | None:
        """The largest batch within the limit, never past the last one measured. None if there is none."""
        within = [index for index, tpot_ms in enumerate(self.tpot_ms) if tpot_ms <= limit_ms]
        if not within:
            return None
        low = within[-1]
        if low == len(self.batches) - 1:
            return self.batches[low]
        share = math.log(limit_ms / self.tpot_ms[low]) / math.log(self.tpot_ms[low + 1] / self.tpot_ms[low])
        return float(self.batches[low] * (self.batches[low + 1] / self.batches[low]) ** share)


class DecodeTiming:
    def __init__(self, alone: Sequence[Outcome], together: Sequence[Outcome]) -> None:
        full = [each for each in alone if each.decoding < (1 - QUEUED) * each.concurrency]
        self.full_at = max((each.batch for each in full), default=math.inf)  # the batch at which its cache ran out
        self.alone = curve_of(alone)
        self.together = together
        self.checked = bool(together)
        self.jobs = len({each.trial for each in together})

    def slowdown(self, batch: float) -> float:
        """How much slower than alone it has been end to end. Long measurements near this batch count for most."""
        weights = [_weight(each, batch) for each in self.together]
        ratios = [max(each.median_tpot_ms / self.alone.at(each.batch), LEAST_SLOWDOWN) for each in self.together]
        return sum(weight * ratio for weight, ratio in zip(weights, ratios, strict=True)) / sum(weights)

    def end_to_end(self, assumed_slowdown: float) -> Curve:
        """Its curve with prefill workers in front of it. `assumed_slowdown` applies until that has been tried."""
        if not self.checked:
            return Curve(self.alone.batches, [tpot_ms * assumed_slowdown for tpot_ms in self.alone.tpot_ms])
        batches = sorted({*self.alone.batches, *(each.batch for each in self.together)})
        return Curve(batches, [self.alone.at(batch) * self.slowdown(batch) for batch in batches])


@dataclass(frozen=True)
class PrefillTiming:
    """Requests a second from one worker."""

    alone: float  # its most within the TTFT limit; 0 if even one request takes longer
    saturated: float | None  # end to end, when it was the limit
    reached: float  # end to end, the most that it has been seen to serve within the TTFT limit
    unqueued_ms: float  # the time to the first token of a request that waits for no other

    @property
    def checked(self) -> bool:
        return self.saturated is not None

    def end_to_end(self, assumed_slowdown: float) -> float:
        return max(self.saturated or self.alone / assumed_slowdown, self.reached)


class Estimates:
    """The timing of each shape that has run alone. One that failed there has none."""

    def __init__(self, space: Space, outcomes: Sequence[Outcome]) -> None:
        self.space = space
        self.measured = [each for each in outcomes if each.ok]
        alone: dict[tuple[str | None, str | None], list[Outcome]] = defaultdict(list)
        for each in self.measured:
            if each.trial.isolated:
                alone[each.trial.prefill, each.trial.decode].append(each)
        together = [each for each in self.measured if not each.trial.isolated]
        self.decode = {
            name: DecodeTiming(alone[None, name], [each for each in together if each.trial.decode == name])
            for name in space.decode
            if alone[None, name]
        }
        self.prefill = {
            name: self._prefill_timing(alone[name, None], [each for each in together if each.trial.prefill == name])
            for name in space.prefill
            if alone[name, None]
        }

    @cached_property
    def output_tokens(self) -> float:
        """The steps for which a request holds its place in a batch, ramp-up and drain included."""
        decoded = [each for each in self.measured if each.trial.decode]
        longest = max((each.trial.waves for each in decoded), default=0)
        steps = [
            1000 * each.decoding / (each.requests_per_s * each.median_tpot_ms)
            for each in decoded
            if each.trial.waves == longest
        ]
        return statistics.median(steps) if steps else MEAN_OUTPUT_SHARE * self.space.osl

    @cached_property
    def typical_decode_slowdown(self) -> float:
        seen = [each.slowdown(each.together[0].batch) for each in self.decode.values() if each.checked]
        return statistics.fmean([EXPECTED_SLOWDOWN, *seen])

    @cached_property
    def typical_prefill_slowdown(self) -> float:
        seen = [each.alone / each.saturated for each in self.prefill.values() if each.saturated]
        return statistics.fmean([EXPECTED_SLOWDOWN, *seen])

    def decode_rate(self, batch: float, tpot_ms: float) -> float:
        """Requests a second from one decode worker."""
        return 1000 * batch / (tpot_ms * self.output_tokens)

    def _prefill_timing(self, alone: list[Outcome], together: list[Outcome]) -> PrefillTiming:
        limit_ms = self.space.max_median_ttft_ms
        unqueued_ms = min(each.median_ttft_ms for each in alone)
        within = [each for each in together if each.median_ttft_ms <= limit_ms or each.trial.interactivity]
        saturated = [each for each in together if self._prefill_was_full(each, unqueued_ms)]
        # An overloaded worker serves more than it can within the limit, so a search's word comes first.
        evidence = [each for each in saturated if each in within] or saturated
        return PrefillTiming(
            alone=max((each.requests_per_s for each in alone if each.median_ttft_ms <= limit_ms), default=0),
            saturated=statistics.fmean(map(_prefill_rate, evidence)) if evidence else None,
            reached=max((_prefill_rate(each) for each in within if each not in saturated), default=0),
            unqueued_ms=unqueued_ms,
        )

    def _prefill_was_full(self, outcome: Outcome, unqueued_ms: float) -> bool:
        """Whether requests waited for long, and not for a place in a decode batch."""
        decode = self.decode.get(outcome.trial.decode or "")
        cap = min(decode.full_at if decode else math.inf, outcome.trial.max_batch or math.inf)
        long_ms = (unqueued_ms + self.space.max_median_ttft_ms) / 2
        if outcome.trial.saturates_prefill:
            long_ms = (unqueued_ms + saturating_wait_ms(self.space, unqueued_ms)) / 2
        return outcome.median_ttft_ms > long_ms and outcome.batch < 0.9 * cap


def saturating_wait_ms(space: Space, unqueued_ms: float) -> float:
    """A time to the first token that only a full prefill worker gives. A longer queue would only take longer."""
    return min(space.max_median_ttft_ms, max(20 * unqueued_ms, 1500))


def _weight(outcome: Outcome, batch: float) -> float:
    """Behind a long queue the batch is the difference of two large numbers, and is known only roughly."""
    certainty = outcome.trial.waves * (outcome.decoding / outcome.concurrency) ** 2
    return certainty / (NEARNESS + math.log(outcome.batch / batch) ** 2)


def _prefill_rate(outcome: Outcome) -> float:
    return outcome.requests_per_s / outcome.trial.prefill_workers


def curve_of(outcomes: Sequence[Outcome]) -> Curve:
    """Measurements at about the same batch, as those of a full worker are, make one point."""
    groups: list[list[Outcome]] = []
    for each in sorted(outcomes, key=lambda each: each.batch):
        if groups and each.batch < 1.2 * groups[-1][0].batch:
            groups[-1].append(each)
        else:
            groups.append([each])
    batches = [statistics.fmean(each.batch for each in group) for group in groups]
    return Curve(batches, [statistics.fmean(each.median_tpot_ms for each in group) for group in groups])

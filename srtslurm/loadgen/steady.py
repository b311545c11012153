"""Stop a measurement early, and estimate what the full-length one would have shown.

A measurement has three parts: the first wave, which hits an idle server all at once; the middle; and the last wave,
which drains. Stopping early shortens only the middle, so plain averages would overstate both ends. Instead the middle
requests stand in for those not sent. The interval comes from doing the same with parts of the middle: every
eighth request, which shows chance, and consecutive stretches, which show drift. The wider of the two counts.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from srtslurm.loadgen.metrics import Floats, Statistics, latency_figures, window
from srtslurm.loadgen.prompts import Ints
from srtslurm.loadgen.result import Result, figure, with_figures
from srtslurm.loadgen.spec import PERCENTILES
from srtslurm.loadgen.table import Records, RequestTable
from srtslurm.loadgen.verdict import FAILURE_SHARE

PARTS = 8
T_99 = 3.5  # Student's t for seven degrees of freedom; 99%, as the test is made again and again
MIN_WAVES = 2  # in the middle
DRAIN_ERROR = 0.01  # how a longer run would have drained is modelled, not measured


class SteadyStop:
    def __init__(
        self, tolerance: float, metrics: Sequence[str], concurrency: int, output_lens: Ints, arrivals: Floats
    ) -> None:
        names = ["median_tpot_ms" if name == "interactivity" else name for name in metrics]
        self._names = list(dict.fromkeys(["output_throughput", *names]))
        self._tolerance = tolerance
        self._wave = concurrency
        self._output_lens = output_lens
        self._arrivals = arrivals
        # A percentile is unknown until a few requests have landed beyond it.
        tails = [5 / (1 - PERCENTILES.get(name.split("_")[0], 50) / 100) for name in names]
        self._next_look = concurrency + math.ceil(max(MIN_WAVES * concurrency, 2 * PARTS, *tails))
        self.stopped = False

    def watch(self, table: RequestTable) -> None:
        # Short requests end first, so only an unbroken run of ended ones is a fair sample.
        known = int(np.argmin(table.records["end"] > 0))
        if self.stopped or table.counts.failed or known < self._next_look:
            return
        self._next_look = known + max(1, known // 16)
        intervals = self._intervals(table.records[:known], np.arange(self._wave, known))
        if all(share <= self._tolerance for share in intervals.values()):
            self.stopped = True
            table.shorten(self._wave)  # a part of a wave would drain unlike the full run's last

    def weights(self, sent: int) -> Floats:
        """How many of the planned requests each sent one stands for."""
        weights = np.ones(sent)
        middle = np.arange(self._wave, sent - self._wave)
        weights[middle] += (len(self._output_lens) - sent) / len(middle)
        return weights

    def estimate(self, records: Records, measured: Result) -> Result:
        """Return the measured figures with their intervals. After an early stop they become the full run's."""
        sent = len(records)
        result = measured.copy()
        result["steady"] = False
        result["steady_tolerance"] = self._tolerance
        middle = np.arange(self._wave, sent - self._wave)
        if len(middle) < PARTS or measured["completed"] < (1 - FAILURE_SHARE) * sent:
            return result
        if self.stopped and sent < len(self._output_lens):
            start, end = window(records)
            full_end = self._full_end(records, middle, measured["start_lag_mean_ms"] / 1000)
            growth = self._output_lens.sum() / self._output_lens[:sent].sum()
            scale = float(growth * (end - start) / (full_end - start))
            result["request_throughput"] *= scale
            result["output_throughput"] *= scale
            result["total_token_throughput"] *= scale
            result["steady"] = True
            result = with_figures(result, latency_figures(records, self.weights(sent)))
        known = {name: share for name, share in self._intervals(records, middle).items() if math.isfinite(share)}
        for name, share in known.items():
            if (value := figure(result, name)) is not None:
                result = with_figures(result, {f"{name}_low": value * (1 - share), f"{name}_high": value * (1 + share)})
        result["steady_interval"] = max(known.values())
        return result

    def _full_end(self, records: Records, middle: Ints, start_lag_s: float) -> float:
        """When the measurement would have ended: play the unsent requests through the slots, at the middle's speeds."""
        typical = records[middle][records["error"][middle] == b""]
        typical_s = typical["end"] - typical["start"]
        lengths = typical["output_tokens"]
        unsent = self._output_lens[len(records) :]
        held_s = np.resize(typical_s + start_lag_s, len(unsent))
        if lengths.var():  # a longer answer holds its slot for longer, by as much as the middle shows
            held_s += np.polyfit(lengths, typical_s, 1)[0] * (unsent - np.resize(lengths, len(unsent)))
        due = records["start"].min() + self._arrivals[len(records) :]
        free = sorted(np.minimum(records["end"], window(records)[1]).tolist())[-self._wave :]
        for earliest, held in zip(due.tolist(), held_s.tolist(), strict=True):
            heapq.heapreplace(free, max(free[0], earliest) + held)
        return float(max(free))

    def _intervals(self, records: Records, middle: Ints) -> dict[str, float]:
        """The half-width of each chosen figure's interval, as a share of the figure."""
        # A request's place in its wave sets much of its latency, so every part must cover whole waves.
        size = self._wave * math.ceil(len(middle) / self._wave / PARTS)
        stretches = [middle[end - size : end] for end in range(len(middle), size - 1, -size)]
        intervals = dict.fromkeys(self._names, 0.0)
        interleaved = [middle[first::PARTS] for first in range(PARTS)]
        for parts in (interleaved, stretches):
            if len(parts) < 2:
                continue
            figures = [self._project(records, middle, part) for part in parts]
            for name in self._names:
                values = np.array([part[name] for part in figures], float)  # NaN where there was no sample
                error = T_99 * values.std(ddof=1) / math.sqrt(len(parts))
                share = float(error / values.mean()) if values.mean() > 0 else math.inf
                intervals[name] = max(intervals[name], share)
        intervals["output_throughput"] = math.hypot(intervals["output_throughput"], DRAIN_ERROR)
        return intervals

    def _project(self, records: Records, middle: Ints, part: Ints) -> Statistics:
        """The figures of a full-length measurement whose whole middle was typical `part`."""
        ends = np.r_[: middle[0], middle[-1] + 1 : len(records)]
        weights = np.r_[np.ones(len(ends)), np.full(len(part), (len(self._output_lens) - len(ends)) / len(part))]
        # By Little's law, full slots yield tokens at their number over the time that a token holds one.
        held_s = (records["end"][part] - records["start"][part]).sum()
        throughput = self._wave * self._output_lens[part].sum() / held_s
        if self._arrivals[-1]:  # and no faster than requests arrive
            throughput = min(throughput, self._output_lens.sum() / self._arrivals[-1])
        return latency_figures(records[np.r_[ends, part]], weights) | {"output_throughput": throughput}

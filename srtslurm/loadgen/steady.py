"""Stop a measurement early, and estimate what the full-length one would have shown.

A measurement has three parts: the first wave, which hits an idle server all at once; the middle; and the last wave,
which drains. Stopping early shortens only the middle, so plain averages would overstate both ends. Instead the middle
requests stand in for those not sent. The interval comes from doing the same with each of eight consecutive parts of
the middle, which allows for neighbouring requests being alike.
"""

import math
from collections.abc import Sequence

import numpy as np

from srtslurm.loadgen.metrics import Floats, Result, latency_figures, window
from srtslurm.loadgen.prompts import Ints
from srtslurm.loadgen.spec import PERCENTILES
from srtslurm.loadgen.tally import Board, Records

PARTS = 8
T_99 = 3.5  # Student's t for seven degrees of freedom; 99%, as the test is made again and again
MIN_WAVES = 2  # in the middle


class Steady:
    def __init__(
        self, tolerance: float, metrics: Sequence[str], concurrency: int, output_lens: Ints, arrivals: Floats
    ) -> None:
        names = ["median_tpot_ms" if name == "interactivity" else name for name in metrics]
        self._names = list(dict.fromkeys(["output_throughput", *names]))
        self._tolerance, self._wave = tolerance, concurrency
        self._output_lens, self._arrivals = output_lens, arrivals
        # A percentile is unknown until a few requests have landed beyond it.
        tails = [5 / (1 - PERCENTILES.get(name.split("_")[0], 50) / 100) for name in names]
        self._next_look = concurrency + math.ceil(max(MIN_WAVES * concurrency, 2 * PARTS, *tails))
        self.stopped = False

    def watch(self, board: Board) -> None:
        # Short requests end first, so only an unbroken run of ended ones is a fair sample.
        known = int(np.argmin(board.records["end"] > 0))
        if board.closed or board.failed or known < self._next_look:
            return
        self._next_look = known + max(1, known // 16)
        if self.settled(board.records[:known]):
            self.stopped = True
            board.close()

    def settled(self, records: Records) -> bool:
        _, intervals = self._estimate(records, np.arange(self._wave, len(records)))
        return all(share <= self._tolerance for share in intervals.values())

    def weights(self, sent: int) -> Floats:
        """How many of the planned requests each sent one stands for."""
        weights, middle = np.ones(sent), self._middle(sent)
        if self.stopped:
            weights[middle] += (len(self._output_lens) - sent) / len(middle)
        return weights

    def report(self, records: Records, measured: Result) -> Result:
        """The keys to add to the result, or to replace in it."""
        middle = self._middle(len(records))
        stopped = self.stopped and len(records) < len(self._output_lens)
        result: Result = {"steady": stopped, "steady_tolerance": self._tolerance}
        if len(middle) < 2 * PARTS or measured["completed"] < 0.99 * len(records):
            return result | {"steady": False}
        figures, intervals = self._estimate(records, middle)
        if stopped:
            scale = figures["output_throughput"] / measured["output_throughput"]
            result |= figures | {key: measured[key] * scale for key in ("request_throughput", "total_token_throughput")}
        known = {name: share for name, share in intervals.items() if math.isfinite(share)}
        for name, share in known.items():
            value = (measured | result)[name]
            result |= {f"{name}_low": value * (1 - share), f"{name}_high": value * (1 + share)}
        return result | {"steady_interval": max(known.values(), default=None)}

    def _middle(self, sent: int) -> Ints:
        return np.arange(self._wave, sent - self._wave)

    def _estimate(self, records: Records, middle: Ints) -> tuple[Result, dict[str, float]]:
        """The full-length figures, and the half-width of the chosen ones' intervals as a share of each."""
        figures = self._project(records, middle, middle)
        parts = [self._project(records, middle, part) for part in np.array_split(middle, PARTS)]
        intervals = {}
        for name in self._names:
            values = np.array([part[name] for part in parts], float)
            error = T_99 * values.std(ddof=1) / math.sqrt(PARTS)
            intervals[name] = float(error / figures[name]) if figures[name] else math.inf
        return figures, intervals

    def _project(self, records: Records, middle: Ints, sample: Ints) -> Result:
        """The figures of a full-length measurement whose whole middle was like `sample`."""
        sent, planned = len(records), len(self._output_lens)
        ends = np.r_[: middle[0], middle[-1] + 1 : sent]
        weights = np.r_[np.ones(len(ends)), np.full(len(sample), (planned - len(ends)) / len(sample))]
        figures = latency_figures(records[np.r_[ends, sample]], weights)
        # By Little's law, each further request adds its own time in flight, divided by the number of slots.
        held_s = records["end"] - records["start"]
        per_token_s = held_s[sample].sum() / self._output_lens[sample].sum()
        tokens = self._output_lens[middle].sum() + self._output_lens[sent:].sum()
        extra_s = (tokens * per_token_s - held_s[middle].sum()) / self._wave
        start, end = window(records)
        # Under a request rate, the slots may stand empty, and then the last arrival sets the end.
        paced_s = self._arrivals[-1] + held_s[middle].mean()
        duration = max(end - start + extra_s, paced_s)
        fine_share = np.mean(records["error"] == b"")
        return figures | {"output_throughput": float(self._output_lens.sum() * fine_share / duration)}

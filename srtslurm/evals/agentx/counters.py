"""The servers' Prometheus metrics, as the AgentX client sums them up over a measurement."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from srtslurm.rundir.files import read_json

EXPORT = "server_metrics_export.json"
_LARGEST_BYTES = 256 << 20  # sampled several times a second for an hour, it runs to gigabytes


@dataclass(frozen=True)
class Series:
    """One metric of one server, with one set of labels."""

    name: str
    url: str
    labels: dict[str, str]
    stats: dict[str, float]

    @property
    def growth(self) -> float | None:
        """Of a counter, or of a histogram's sum."""
        return self.stats.get("total", self.stats.get("sum"))


@dataclass(frozen=True)
class Counters:
    """A method that is given several names takes the first that any server has, and gives None if none has."""

    names: frozenset[str]
    series: list[Series]

    @classmethod
    def read(cls, folder: Path) -> Counters:
        path = folder / EXPORT
        if not path.exists() or path.stat().st_size > _LARGEST_BYTES:
            return cls(frozenset(), [])
        metrics = read_json(path).get("metrics") or {}
        series = [
            Series(name, each.get("endpoint_url") or "", each.get("labels") or {}, each.get("stats") or {})
            for name, metric in metrics.items()
            for each in metric.get("series") or ()
        ]
        return cls(frozenset(metrics), series)

    def has(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self.names)

    def growth(self, *names: str) -> float | None:
        amounts = [each.growth for each in self._first(names) if each.growth is not None]
        return sum(amounts) if amounts else None

    def growth_by(self, label: str, *names: str) -> dict[str, float]:
        parts: dict[str, float] = defaultdict(float)
        for each in self._first(names):
            if each.growth is not None and label in each.labels:
                parts[each.labels[label]] += each.growth
        return dict(parts)

    def peak(self, *names: str) -> float | None:
        """The highest that a gauge was on any server."""
        return max(self._statistic("max", names), default=None)

    def sum_of_peaks(self, *names: str) -> float | None:
        return sum(self._statistic("max", names)) or None

    def mean(self, *names: str) -> float | None:
        means = self._statistic("avg", names)
        return statistics.fmean(means) if means else None

    def _statistic(self, statistic: str, names: tuple[str, ...]) -> list[float]:
        return [each.stats[statistic] for each in self._first(names) if each.stats.get(statistic) is not None]

    def _first(self, names: tuple[str, ...]) -> list[Series]:
        for name in names:
            if found := [each for each in self.series if each.name == name]:
                return found
        return []

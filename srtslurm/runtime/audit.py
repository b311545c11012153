"""Holds the servers' own counters against what a client sent, to notice anyone else's requests or cached prompts."""

from __future__ import annotations

import time

from srtslurm.rundir.control import Measured
from srtslurm.rundir.steps import Audit
from srtslurm.runtime.metrics import Page, numbers

_LATE_PROBES = 2  # our own readiness checks may be counted after the client has started
_HEALTH_CHECK_S = 10  # no router is known to check a worker more often
_CACHE_MARGIN = 0.1  # whole blocks, preempted requests and chance all give a few hits

Pages = dict[str, Page]


class Auditor:
    """Follows one client. A server that does not answer, or has no such counter, is not held to anything."""

    def __init__(self, audit: Audit, pages: Pages) -> None:
        self._audit = audit
        self._counted = self._total(pages, audit.requests)
        self._counted_at = time.monotonic()
        self._uncounted: float = _LATE_PROBES
        self._at_start: Pages = {}

    def measuring(self, pages: Pages) -> None:
        self._at_start = pages

    def objection(self, measured: Measured, pages: Pages) -> str:
        """Why the measurement that has just ended was not ours alone, or nothing."""
        return self._strangers(measured.requests, pages) or self._cached(measured.cached_share, pages)

    def _strangers(self, sent: int | None, pages: Pages) -> str:
        before = self._counted
        elapsed_s = time.monotonic() - self._counted_at
        late = self._uncounted
        self._counted = self._total(pages, self._audit.requests)
        self._counted_at = time.monotonic()
        if sent is None or before is None or self._counted is None or self._counted < before:
            self._uncounted = _LATE_PROBES
            return ""
        counted = self._counted - before
        # A server may count a request only after answering it, so what it lacks now it may show next time.
        self._uncounted = min(sent, max(0, sent + late - counted))
        checks = len(self._audit.urls) * (1 + elapsed_s // _HEALTH_CHECK_S) if self._audit.health_checks else 0
        if counted <= sent + late + checks:
            return ""
        return f"{self._audit.name} counted {counted:,.0f} requests, of which the client sent {sent:,}"

    def _cached(self, allowed: float | None, pages: Pages) -> str:
        hits = self._rise(pages, self._audit.cache_hits)
        queries = self._rise(pages, self._audit.cache_queries)
        if allowed is None or not queries or hits / queries <= allowed + _CACHE_MARGIN:
            return ""
        return f"{self._audit.name} had {hits / queries:.0%} of the prompts cached, though they share {allowed:.0%}"

    def _rise(self, pages: Pages, pattern: str) -> float:
        before = self._total(self._at_start, pattern)
        after = self._total(pages, pattern)
        if before is None or after is None:
            return 0
        return max(0, after - before)

    def _total(self, pages: Pages, pattern: str) -> float | None:
        """A counter with labels is absent until it first counts, so on a page that lacks it, it is 0."""
        if not pattern or any(url not in pages for url in self._audit.urls):
            return None
        return sum(sum(numbers(pages[url].text, pattern)) for url in self._audit.urls)

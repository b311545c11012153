"""Samples the servers' Prometheus figures during measurements. A sample that cannot be had is left out."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import re
import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from srtslurm.rundir.steps import Scrape, Step
from srtslurm.runtime.probes import NoAnswer, request

# A label's value may hold spaces and braces, and a timestamp may follow the number.
_SAMPLE = re.compile(r"[^\s{]+(?:\{.*\})?[ \t]+(\S+)")
_TIMEOUT_S = 2
_SHORTEST_INTERVAL_S = 2
# A server may make its page in the process that streams its tokens, so scraping gets this share of its time at most.
_SHARE = 0.004


def extract(page: str, scrape: Scrape) -> dict[str, float]:
    values = {}
    for name, pattern in scrape.sums.items():
        if found := numbers(page, pattern):
            values[name] = sum(found)
    for name, pattern in scrape.means.items():
        if found := numbers(page, pattern):
            values[name] = statistics.fmean(found)
    return values


def numbers(page: str, pattern: str) -> list[float]:
    """The value of each sample whose line starts with that pattern."""
    found = []
    # A leading newline, unlike ^, lets the search skip from line to line.
    for match in re.finditer(rf"\n(?!#)(?:{pattern})", "\n" + page, re.M):
        if sample := _SAMPLE.match(page, match.start()):
            with contextlib.suppress(ValueError):
                found.append(float(sample[1]))
    return list(filter(math.isfinite, found))


@dataclass(frozen=True)
class Page:
    text: str
    time: float
    took_s: float


async def fetch_pages(urls: Iterable[str]) -> dict[str, Page]:
    """The pages of those that answer."""
    pages = {}

    async def fetch(url: str) -> None:
        start = time.monotonic()
        with contextlib.suppress(NoAnswer):
            status, content = await request(url, timeout_s=_TIMEOUT_S)
            if status == 200:
                pages[url] = Page(content.decode(errors="replace"), time.time(), time.monotonic() - start)

    await asyncio.gather(*map(fetch, set(urls)))
    return pages


@dataclass(frozen=True)
class ScrapeTarget:
    step: Step
    scrape: Scrape
    url: str  # filled in


class Scraper:
    """Samples at a measurement's edges, while the client waits, and in between as often as is harmless."""

    def __init__(self, path: Path, targets: list[ScrapeTarget]) -> None:
        self.urls = [target.url for target in targets]
        self._path = path
        self._targets = targets
        self._file: TextIO | None = None
        self._concurrency: int | None = None
        self._samplers: list[asyncio.Task[None]] = []

    def begin(self, concurrency: int | None, pages: dict[str, Page]) -> None:
        """`pages` were fetched from idle servers, so the time that each took is what it costs its server."""
        self._concurrency = concurrency
        self._save(self._targets, pages)
        groups: dict[tuple[str, float | None], list[ScrapeTarget]] = {}
        for target in self._targets:
            groups.setdefault((target.step.role, target.scrape.interval_s), []).append(target)
        for (_, interval_s), group in groups.items():
            costs_s = [pages[target.url].took_s if target.url in pages else 0 for target in group]
            interval_s = interval_s or max(_SHORTEST_INTERVAL_S, statistics.median(costs_s) / _SHARE)
            self._samplers.append(asyncio.create_task(self._keep_sampling(group, interval_s)))

    def pause(self) -> None:
        for sampler in self._samplers:
            sampler.cancel()
        self._samplers.clear()

    def end(self, pages: dict[str, Page]) -> None:
        self._save(self._targets, pages)

    def close(self) -> None:
        self.pause()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    async def _keep_sampling(self, targets: list[ScrapeTarget], interval_s: float) -> None:
        due = time.monotonic() + interval_s
        while True:
            await asyncio.sleep(due - time.monotonic())
            due = time.monotonic() + interval_s
            self._save(targets, await fetch_pages(target.url for target in targets))

    def _save(self, targets: list[ScrapeTarget], pages: dict[str, Page]) -> None:
        lines = []
        for target in targets:
            page = pages.get(target.url)
            if page and (values := extract(page.text, target.scrape)):
                labels = {"step": target.step.name, "role": target.step.role, "concurrency": self._concurrency}
                lines.append(json.dumps({"time": page.time, **labels, "values": values}) + "\n")
        if lines:
            with contextlib.suppress(OSError):
                self._file = self._file or self._path.open("a")
                self._file.write("".join(lines))
                self._file.flush()

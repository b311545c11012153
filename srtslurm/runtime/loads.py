"""Follows the clients that send a point's loads, and has each of their measurements observed and recorded."""

from __future__ import annotations

import asyncio
import collections
from dataclasses import replace

from srtslurm.rundir import control
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.state import Phase, Progress
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Plan, Step
from srtslurm.runtime.audit import Auditor, Pages
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.metrics import Scraper, ScrapeTarget, fetch_pages
from srtslurm.runtime.process import Process
from srtslurm.runtime.recorder import Recorder
from srtslurm.runtime.values import Values


class LoadWatcher:
    def __init__(self, plan: Plan, values: Values, journal: Journal, recorder: Recorder, scraper: Scraper) -> None:
        self.wants_fresh_servers = False
        self._plan = plan
        self._journal = journal
        self._recorder = recorder
        self._scraper = scraper
        self._audits = [replace(audit, urls=tuple(map(values.fill, audit.urls))) for audit in plan.audits]
        self._auditors: list[Auditor] = []
        # A client waits for an answer to each of these, so there is seldom more than one.
        self._unanswered: collections.deque[tuple[Process, control.PhaseChange | control.Measured]]
        self._unanswered = collections.deque()
        self._news = asyncio.Event()

    async def answer_clients(self) -> None:
        """Runs as long as the point does. Raises once a measurement cannot be recorded, as the next would be lost."""
        while True:
            await self._news.wait()
            self._news.clear()
            while self._unanswered:
                process, message = self._unanswered[0]
                if isinstance(message, control.Measured):
                    await self._end_measurement(process, message)
                else:
                    await self._enter(message.phase, message.concurrency)
                self._unanswered.popleft()
                process.send_line()

    def receive(self, process: Process, message: control.Message) -> None:
        if isinstance(message, control.FreshServers):
            self.wants_fresh_servers = True
        elif isinstance(message, Progress):
            self._journal.show_progress(message)
        else:
            self._unanswered.append((process, message))
            self._news.set()

    def deployment_ready(self) -> None:
        """A load that no step sends is the user's own, sent by hand."""
        sent = {step.load for step in self._plan.steps}
        for load in self._recorder.loads_left():
            if load.kind is LoadKind.COMMAND and load.id not in sent:
                self._recorder.open_command(load)

    async def client_starting(self, step: Step) -> None:
        load = self._recorder.load(step.load)
        self._journal.take_disruption()
        self._auditors = []
        if step.reports and load.kind is not LoadKind.SCORE:
            pages = await fetch_pages(url for audit in self._audits for url in audit.urls)
            self._auditors = [Auditor(audit, pages) for audit in self._audits]
            return
        if not step.reports:
            self._recorder.open_command(load)
        await self._enter(Phase.MEASURE, None)  # these have no phases, so all of their run counts

    async def client_ended(self, step: Step, status: Status) -> None:
        load = self._recorder.load(step.load)
        disruption = self._journal.take_disruption()
        await self._enter(Phase.IDLE, None)
        if load in self._recorder.open_commands():
            self._recorder.close_command(load, status, disruption)
        elif load.kind is LoadKind.SEARCH and status is Status.OK and not self.wants_fresh_servers:
            self._recorder.close_search(load)

    def server_lost(self, step: Step) -> None:
        if not self._journal.disrupted:
            self._recorder.note_undisturbed()
        self._journal.disrupt(step.name, "lost")

    def point_ended(self, status: Status) -> None:
        """Record what was reported too late for an answer, and close what is still open."""
        for process, message in self._unanswered:
            if isinstance(message, control.Measured):
                self._record(process, message, self._journal.take_disruption())
        for load in self._recorder.open_commands():
            self._recorder.close_command(load, status, self._journal.take_disruption())

    async def _enter(self, phase: Phase, concurrency: int | None) -> Pages:
        """Returns the servers' pages as a measurement that this ends left them."""
        ended_measurement = self._journal.phase is Phase.MEASURE
        if phase is Phase.IDLE and not self._journal.under_load:
            return {}
        self._scraper.pause()
        self._journal.enter(phase, concurrency)
        if not ended_measurement and phase is not Phase.MEASURE:
            return {}
        pages = await fetch_pages([*self._scraper.urls, *(url for audit in self._audits for url in audit.urls)])
        if ended_measurement:
            self._scraper.end(pages)
        if phase is Phase.MEASURE:
            self._scraper.begin(concurrency, pages)
            for auditor in self._auditors:
                auditor.measuring(pages)
        return pages

    async def _end_measurement(self, process: Process, message: control.Measured) -> None:
        pages = await self._enter(Phase.IDLE, message.concurrency)
        objections = [auditor.objection(message, pages) for auditor in self._auditors]
        disruption = self._journal.take_disruption() or next(filter(None, objections), "")
        self._record(process, message, disruption)

    def _record(self, process: Process, message: control.Measured, disruption: str) -> None:
        step = process.step
        try:
            self._recorder.record(self._recorder.load(step.load), message, process.logs_seen_at, disruption)
        except (OSError, ValueError) as error:
            cause = f"its measurement cannot be recorded: {error}"
            raise Failure(cause, "check the disk and its quota", step.name) from None


def scrape_targets(plan: Plan, values: Values) -> list[ScrapeTarget]:
    return [ScrapeTarget(step, step.scrape, values.fill(step.scrape.url)) for step in plan.steps if step.scrape]

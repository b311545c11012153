"""Waits until a step's probes pass, and keeps the point's state saying what is awaited."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Collection
from dataclasses import asdict, replace

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.rundir.steps import Probe, Step
from srtslurm.runtime import command, probes
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.life import LifeSigns
from srtslurm.runtime.masking import Masker
from srtslurm.runtime.process import Process
from srtslurm.runtime.values import Values
from srtslurm.runtime.waiting import forever, race


class Prober:
    def __init__(
        self, values: Values, journal: Journal, masker: Masker, life: LifeSigns, lost: Collection[str]
    ) -> None:
        self._life = life
        self._values = values
        self._journal = journal
        self._masker = masker
        self._lost = lost  # the steps that the point goes on without
        self._last_progress = time.monotonic()
        self._news = asyncio.Event()

    def step_settled(self, step: Step) -> None:
        """Another step's becoming ready is often just what the others were waiting for, so they ask again."""
        self._journal.done_waiting(step.name)
        self._last_progress = time.monotonic()
        self._news.set()
        self._news = asyncio.Event()

    async def wait(self, step: Step, process: Process | None) -> None:
        """Waits for a step's probes; for a task that still runs, only for its time to be up."""
        if step.role != "benchmark":
            self._journal.waiting(step.name, "")
        running_task = process and not step.service
        try:
            await asyncio.wait_for(forever() if running_task else self._probe(step, process), step.timeout_s)
        except asyncio.TimeoutError:
            raise self._overdue(step, process) from None

    def _overdue(self, step: Step, process: Process | None) -> Failure:
        verb = "did not finish" if step.argv and not step.service else "was not ready"
        error = f"{verb} within {step.timeout_s:g} s"
        if awaited := self._journal.detail(step.name):
            error += f": {awaited}"
        if process and (said := process.log.first_error(started=bool(process.step_id))):
            error += f"; it said: {said}"
        logs = f"logs/{step.name}.log" if step.argv else "the workers' and the frontend's logs"
        fix = f"see {logs}; if it is only slow, allow it longer (health_check)"
        return Failure(error, fix, step.name, process.node if process else "")

    async def _probe(self, step: Step, process: Process | None) -> None:
        for planned in step.probes:
            probe = Probe(**self._values.fill_json(asdict(planned)))
            if probe.kind == "generate":
                await race(self._poll(step, probe), self._fail_if_lifeless(step, probe))
            elif probe.kind != "log":
                await self._poll(step, probe)
            elif process:
                self._journal.waiting(step.name, probe.label or f"a log line like {probe.target}")
                await process.log.printed[planned.target].wait()

    async def _fail_if_lifeless(self, step: Step, probe: Probe) -> None:
        """The first request may compile kernels for many minutes, so it is not time alone that ends this wait."""
        await self._life.silence(probe.patience_s)
        error = f"the workers are up but generate nothing, and showed no sign of life for {probe.patience_s:g} s"
        details = "; ".join(filter(None, (self._journal.detail(step.name), self._life.quote_workers())))
        raise Failure(f"{error}: {details}", "see the workers' and the frontend's logs", step.name)

    async def _poll(self, step: Step, probe: Probe) -> None:
        start = time.monotonic()
        awaited = probe.label or probe.target
        self._journal.waiting(step.name, awaited)
        key = self._api_key(step) if probe.kind == "generate" else ""
        while True:
            answered = True
            try:
                why = await probes.shortfall(self._without_lost(probe), key)
            except probes.NoAnswer as error:
                answered = False
                why = str(error)
            if not why:
                return
            self._journal.waiting(step.name, f"{awaited}: {self._masker.mask_text(why)}")
            await self._pause(probes.pause_s(time.monotonic() - max(start, self._last_progress), answered))

    async def _pause(self, seconds: float) -> None:
        if seconds > 0.1:
            await race(asyncio.sleep(seconds), self._news.wait())
        else:
            await asyncio.sleep(seconds)

    def _without_lost(self, probe: Probe) -> Probe:
        """Workers that the point may outlive are not waited for, as long as one is left."""
        lost = sum(name in self._lost for name in probe.members)
        return replace(probe, count=max(1, probe.count - lost)) if lost else probe

    def _api_key(self, step: Step) -> str:
        try:
            return web.api_key(os.environ | command.environment(step, self._values))
        except UserError as error:
            cause, _, fix = str(error).partition("; ")
            raise Failure(cause, fix, step.name) from None

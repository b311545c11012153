"""Follows the clients that send a point's loads, and has each of their measurements recorded."""

from __future__ import annotations

import asyncio

from srtslurm.rundir import control
from srtslurm.rundir.facts import LoadKind
from srtslurm.rundir.state import Phase, Progress
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Plan, Step
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.recorder import Recorder


class LoadWatcher:
    def __init__(self, plan: Plan, journal: Journal, recorder: Recorder) -> None:
        self._plan = plan
        self._journal = journal
        self._recorder = recorder
        self._failure: Failure | None = None
        self._failed = asyncio.Event()

    async def watch(self) -> None:
        """Raises once a measurement cannot be recorded, since the next ones would be lost too."""
        await self._failed.wait()
        assert self._failure
        raise self._failure

    def deployment_ready(self) -> None:
        """A load that no step sends is the user's own, sent by hand."""
        sent = {step.load for step in self._plan.steps}
        for load in self._recorder.loads_left():
            if load.kind is LoadKind.COMMAND and load.id not in sent:
                self._recorder.open_command(load)

    def client_starting(self, step: Step) -> None:
        load = self._recorder.load(step.load)
        self._journal.take_disruption()
        if not step.reports:
            self._recorder.open_command(load)
        if not step.reports or load.kind is LoadKind.SCORE:  # these have no phases, so all of their run counts
            self._journal.enter(Phase.MEASURE)

    def client_ended(self, step: Step, status: Status) -> None:
        load = self._recorder.load(step.load)
        if load in self._recorder.open_commands():
            self._recorder.close_command(load, status, self._journal.take_disruption())
        elif load.kind is LoadKind.SEARCH and status is Status.OK:
            self._recorder.close_search(load)
        if self._journal.under_load:
            self._journal.enter(Phase.IDLE)

    def server_lost(self, step: Step) -> None:
        if not self._journal.disrupted:
            self._recorder.note_undisturbed()
        self._journal.disrupt(step.name, "lost")

    def point_ended(self, status: Status) -> None:
        for load in self._recorder.open_commands():
            self._recorder.close_command(load, status, self._journal.take_disruption())

    def receive(self, step: Step, message: control.Message, logs: str) -> None:
        """`logs` is where the step sees the point's logs."""
        if isinstance(message, control.Measured):
            self._record(step, message, logs)
        elif self._journal.phase is Phase.STOP:
            return
        elif isinstance(message, Progress):
            self._journal.state.progress = message
            self._journal.changed()
        elif isinstance(message, control.PhaseChange):
            self._journal.enter(message.phase, message.concurrency)

    def _record(self, step: Step, message: control.Measured, logs: str) -> None:
        try:
            self._recorder.record(self._recorder.load(step.load), message, logs, self._journal.take_disruption())
        except Failure as failure:
            self._fail(failure)
        except (OSError, ValueError) as error:
            self._fail(
                Failure(f"its measurement cannot be recorded: {error}", "check the disk and its quota", step.name)
            )

    def _fail(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        self._failed.set()

"""One attempt at a point, from an empty logs folder to a final state."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
import traceback

from srtslurm.rundir import control, tokens
from srtslurm.rundir.files import publish
from srtslurm.rundir.measurement import Origin
from srtslurm.rundir.points import StoredPoint
from srtslurm.rundir.state import Phase, State
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Call, Plan
from srtslurm.runtime import archive, command, packing, preflight, probes
from srtslurm.runtime.allocation import Allocation, LaunchContext, versions_key
from srtslurm.runtime.deployment import Deployment
from srtslurm.runtime.ending import Ending
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import abridge, log
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.loads import LoadWatcher, scrape_targets
from srtslurm.runtime.metrics import Scraper
from srtslurm.runtime.process import Process
from srtslurm.runtime.provenance import provenance_of
from srtslurm.runtime.recorder import Recorder
from srtslurm.runtime.waiting import race


class Attempt:
    """It is also the listener of the point's processes."""

    _context: LaunchContext

    def __init__(
        self, allocation: Allocation, ending: Ending, plan: Plan, stored: StoredPoint, submission: int, kept: set[str]
    ) -> None:
        assert stored.facts
        job = allocation.job
        self._allocation = allocation
        self._ending = ending
        self._stored = stored
        self._folder = stored.folder
        self._kept = kept
        origin = Origin(job.run, submission, allocation.launcher.job_id, archive.next_attempt(stored.folder))
        self.state = State(
            Status.RUNNING,
            job_id=origin.job_id,
            run=origin.run,
            submission=origin.submission,
            attempt=origin.attempt,
            started=time.time(),
            packed_with=[other.name for other in job.plans if other is not plan],
        )
        self._journal = Journal(plan.name, self.state, allocation.guard)
        self._recorder = Recorder(stored, stored.facts, origin, allocation.guard)
        self._plan = self._recorder.remaining(plan)
        self._scraper: Scraper | None = None
        self._loads: LoadWatcher | None = None
        self._deployment: Deployment | None = None
        self._held = False
        self._inquiries: list[asyncio.Task[None]] = []

    async def run(self, following: Plan | None) -> set[str]:
        """Returns the steps that it hands on to the following plan.

        The state is still `running` afterwards if the point is to go on at once, on fresh servers.
        """
        if self._kept:
            log(f"{self._plan.name}: starting, with {abridge(sorted(self._kept))} kept")
        else:
            log(f"{self._plan.name}: starting")
        failure = await self._run_steps()
        if failure or not (self._deployment and self._deployment.complete):
            self._judge(failure)
        if self._scraper:
            self._scraper.close()
        if self.state.status is Status.FAILED:
            await self._hold()
        self._journal.enter(Phase.STOP)
        self._journal.try_to_save()
        kept: set[str] = set()
        if following and self.state.status is Status.RUNNING and not self._wants_fresh_servers():
            kept = await self._hand_on(following)
        await self._stop(kept)
        self._conclude(failure)
        return kept

    async def _run_steps(self) -> Failure | None:
        guard = self._allocation.guard
        try:
            self._begin()
            await race(guard.watch(), self._serve(), self._ending.begun.wait())
        except Failure as failure:
            return guard.failure() or failure  # a client that cannot save its result is not the cause
        except OSError as error:
            return guard.failure() or Failure(str(error), "check the disk, its quota and the permissions, then resume")
        except Exception as error:  # a bug of ours must still stop the steps, and not take the other points
            traceback.print_exc()
            return Failure(f"the supervisor failed: {error!r}", "report this, with the job's log")
        return None

    def _begin(self) -> None:
        self._allocation.guard.require_intact()
        archive.set_aside(self._stored)
        if tokens.CACHE in tokens.used_in(self._plan):
            self._allocation.cache_dir.mkdir(parents=True, exist_ok=True)
        self._folder.files.mkdir(parents=True, exist_ok=True)
        self._link_job_log()
        self._journal.enter(Phase.SETUP)
        self._journal.save()

    def _link_job_log(self) -> None:
        """A hard link, unlike a symbolic one, survives a pipeline's copying logs/ away."""
        job_log = self._allocation.folder.log(self.state.job_id)
        link = self._folder.logs / job_log.name
        try:
            os.link(job_log, link)
        except OSError:
            with contextlib.suppress(FileExistsError):
                link.symlink_to(os.path.relpath(job_log, self._folder.logs))

    async def _serve(self) -> None:
        allocation = self._allocation
        plan = self._plan
        await allocation.prepare([step for step in plan.steps if step.name in self._kept])
        allocation.guard.require_intact()
        values = allocation.values(self._folder)
        self._context = LaunchContext(plan, values, self._folder, self)
        self._record_provenance()
        for step in (*plan.steps, *plan.teardown):
            seen = allocation.seen_by(step, values)
            if step.argv:  # so that a missing Python or secret is found before anything loads
                command.build(step, seen, allocation.launcher.local)
            for name, text in step.files.items():
                publish(self._folder.files / name, seen.fill(text).encode())
        for process in allocation.processes:
            process.hand_over(self, self._folder.logs)
            self.state.steps[process.step.name] = process.state
        self._scraper = Scraper(self._folder.metrics, scrape_targets(plan, values))
        self._loads = LoadWatcher(plan, values, self._journal, self._recorder, self._scraper)
        self._leave_teardown_with_agents()
        self._deployment = Deployment(allocation, self._context, self._journal, self._loads, self._kept)
        await self._deployment.run()

    def process_launched(self, process: Process) -> None:
        self.state.steps[process.step.name] = process.state
        self._journal.changed()

    def process_started(self, process: Process) -> None:
        step = process.step
        if step.container and self._allocation.contained(step):
            self._inquiries.append(asyncio.create_task(self._describe_image(step.container.image, step.nodes[0])))

    def process_changed(self, process: Process) -> None:
        if self.state.ended:
            return
        if process.versions:
            self._allocation.versions[versions_key(process.step)] = process.versions
            self._record_provenance()
        self._journal.changed()

    def process_sent(self, process: Process, message: control.Message) -> None:
        if process.step.reports and self._loads:
            self._loads.receive(process, message)

    async def _describe_image(self, image: str, node: int) -> None:
        with contextlib.suppress(Failure):
            await self._allocation.images.describe(self._context.values.fill(image), node)
            self._record_provenance()

    def _record_provenance(self) -> None:
        self.state.provenance = provenance_of(self._allocation, self._plan, self._context.values)
        self._journal.changed()

    def _leave_teardown_with_agents(self) -> None:
        """No step can start once Slurm has ended the job, or we are killed, but the agents are already there."""
        for number, step in enumerate(self._plan.teardown):
            if not self._allocation.contained(step):
                task = command.build(step, self._allocation.seen_by(step, self._context.values), local=False)
                argv = ["/bin/sh", "-c", task.script]
                self._allocation.agents.at_exit(step.nodes, f"teardown-{number:04}", argv, task.variables)

    def _judge(self, failure: Failure | None) -> None:
        """Set the status as soon as it is known to be bad, in case there is no later."""
        if status := self._ending.status():
            self.state.status = status
            self.state.failure = self._ending.explanation(status, self.state.waiting_for).cause()
        elif failure:
            self.state.status = Status.FAILED
            self.state.failure = failure.cause()

    async def _hold(self) -> None:
        """Leave a failed point's steps running for a while, if that was asked for."""
        allocation = self._allocation
        seconds = allocation.job.hold_on_failure_s
        if not (seconds and allocation.agents.nodes and allocation.guard.is_intact()):
            return
        self.state.held_until = time.time() + seconds
        self._journal.enter(Phase.IDLE)
        log(f"{self.state.failure}; holding the nodes for {seconds / 60:g} minutes, for `srtslurm shell`")
        with contextlib.suppress(Failure):
            await race(asyncio.sleep(seconds), self._ending.begun.wait(), allocation.guard.watch())
        self._held = True
        self.state.held_until = None

    def _wants_fresh_servers(self) -> bool:
        """It is granted only to a client that has measured something, or the point would never end."""
        return bool(self._loads and self._loads.wants_fresh_servers and self._recorder.has_advanced())

    async def _hand_on(self, following: Plan) -> set[str]:
        assert self._deployment
        healthy = {each.step.name for each in self._allocation.processes if each.is_healthy()}
        healthy.update(step.name for step in self._plan.steps if not step.service)
        kept = packing.handed_on(self._plan, following, healthy.difference(self._deployment.lost))
        calls = [call for step in self._plan.steps if step.name in kept for call in step.reset]
        if self.state.disruptions or not all(await asyncio.gather(*map(self._reset, calls))):
            return set()
        return kept

    async def _reset(self, call: Call) -> bool:
        url = self._context.values.fill(call.url)
        try:
            status, _ = await probes.request(url, self._context.values.fill_json(call.body))
            problem = f"answers {status}" if status >= 300 else ""
        except probes.NoAnswer as error:
            problem = str(error)
        if problem:
            log(f"cannot empty the caches, so everything restarts: {url}: {problem}")
        return not problem

    async def _stop(self, kept: set[str]) -> None:
        allocation = self._allocation
        leaving = [process for process in allocation.processes if process.step.name not in kept]
        await allocation.stop(leaving, allocation.job.stop_grace_s)
        if self._inquiries:
            await asyncio.wait(self._inquiries, timeout=2)
        if kept or not self._deployment or self._ending.by_slurm() or not allocation.guard.is_intact():
            return  # the agents tear down, unless the next point does
        for number, step in enumerate(self._plan.teardown):
            try:
                await preflight.check(allocation, [step], self._context.values)
                await allocation.run_task(step, self._context)
            except (Failure, OSError) as failure:
                log(f"teardown failed: {failure}")
            allocation.agents.cancel_at_exit(step.nodes, f"teardown-{number:04}")

    def _conclude(self, failure: Failure | None) -> None:
        state = self.state
        if state.status is not Status.RUNNING and not self._held:
            self._judge(failure)  # a step may have died of Slurm's signal a moment before we got ours
        if self._loads:
            with contextlib.suppress(Failure, OSError):  # then the measurement is not counted as done
                self._loads.point_ended(Status.OK if state.status is Status.RUNNING else state.status)
        if state.status is Status.RUNNING and not self._wants_fresh_servers():
            assert self._deployment
            shortfall = self._deployment.client_failure() or self._recorder.shortfall()
            state.status = Status.FAILED if shortfall else Status.OK
            state.failure = shortfall.cause() if shortfall else None
        state.ended = time.time()
        state.waiting_for = ""
        if not self._journal.try_to_save():
            state.status = Status.FAILED
        for mismatch in state.provenance.mismatches:
            log(f"warning: {mismatch}")
        outcome = f"{self._plan.name}: {state.status} after {state.ended - state.started:.1f} s"
        log(f"{outcome}: {state.failure}" if state.failure else outcome)

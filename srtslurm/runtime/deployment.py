"""Drives the steps of one plan: starts each in its turn, sees it become ready, and restarts it or gives up."""

from __future__ import annotations

import asyncio
import collections
import time
from collections.abc import Collection, Iterable

from srtslurm.cache.store import Cache
from srtslurm.rundir.state import Phase, StepState
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Step
from srtslurm.runtime import preflight
from srtslurm.runtime.allocation import Allocation, LaunchContext
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import log
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.life import LifeSigns
from srtslurm.runtime.loads import LoadWatcher
from srtslurm.runtime.packing import ancestors, same_worker
from srtslurm.runtime.process import Process
from srtslurm.runtime.readiness import Prober
from srtslurm.runtime.waiting import forever, race

_BLAME_S = 0.5
_LAUNCH_RETRIES = 20  # about ten minutes


class Deployment:
    def __init__(
        self,
        allocation: Allocation,
        context: LaunchContext,
        journal: Journal,
        loads: LoadWatcher,
        kept: Collection[str],
    ) -> None:
        self.lost: dict[str, Failure] = {}  # the steps that the point goes on without
        self.complete = False
        self._allocation = allocation
        self._context = context
        self._plan = context.plan
        self._journal = journal
        self._loads = loads
        self._kept = kept
        self._life = LifeSigns(allocation)
        self._prober = Prober(context.values, journal, allocation.masker, self._life, self.lost)
        self._launch_retries: collections.Counter[str] = collections.Counter()
        self._settled = {step.name: asyncio.Event() for step in self._plan.steps}  # ready, or given up on
        self._cut_short = asyncio.Event()  # a client wants fresh servers, so no later step is to start
        self._restarts: collections.Counter[str] = collections.Counter()
        self._recoveries: dict[Process, asyncio.Future[bool]] = {}
        self._ancestors = {step.name: ancestors(step, self._plan) for step in self._plan.steps}

    async def run(self) -> None:
        """Returns when the plan has ended well, and raises Failure otherwise. Its services are left running."""
        fresh = [step for step in self._plan.steps if step.name not in self._kept and not self._checked_late(step)]
        await preflight.check(self._allocation, fresh, self._context.values)
        watchers = [self._watch_start(), self._loads.answer_clients()]
        drivers = [self._drive(step) for step in self._plan.steps]
        await race(self._finish(), self._cut_short.wait(), *watchers, *drivers)
        self.complete = True

    def client_failure(self) -> Failure | None:
        """That of the first client whose failure let the later ones run."""
        return next((self.lost[step.name] for step in self._plan.steps if step.load and step.name in self.lost), None)

    def _checked_late(self, step: Step) -> bool:
        if not step.critical:
            return True  # it must fail alone
        # A setup task on the host may be what provides its program or its mounts.
        return any(task.role == "setup" and not self._allocation.contained(task) for task in self._ancestors[step.name])

    def _precedes_clients(self, step: Step) -> bool:
        return all(other.role != "benchmark" for other in (step, *self._ancestors[step.name]))

    async def _until_serving(self) -> None:
        await self._after(step.name for step in self._plan.steps if self._precedes_clients(step))

    async def _watch_start(self) -> None:
        await race(self._until_serving(), self._life.watch_start(self._allocation.job.stalled_start_s))
        await forever()

    async def _finish(self) -> None:
        await self._until_serving()
        for process in self._allocation.processes:
            # A worker without probes of its own was only known to be ready when the whole deployment was.
            if process.step.worker is not None and not process.step.probes and process.step.name not in self._kept:
                process.mark_ready()
        state = self._journal.state
        state.url = self._context.values.fill(self._plan.url)
        log(f"ready at {state.url} after {time.time() - state.started:.1f} s")
        if self._journal.phase in (Phase.SETUP, Phase.LOAD):
            self._journal.enter(Phase.IDLE)
        self._journal.changed()
        self._loads.deployment_ready()
        await self._after(self._settled)
        if self._plan.hold:
            await forever()

    async def _after(self, names: Iterable[str]) -> None:
        for name in names:
            await self._settled[name].wait()

    async def _drive(self, step: Step) -> None:
        await self._after(step.after)
        if self._is_needed(step):
            await self._keep_going(step)
        if self._loads.wants_fresh_servers and _sends_load(step):
            self._cut_short.set()
        else:
            self._settle(step)
        await forever()

    def _is_needed(self, step: Step) -> bool:
        if step.cache_entry:
            return Cache(self._allocation.cache_dir).find(self._context.values.fill(step.cache_entry)) is None
        return step.service or step.name not in self._kept

    async def _keep_going(self, step: Step) -> None:
        """Returns when a task is done, or the step is given up on."""
        process = next((each for each in self._allocation.processes if each.step.name == step.name), None)
        while True:
            try:
                if step.argv and not process:
                    process = await self._launch(step)
                await self._watch(step, process)
                return
            except Failure as failure:
                failure.step = failure.step or step.name
                if process and process.missed_slurm() and self._launch_retries[step.name] < _LAUNCH_RETRIES:
                    await self._wait_for_slurm(process)
                elif not await self._recover(step, process, failure):
                    await self._give_up(step, failure)
                    return
            process = None

    async def _wait_for_slurm(self, process: Process) -> None:
        self._launch_retries[process.step.name] += 1
        log(f"{process.step.name}: Slurm's controller did not answer; trying again")
        await self._allocation.stop([process], 0)
        await asyncio.sleep(min(2 ** self._launch_retries[process.step.name] / 2, 30))

    async def _give_up(self, step: Step, failure: Failure) -> None:
        self.lost[step.name] = failure
        # Even one that never started is listed, or a sum over its kind would pass for whole.
        self._journal.state.steps.setdefault(step.name, StepState(step.role))
        if _sends_load(step):
            await self._loads.client_ended(step, Status.FAILED)

    async def _launch(self, step: Step) -> Process:
        if self._checked_late(step):
            await preflight.check(self._allocation, [step], self._context.values)
        if step.worker is not None and step.service and self._journal.phase is Phase.SETUP:
            self._journal.enter(Phase.LOAD)
        if _sends_load(step) and not step.go_after:
            await self._loads.client_starting(step)
        return await self._allocation.launch(step, self._context)

    async def _watch(self, step: Step, process: Process | None) -> None:
        """Returns when a task is done. For a service it only ever raises."""
        if process is None:
            await self._prober.wait(step, None)
            return
        await race(process.trouble.wait(), self._attend(step, process))
        if failure := process.failure():
            raise failure
        if _sends_load(step):
            await self._loads.client_ended(step, Status.OK)
        process.mark_ready()
        await self._allocation.stop([process], 0)

    async def _attend(self, step: Step, process: Process) -> None:
        if step.go_after:
            await self._after(step.go_after)
            if _sends_load(step):
                await self._loads.client_starting(step)
            process.send_line()
        if not process.state.ready:
            await self._prober.wait(step, process)
            process.mark_ready()
        self._settle(step)
        if step.name in self._journal.absent:
            await self._check_again(step)
            self._journal.absent.remove(step.name)
            self._journal.disrupt(step.name, "restarted")
            log(f"{step.name} is ready again")
        await forever()

    async def _check_again(self, restarted: Step) -> None:
        """To answer is not yet to be routed to, so the checks that waited for a step are made again."""
        for check in self._plan.steps:
            if not check.argv and restarted in self._ancestors[check.name] and self._settled[check.name].is_set():
                await self._prober.wait(check, None)
                self._journal.done_waiting(check.name)

    def _settle(self, step: Step) -> None:
        self._settled[step.name].set()
        self._prober.step_settled(step)
        self._journal.changed()

    async def _recover(self, step: Step, process: Process | None, failure: Failure) -> bool:
        """Whether to launch the step again. The first of a worker's steps to fail decides for them all."""
        if process in self._recoveries:
            return await asyncio.shield(self._recoveries[process])
        peers = [each for each in self._allocation.processes if same_worker(each.step, step)]
        if _serves_requests(step):
            self._journal.absent.update([step.name, *(peer.step.name for peer in peers)])
            self._loads.server_lost(step)
        again = self._may_restart(step, process)
        if step.critical and not again:
            if step.role == "benchmark":
                await asyncio.sleep(_BLAME_S)  # a server that has just died is the better explanation
            raise failure
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._recoveries.update(dict.fromkeys(peers, verdict))
        if again:
            backoff_s = min(step.restart.backoff_s * 2 ** self._restarts[step.name], step.restart.max_backoff_s)
            log(f"{failure}; restarting in {backoff_s:g} s")
        else:
            backoff_s = 0
            log(f"{failure}; going on without it")
        self._restarts.update(peer.step.name for peer in peers)
        await asyncio.gather(self._allocation.stop(peers, self._allocation.job.stop_grace_s), asyncio.sleep(backoff_s))
        verdict.set_result(again)
        return again

    def _may_restart(self, step: Step, process: Process | None) -> bool:
        if not (step.service and process) or self._restarts[step.name] >= step.restart.max_restarts:
            return False
        if step.restart.policy == "on-failure":
            return process.task_code != 0
        return step.restart.policy == "always"


def _sends_load(step: Step) -> bool:
    return step.role == "benchmark" and bool(step.load)


def _serves_requests(step: Step) -> bool:
    return step.service and (step.critical or step.worker is not None or step.role in ("frontend", "proxy"))

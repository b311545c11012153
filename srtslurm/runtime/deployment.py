"""Drives the steps of one plan: starts each in its turn, sees it become ready, and restarts it or gives up."""

from __future__ import annotations

import asyncio
import collections
import os
import time
from collections.abc import Awaitable, Collection, Iterable
from dataclasses import asdict, replace
from typing import Any

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import API_KEY, Probe, Step
from srtslurm.runtime import command, preflight, probes
from srtslurm.runtime.allocation import Allocation, Setting
from srtslurm.runtime.failure import Failure, say
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.packing import ancestors, same_worker
from srtslurm.runtime.process import Process

_BLAME_S = 0.5


class Deployment:
    def __init__(self, allocation: Allocation, setting: Setting, journal: Journal, kept: Collection[str]) -> None:
        self._allocation, self._setting, self._journal, self._kept = allocation, setting, journal, kept
        self._plan = setting.plan
        self._settled = {step.name: asyncio.Event() for step in self._plan.steps}  # ready, or given up on
        self.lost: set[str] = set()
        self.complete = False
        self._restarts: collections.Counter[str] = collections.Counter()
        self._recoveries: dict[Process, asyncio.Future[bool]] = {}
        self._progress = time.monotonic()
        self._news = asyncio.Event()
        self._ancestors = {step.name: ancestors(step, self._plan) for step in self._plan.steps}

    async def run(self) -> None:
        """Returns when the plan has ended well, and raises Failure otherwise. Its services are left running."""
        fresh = [step for step in self._plan.steps if step.name not in self._kept and not self._checked_late(step)]
        await preflight.check(self._allocation, fresh, self._setting.values)
        await race(self._finish(), *(self._drive(step) for step in self._plan.steps))

    def _checked_late(self, step: Step) -> bool:
        """A setup task on the host may be what provides a step's program or mounts; and a step that the point can do
        without must fail alone."""
        earlier = self._ancestors[step.name]
        return not step.critical or any(
            task.role == "setup" and not self._allocation.contained(task) for task in earlier
        )

    async def _finish(self) -> None:
        def serving(step: Step) -> bool:
            return all(other.role != "benchmark" for other in (step, *self._ancestors[step.name]))

        await self._after(step.name for step in self._plan.steps if serving(step))
        state = self._journal.state
        for process in self._allocation.processes:
            # A worker without probes of its own was only known to be ready when the whole deployment was.
            if process.step.worker is not None and not process.step.probes and process.step.name not in self._kept:
                process.facts["ready"] = time.time()
                process.output.forget()
        state.url = self._setting.values.fill(self._plan.url)
        say(f"ready at {state.url} after {time.time() - state.started:.1f} s")
        if self._journal.phase in ("setup", "load"):
            self._journal.enter("idle")
        self._journal.changed()
        await self._after(self._settled)
        if self._plan.hold:
            await _never()
        self.complete = True

    async def _after(self, names: Iterable[str]) -> None:
        for name in names:
            await self._settled[name].wait()

    async def _drive(self, step: Step) -> None:
        await self._after(step.after)
        process = next((p for p in self._allocation.processes if p.step.name == step.name), None)
        while step.service or step.name not in self._kept:
            try:
                process = process or (await self._launch(step) if step.argv else None)
                await self._watch(step, process)
                break
            except Failure as failure:
                failure.step = failure.step or step.name
                if not await self._recover(step, process, failure):
                    self.lost.add(step.name)
                    # Even one that never started is listed, or a sum over its kind would pass for whole.
                    self._journal.state.steps.setdefault(step.name, {"role": step.role, "started": None, "ready": None})
                    break
            process = None
        self._settle(step)
        await _never()

    async def _launch(self, step: Step) -> Process:
        if self._checked_late(step):
            await preflight.check(self._allocation, [step], self._setting.values)
        if step.worker is not None and step.service and self._journal.phase == "setup":
            self._journal.enter("load")
        process = await self._allocation.launch(step, self._setting)
        self._journal.state.steps[step.name] = process.facts
        self._journal.changed()
        return process

    async def _watch(self, step: Step, process: Process | None) -> None:
        """Returns when a task is done. For a service it only ever raises."""
        if process is None:
            await self._in_time(step, None)
            return
        await race(process.trouble.wait(), self._attend(step, process))
        if failure := process.failure():
            raise failure
        if step.role == "benchmark" and self._journal.phase in ("warmup", "measure"):
            self._journal.enter("idle")
        process.facts["ready"] = time.time()
        await self._allocation.stop([process], 0)

    async def _attend(self, step: Step, process: Process) -> None:
        await self._after(step.go_after)
        process.go()
        if step.role == "benchmark" and tokens.ZIPAPP not in step.argv and not step.service:
            self._journal.enter("measure")  # another's tool prints no phases, so all of its run counts
        if not process.facts["ready"]:
            await self._in_time(step, process)
            process.facts["ready"] = time.time()
            process.output.forget()
        self._settle(step)
        if step.name in self._journal.absent:
            # To answer is not yet to be routed to, so the checks that waited for it are made again.
            for gate in self._plan.steps:
                if not gate.argv and step in self._ancestors[gate.name] and self._settled[gate.name].is_set():
                    await self._in_time(gate, None)
                    self._journal.waiting(gate.name, None)
            self._journal.absent.remove(step.name)
            self._journal.disrupt(step.name, "restarted")
            say(f"{step.name} is ready again")
        await _never()

    def _settle(self, step: Step) -> None:
        self._journal.waiting(step.name, None)
        self._settled[step.name].set()
        self._progress = time.monotonic()
        self._news.set()
        self._news = asyncio.Event()
        self._journal.changed()

    async def _in_time(self, step: Step, process: Process | None) -> None:
        """Waits for a step's probes; for a task that still runs, only for its time to be up."""
        if step.role != "benchmark":
            self._journal.waiting(step.name, "")
        try:
            await asyncio.wait_for(_never() if process and not step.service else self._probe(step), step.timeout_s)
        except asyncio.TimeoutError:
            why = self._journal.detail(step.name)
            verb = "did not finish" if step.argv and not step.service else "was not ready"
            last = process.output.first_error(started=bool(process.step_id)) if process else ""
            error = f"{verb} within {step.timeout_s:g} s" + f": {why}" * bool(why) + f"; it said: {last}" * bool(last)
            logs = f"logs/{step.name}.log" if step.argv else "the workers' and the frontend's logs"
            fix = f"see {logs}; if it is only slow, allow it longer (health_check)"
            raise Failure(error, fix, step.name, process.node if process else "") from None

    async def _probe(self, step: Step) -> None:
        for planned in step.probes:
            probe = Probe(**self._setting.values.fill_json(asdict(planned)))
            if probe.kind != "log":
                await self._poll(step, probe)
                continue
            self._journal.waiting(step.name, probe.label or f"a log line like {probe.target}")
            for process in [p for p in self._allocation.processes if p.step.name == step.name]:
                await process.output.printed[planned.target].wait()

    async def _poll(self, step: Step, probe: Probe) -> None:
        start, what = time.monotonic(), probe.label or probe.target
        self._journal.waiting(step.name, what)
        key = ""
        if probe.kind == "generate":
            key = (os.environ | command.environment(step, self._setting.values)).get(API_KEY, "").strip()
        while True:
            # Workers that the point may outlive are not waited for.
            wanted = replace(probe, count=max(min(1, probe.count), probe.count - len(self.lost & probe.members.keys())))
            try:
                answered, why = True, await probes.shortfall(wanted, key)
            except probes.NoAnswer as error:
                answered, why = False, str(error)
            if not why:
                return
            self._journal.waiting(step.name, f"{what}: {self._allocation.redact(why.encode()).decode()}")
            pause_s = probes.pause_s(time.monotonic() - max(start, self._progress), answered)
            # Another step's becoming ready is often just what this one was waiting for.
            await (race(asyncio.sleep(pause_s), self._news.wait()) if pause_s > 0.1 else asyncio.sleep(pause_s))

    async def _recover(self, step: Step, process: Process | None, failure: Failure) -> bool:
        """Whether to launch the step again. The first of a worker's steps to fail decides for them all."""
        if process in self._recoveries:
            return await asyncio.shield(self._recoveries[process])
        peers = [p for p in self._allocation.processes if same_worker(p.step, step)]
        if step.service and (step.critical or step.worker is not None or step.role in ("frontend", "proxy")):
            self._journal.absent.update([step.name, *(p.step.name for p in peers)])
            self._journal.disrupt(step.name, "lost")
        rule, count = step.restart, self._restarts[step.name]
        wanted = rule.policy == "always" or (rule.policy == "on-failure" and not (process and process.status == 0))
        again = bool(step.service and process and wanted and count < rule.max_restarts)
        if step.critical and not again:
            if step.role == "benchmark":
                await asyncio.sleep(_BLAME_S)  # a server that has just died is the better explanation
            raise failure
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._recoveries.update(dict.fromkeys(peers, verdict))
        self._restarts.update(p.step.name for p in peers)
        backoff_s = min(rule.backoff_s * 2**count, rule.max_backoff_s) if again else 0
        say(f"{failure}; " + (f"restarting in {backoff_s:g} s" if again else "going on without it"))
        await asyncio.gather(self._allocation.stop(peers, self._allocation.job.stop_grace_s), asyncio.sleep(backoff_s))
        verdict.set_result(again)
        return again


async def _never() -> None:
    await asyncio.get_running_loop().create_future()


async def race(*contenders: Awaitable[Any]) -> None:
    """Until the first ends, raising what it does. The others are cancelled, and have ended too on return."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        # Before Python 3.12, wait_for swallows a cancellation that arrives just as its result does.
        while pending := [task for task in tasks if task.cancel()]:
            await asyncio.wait(pending, timeout=0.1)
    errors = [task.exception() for task in tasks if task in done]
    for error in filter(None, errors):
        raise error

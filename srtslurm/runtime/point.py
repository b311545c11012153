"""One attempt at a point, from an empty logs folder to a final state."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
import traceback
from typing import Any

from srtslurm.rundir.files import publish, write_json
from srtslurm.rundir.old import DISRUPTED, OldPoint, State, final_status
from srtslurm.rundir.steps import Call, Plan
from srtslurm.runtime import attempts, command, packing, preflight, probes
from srtslurm.runtime.allocation import Allocation, Setting, versions_key
from srtslurm.runtime.deployment import Deployment, race
from srtslurm.runtime.ending import Ending
from srtslurm.runtime.failure import Failure, say, some
from srtslurm.runtime.images import mismatches
from srtslurm.runtime.journal import Journal
from srtslurm.runtime.metrics import Scraper
from srtslurm.runtime.process import Process


class Point:
    _setting: Setting

    def __init__(self, allocation: Allocation, ending: Ending, plan: Plan, kept: set[str]) -> None:
        self._allocation, self._ending, self._plan, self._kept = allocation, ending, plan, kept
        self._folder = allocation.run.point(plan.name)
        others = [other.name for other in allocation.job.plans if other is not plan]
        self.state = State(job_id=allocation.launcher.job_id, started=time.time(), packed_with=others)
        self._journal = Journal(self._folder, self.state)
        self._deployment: Deployment | None = None
        self._inquiries: list[asyncio.Task[None]] = []

    async def run(self, following: Plan | None) -> set[str]:
        """Returns the steps that it hands on to the following plan."""
        say(f"{self._plan.name}: starting" + (f", with {some(sorted(self._kept))} kept" if self._kept else ""))
        failure = None
        try:
            self._begin()
            await race(self._serve(), self._ending.begun.wait())
        except Failure as error:
            failure = error
        except OSError as error:
            failure = Failure(str(error), "check the disk, its quota and the permissions, then resume")
        except Exception as error:  # a bug of ours must still stop the steps, and not take the other points
            traceback.print_exc()
            failure = Failure(f"the supervisor failed: {error!r}", "report this, with the job's log")
        if failure or not (self._deployment and self._deployment.complete):
            self._judge(failure)
        await self._journal.scraper.close(wait=self.state.status == "running")
        self._journal.enter("stop")
        self._journal.try_to_save()
        kept = await self._hand_on(following) if following and self.state.status == "running" else set()
        await self._stop(kept)
        self._conclude(failure)
        return kept

    def _begin(self) -> None:
        attempts.set_aside(self._folder)
        (self._folder.logs / "files").mkdir(parents=True, exist_ok=True)
        log = self._allocation.folder.log(self.state.job_id)
        with contextlib.suppress(FileExistsError):
            (self._folder.logs / log.name).symlink_to(os.path.relpath(log, self._folder.logs))
        self._journal.enter("setup")
        self._journal.save()

    async def _serve(self) -> None:
        allocation, plan = self._allocation, self._plan
        await allocation.prepare([step for step in plan.steps if step.name in self._kept])
        values = allocation.values(self._folder)
        self._setting = Setting(plan, values, self._folder.logs, self._hear)
        self._record_provenance()
        for step in (*plan.steps, *plan.teardown):
            seen = allocation.seen_by(step, values)
            if step.argv:  # so that a missing Python or secret is found before anything loads
                command.build(step, seen, allocation.launcher.local, False)
            for name, text in step.files.items():
                publish(self._folder.logs / "files" / name, seen.fill(text).encode())
        for process in allocation.processes:
            process.listener = self._hear
            process.output.continue_in(self._folder.logs / f"{process.step.name}.log")
            self.state.steps[process.step.name] = {**process.facts, "kept": True}
        targets = [(step, values.fill(step.scrape.url)) for step in plan.steps if step.scrape]
        self._journal.scraper = Scraper(self._folder.metrics, targets, plan.scrape_interval_s)
        self._leave_teardown_with_agents()
        self._deployment = Deployment(allocation, self._setting, self._journal, self._kept)
        await self._deployment.run()

    def _hear(self, process: Process, kind: str, value: Any) -> None:
        step = process.step
        if self.state.ended:
            return
        if kind == "phase" and "phase" in value and self._journal.phase != "stop":
            self._journal.enter(value["phase"], value.get("concurrency"))
        elif kind == "versions":
            self._allocation.versions[versions_key(step)] = process.versions
            self._record_provenance()
        elif kind == "started" and step.container and self._allocation.contained(step):
            self._inquiries.append(asyncio.create_task(self._describe(step.container.image, step.nodes[0])))
        self._journal.changed()

    async def _describe(self, image: str, node: int) -> None:
        with contextlib.suppress(Failure):
            await self._allocation.images.describe(self._setting.values.fill(image), node)
            self._record_provenance()

    def _record_provenance(self) -> None:
        allocation, plan, nodes = self._allocation, self._plan, self._allocation.agents.nodes
        used = [
            self._setting.values.fill(s.container.image) for s in plan.steps if s.container and allocation.contained(s)
        ]
        images = {image: allocation.images.known.get(image, {}) for image in used}
        versions: dict[str, Any] = {}
        for step in plan.steps:
            for name, version in allocation.versions.get(versions_key(step), {}).items():
                versions[name] = versions.get(name) or version
        self.state.provenance = {
            "nodes": list(dict.fromkeys(node.name for node in nodes)),
            "architecture": ", ".join(sorted({node.arch for node in nodes})),
            "gpus": sorted({gpu for node in nodes for gpu in node.gpus}),
            "driver": ", ".join(sorted({node.driver for node in nodes} - {""})),
            "images": images,
            "versions": {name: version for name, version in versions.items() if version},
            "mismatches": mismatches(plan.identity, images, versions),
        }
        self._journal.changed()

    def _leave_teardown_with_agents(self) -> None:
        """No step can start once Slurm has ended the job, or we are killed, but the agents are already there."""
        for number, step in enumerate(self._plan.teardown):
            if not self._allocation.contained(step):
                task = command.build(step, self._allocation.seen_by(step, self._setting.values), False, False)
                chore = ["/bin/sh", "-c", task.script], task.carriers
                self._allocation.agents.at_exit(step.nodes, f"teardown-{number:04}", [chore])

    def _judge(self, failure: Failure | None) -> None:
        """Set the status as soon as it is known to be bad, in case there is no later."""
        if status := self._ending.status():
            self.state.status, failure = status, self._ending.explanation(status, self._journal.state.waiting_for)
        elif failure:
            self.state.status = "failed"
        self.state.failure = failure.record() if failure else None

    async def _hand_on(self, following: Plan) -> set[str]:
        assert self._deployment
        well = [p.step.name for p in self._allocation.processes if not p.trouble.is_set() and p.facts["ready"]]
        well += [step.name for step in self._plan.steps if not step.service]
        kept = packing.handed_on(self._plan, following, set(well) - self._deployment.lost)
        calls = [call for step in self._plan.steps if step.name in kept for call in step.reset]
        if self.state.disruptions or not all(await asyncio.gather(*map(self._reset, calls))):
            return set()
        return kept

    async def _reset(self, call: Call) -> bool:
        url = self._setting.values.fill(call.url)
        try:
            status, _ = await probes.request(url, self._setting.values.fill_json(call.body))
            problem = f"answers {status}" if status >= 300 else ""
        except probes.NoAnswer as error:
            problem = str(error)
        if problem:
            say(f"cannot empty the caches, so everything restarts: {url}: {problem}")
        return not problem

    async def _stop(self, kept: set[str]) -> None:
        allocation = self._allocation
        await allocation.stop([p for p in allocation.processes if p.step.name not in kept], allocation.job.stop_grace_s)
        if self._inquiries:
            await asyncio.wait(self._inquiries, timeout=2)
        if kept or not self._deployment or self._ending.by_slurm():
            return
        for number, step in enumerate(self._plan.teardown):
            try:
                await preflight.check(allocation, [step], self._setting.values)
                await allocation.run_task(step, self._setting)
            except (Failure, OSError) as failure:
                say(f"teardown failed: {failure}")
            allocation.agents.at_exit(step.nodes, f"teardown-{number:04}", [])

    def _mark_spoilt(self) -> list[int]:
        """state.json has the marks already. This is for whoever copies a result away from it."""
        spoilt = []
        with contextlib.suppress(OSError):
            for path, result in OldPoint(self._folder.path).results().items() if self.state.disruptions else ():
                if final_status(result, self.state.disruptions) == DISRUPTED:
                    spoilt.append(result["max_concurrency"])
                    error = "a worker was lost or restarted"
                    write_json(path, {**result, "status": DISRUPTED, "error": error})
        return spoilt

    def _conclude(self, failure: Failure | None) -> None:
        state = self.state
        spoilt = self._mark_spoilt()
        if state.status != "running":
            self._judge(failure)  # a step may have died of Slurm's signal a moment before we got ours
        elif spoilt:
            error = f"was lost or restarted, which spoilt concurrency {some(list(map(str, sorted(spoilt))))}"
            state.status = "failed"
            state.failure = Failure(error, "resume the run to measure again", state.disruptions[0]["step"]).record()
        else:
            state.status = "ok"
        state.ended, state.waiting_for = time.time(), ""
        if not self._journal.try_to_save():
            state.status = "failed"
        for mismatch in state.provenance.get("mismatches", ()):
            say(f"warning: {mismatch}")
        cause = f": {Failure(**state.failure)}" if state.failure else ""
        say(f"{self._plan.name}: {state.status} after {state.ended - state.started:.1f} s{cause}")

"""A job's nodes and what runs on them. It starts and stops steps; points decide which, and when."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from srtslurm.rundir import tokens
from srtslurm.rundir.files import read_json
from srtslurm.rundir.layout import JobDir, PointDir, RunDir
from srtslurm.rundir.steps import Job, Plan, Step
from srtslurm.runtime import agent, command, containers, ports
from srtslurm.runtime.failure import Failure, say, some
from srtslurm.runtime.images import Images
from srtslurm.runtime.launchers import Local, Slurm
from srtslurm.runtime.named import Named
from srtslurm.runtime.nodes import Agents
from srtslurm.runtime.output import redactor
from srtslurm.runtime.process import Process
from srtslurm.runtime.values import Values

_KILL_S = 5


@dataclass(frozen=True)
class Setting:
    """What a point gives each of its launches."""

    plan: Plan
    values: Values
    logs: Path
    listener: Callable[[Process, str, Any], None]


class Allocation:
    def __init__(self, job: Job, folder: JobDir) -> None:
        self.job, self.folder, self.run = job, folder, RunDir(folder.path.parent.parent)
        self.launcher = Local() if job.launcher == "local" else Slurm(job)
        self.runtime = containers.RUNTIMES[job.container_runtime](job.container_args)
        self.agents = Agents(self.launcher, sum(job.nodes))
        self.images = Images(self.runtime, self.run.images, self.agents)
        self.key = os.urandom(6).hex()
        self.scratch = f"{self.launcher.temporary}/srtslurm-{self.key}"
        self.processes: list[Process] = []  # until they have been stopped, even if they have exited
        self.versions: dict[str, dict[str, Any]] = {}  # by what was asked, of which image
        self._tokens = list(tokens.PATTERN.finditer(folder.spec.read_text(encoding="utf-8")))
        self._secrets = self._read_secrets()
        self.redact = redactor(self._secrets.values())
        self._ports: dict[int, int] = {}
        self._leases = contextlib.ExitStack()
        self._launches = itertools.count()
        self._named = Named(self.key, self.agents)
        self._deployments = 0

    def _read_secrets(self) -> dict[str, str]:
        stored = read_json(self.folder.secrets) if self.folder.secrets.exists() else {}
        inherited = {m[0]: os.environ[m[2]] for m in self._tokens if m[1] == "env" and m[2] in os.environ}
        return {**{tokens.secret(name): value for name, value in stored.items()}, **inherited}

    async def prepare(self, kept: Iterable[Step]) -> None:
        """For a point that takes these steps over. What others left on the nodes must not reach it."""
        if not self.agents.nodes:
            await self._open()
        await self._named.discard(kept, lambda name: self.runtime.removal(name, self.scratch))
        self._deployments += not self.processes
        running = {versions_key(process.step) for process in self.processes}
        self.versions = {key: found for key, found in self.versions.items() if key in running}

    async def _open(self) -> None:
        if not self.launcher.job_id:
            raise Failure("this job is for Slurm, but is not in an allocation", "submit it, or use --local")
        if self.launcher.local:
            self._ports = await ports.relocate((int(m[2]) for m in self._tokens if m[1] == "port"), self._leases)
        await self.agents.start(self.run.zipapp, self.key, self.scratch, self.job.interface)
        say("nodes: " + some(list(dict.fromkeys(f"{node.name} ({node.ip})" for node in self.agents.nodes)), 4))

    async def close(self) -> None:
        await self.stop(self.processes, 0)
        await self.agents.close()
        self._leases.close()

    def values(self, point: PointDir) -> Values:
        fixed = {
            tokens.LOGS: point.logs,
            tokens.FILES: point.logs / "files",
            tokens.SCRATCH: f"{self.scratch}/{self._deployments}",
            tokens.POINT: point.path,
            tokens.JOB_ID: self.launcher.job_id,
            tokens.ANY_ADDRESS: self.launcher.any_address,
            tokens.ZIPAPP: self.run.zipapp,
        }
        texts = {token: str(value) for token, value in fixed.items()}
        return Values(self.agents.nodes, texts, self._ports, self.job.pythons, self._secrets)

    def contained(self, step: Step) -> bool:
        return bool(step.container and self.runtime.program)

    def seen_by(self, step: Step, values: Values) -> Values:
        return values.for_step(step, self.contained(step))

    async def launch(self, step: Step, setting: Setting) -> Process:
        owner, values = f"{self.key}/{next(self._launches)}/", self.seen_by(step, setting.values)
        container = step.container
        if not (container and self.contained(step)):
            inner = command.build(step, values, self.launcher.local, self._asks_versions(step))
            launch = containers.Launch(inner.script)
            return self._start(step, setting, owner, launch, {**self.launcher.env, **inner.carriers})

        image, name = setting.values.fill(container.image), self._named.name(step)
        await self.images.fetch(image, step.nodes[0], lambda task: self.run_task(task, setting))
        installs = self._named.installs(step, setting.plan)
        if name:
            self.agents.at_exit(step.nodes, name, [(self.runtime.removal(name, self.scratch), {})])

        async def start(installed: bool) -> Process:
            request = containers.Request(
                command=command.build(step, values, self.launcher.local, self._asks_versions(step)),
                image=self.images.file(image, step.nodes[0]),
                mounts=[containers.plain(mount, self.scratch) for mount in setting.values.mounts(container)],
                devices=container.devices,
                name=name,
                installs=installs,
                installed=installed,
                nvidia=values.nodes[step.nodes[0]].nvidia and not container.devices,
                owner=owner,
                scratch=self.scratch,
            )
            launch = self.runtime.launch(request)
            env = {k: v for k, v in self.launcher.env.items() if k not in containers.HOST_ONLY}
            return self._start(step, setting, owner, launch, {**env, **request.command.carriers, **launch.env})

        return await self._named.in_turn(step, installs, start)

    def _asks_versions(self, step: Step) -> bool:
        key = versions_key(step)
        asked = key in self.versions or any(versions_key(process.step) == key for process in self.processes)
        return bool(step.versions) and not asked

    def _start(
        self, step: Step, setting: Setting, owner: str, launch: containers.Launch, env: dict[str, str]
    ) -> Process:
        values = setting.values
        for chore, argv in launch.at_exit.items():
            self.agents.at_exit(step.nodes, chore, [(argv, {})])
        placed = replace(step, srun_options={name: values.fill(text) for name, text in step.srun_options.items()})
        shell = ["/bin/sh", "-c", command.watched(launch.script, owner)]
        argv = self.launcher.wrap(placed, values.nodes, launch.options, shell)
        process = Process(step, values.nodes[step.nodes[0]].name, owner, setting.logs / f"{step.name}.log", self.redact)
        process.listener, process.after = setting.listener, launch.after
        process.sweep = lambda: self.agents.tell("sweep", dict.fromkeys(step.nodes, owner))
        process.start(argv, {**env, agent.OWNER: owner} if self.launcher.local else env)
        self.processes.append(process)
        self._tell_groups()
        return process

    def _tell_groups(self) -> None:
        """So that the agent can end them if we are killed. Under Slurm the job's end does that."""
        if self.launcher.local:
            self.agents.tell("groups", {0: [process.pid for process in self.processes if process.code is None]})

    async def run_task(self, step: Step, setting: Setting) -> None:
        """Run a task that nothing else waits for by name."""
        process = await self.launch(step, setting)
        try:
            await asyncio.wait_for(process.trouble.wait(), step.timeout_s)
            if failure := process.failure():
                raise failure
        except asyncio.TimeoutError:
            late = f"did not finish within {step.timeout_s:g} s"
            raise Failure(late, f"see logs/{step.name}.log", step.name, process.node) from None
        finally:
            await self.stop([process], 0)

    async def stop(self, processes: Iterable[Process], grace_s: float) -> None:
        """All at once: politely, then by force."""
        stopping = [process for process in processes if process in self.processes]
        if grace_s and (running := _running(stopping)):
            asking = asyncio.ensure_future(self.launcher.terminate(running))
            await asyncio.wait([asking, *(process.exited for process in running)], timeout=grace_s)
            if stubborn := _running(stopping):
                say(f"killing {some([process.step.name for process in stubborn])}: no exit within {grace_s:g} s")
        if running := _running(stopping):
            for process in running:
                self.launcher.kill(process)
            await asyncio.wait([process.exited for process in running], timeout=_KILL_S)
        for process in stopping:
            # A leader's children may outlive it, and srun may hang on a node that has died.
            if process.code is None or self.launcher.local:
                agent.kill_group(process.pid)
        self.processes = [process for process in self.processes if process not in stopping]
        self._tell_groups()
        await self._clear_up(stopping)

    async def _clear_up(self, stopped: list[Process]) -> None:
        if self.launcher.local:
            agent.kill_owned([process.owner for process in stopped])
        removals = [dict.fromkeys(p.step.nodes, p.after) for p in stopped if p.after and p.code != 0]
        await asyncio.gather(*(self.agents.ask("run", removal) for removal in removals), return_exceptions=True)


def _running(processes: list[Process]) -> list[Process]:
    return [process for process in processes if process.code is None]


def versions_key(step: Step) -> str:
    return repr((step.container and (step.container.image, step.container.name), step.versions))

"""A job's nodes and what runs on them. It starts and stops steps; attempts decide which, and when."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from srtslurm.cache.store import LIMIT_VARIABLE
from srtslurm.rundir import ledger, tokens
from srtslurm.rundir.layout import JobDir, PointDir, RunDir
from srtslurm.rundir.steps import Container, Job, Plan, Step
from srtslurm.runtime import agent, command, containers, ports, scripts
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.guard import RunGuard
from srtslurm.runtime.images import Images
from srtslurm.runtime.job_secrets import JobSecrets
from srtslurm.runtime.joblog import abridge, log
from srtslurm.runtime.launchers import Launcher, LocalLauncher, SlurmLauncher
from srtslurm.runtime.named import NamedContainers
from srtslurm.runtime.nodes import Agents
from srtslurm.runtime.process import Listener, Process
from srtslurm.runtime.values import Values
from srtslurm.runtime.waiting import race

_KILL_S = 5
_CONTROLLER_S = 3
_DRAIN_S = 600


@dataclass(frozen=True)
class LaunchContext:
    """What a point gives each of its launches."""

    plan: Plan
    values: Values
    point: PointDir
    listener: Listener


class Allocation:
    def __init__(self, job: Job, folder: JobDir) -> None:
        self.job = job
        self.folder = folder
        self.run = RunDir(folder.path.parent.parent)
        self.guard = RunGuard(self.run)
        self.launcher: Launcher = LocalLauncher() if job.launcher == "local" else SlurmLauncher(job)
        self.launcher.env.pop(ledger.TOKEN_VARIABLE, None)  # a step may submit runs of its own
        self.agents = Agents(self.launcher, sum(job.nodes))
        self.key = os.urandom(6).hex()
        self.scratch = f"{self.launcher.temporary}/srtslurm-{self.key}"
        self.cache_dir = Path(job.cache_dir) if job.cache_dir else self.run.cache
        self.runtime = containers.runtime_for(job)
        if self.runtime:
            self.images = Images(self.runtime, self.cache_dir, self.agents, job)
            self._named = NamedContainers(self.runtime, self.agents, self.key, self.scratch)
        self.processes: list[Process] = []  # until they have been stopped, even if they have exited
        self.versions: dict[str, dict[str, str | None]] = {}  # by versions_key
        self._zipapp = self.run.path / job.zipapp
        self._secrets = JobSecrets(job, folder)
        self.masker = self._secrets.masker
        self._ports: dict[int, int] = {}
        self._leases = contextlib.ExitStack()
        self._launches = itertools.count()
        self._deployments = 0

    async def prepare(self, kept: Iterable[Step]) -> None:
        """Get ready for a point that takes these steps over. What others left on the nodes must not reach it."""
        if not self.agents.nodes:
            await self._open()
        if self.runtime:
            await self._named.discard(kept)
        if not self.processes:
            self._deployments += 1
        running = {versions_key(process.step) for process in self.processes}
        self.versions = {key: found for key, found in self.versions.items() if key in running}

    async def _open(self) -> None:
        if not self.launcher.job_id:
            raise Failure("this job is for Slurm, but is not in an allocation", "submit it, or use --local")
        if self.launcher.local:
            self._ports = await ports.relocate(tokens.port_numbers(self.job), self._leases)
        self._secrets.save_generated()
        await self.agents.start(self._zipapp, self.key, self.scratch, self.job.interface)
        self.agents.arrange(self.job)
        log("nodes: " + abridge(list(dict.fromkeys(f"{node.name} ({node.ip})" for node in self.agents.nodes)), 4))

    async def close(self) -> None:
        await self.stop(self.processes, 0)
        await self.agents.close()
        self._leases.close()

    def values(self, point: PointDir) -> Values:
        fixed = {
            tokens.LOGS: point.logs,
            tokens.FILES: point.files,
            tokens.SCRATCH: f"{self.scratch}/{self._deployments}",
            tokens.POINT: point.path,
            tokens.CACHE: self.cache_dir,
            tokens.HOST_PYTHON: sys.executable,
            tokens.JOB_ID: self.launcher.job_id,
            tokens.ANY_ADDRESS: self.launcher.any_address,
            tokens.ZIPAPP: self._zipapp,
            **self.job.pins,
        }
        texts = {token: str(value) for token, value in fixed.items()}
        return Values(self.agents.nodes, texts, self._ports, self.job.pythons, self._secrets.by_token)

    def contained(self, step: Step) -> bool:
        return bool(step.container and self.runtime)

    def seen_by(self, step: Step, values: Values) -> Values:
        return values.for_step(step, self.contained(step))

    async def launch(self, step: Step, context: LaunchContext) -> Process:
        owner = f"{self.key}/{next(self._launches)}/"
        if step.container and self.runtime:
            return await self._launch_contained(step, step.container, context, owner)
        inner = self._command(step, context)
        env = self.launcher.env | inner.variables
        return self._start(step, context, owner, containers.Launch(inner.script), env, None)

    async def _launch_contained(self, step: Step, container: Container, context: LaunchContext, owner: str) -> Process:
        image = context.values.fill(container.image)
        node = step.nodes[0]
        await self.images.fetch(image, node, lambda task: self.run_task(task, context))
        installs = self._named.installs(step, context.plan)

        async def start(installed: bool) -> Process:
            assert self.runtime
            inner = self._command(step, context)
            spec = containers.ContainerSpec(
                script=inner.script,
                env=inner.variables,
                image=self.images.file(image, node),
                mounts=[containers.linked(mount, self.scratch) for mount in context.values.mounts(container)],
                devices=container.devices,
                name=self._named.name(step),
                installs=installs,
                installed=installed,
                nvidia=self.agents.nodes[node].nvidia and not container.devices,
                owner=owner,
                scratch=self.scratch,
                node_count=len(step.nodes),
                mpi=bool(step.mpi),
            )
            launch = self.runtime.launch(spec)
            inherited = {name: value for name, value in self.launcher.env.items() if name not in containers.HOST_ONLY}
            return self._start(step, context, owner, launch, inherited | inner.variables | launch.env, spec)

        return await self._named.in_turn(step, installs, start)

    def _command(self, step: Step, context: LaunchContext) -> command.Command:
        """Only the first step in each container is asked for its versions."""
        key = versions_key(step)
        asked = key in self.versions or any(versions_key(process.step) == key for process in self.processes)
        values = self.seen_by(step, context.values)
        if step.cache_entry:
            step = replace(step, env={**step.env, LIMIT_VARIABLE: str(self.job.cache_limit_bytes)})
        return command.build(step, values, self.launcher.local, ask_versions=bool(step.versions) and not asked)

    def _start(
        self,
        step: Step,
        context: LaunchContext,
        owner: str,
        launch: containers.Launch,
        env: dict[str, str],
        spec: containers.ContainerSpec | None,
    ) -> Process:
        self.guard.require_intact()
        values = context.values
        for name, cleanup in launch.at_exit.items():
            self.agents.at_exit(step.nodes, name, cleanup)
        placed = values.fill_srun_options(step)
        shell = command.watched(launch.script, owner, forward_term=not self.launcher.local)
        argv = self.launcher.wrap(placed, values.nodes, launch.options, shell)
        process = Process(
            step, values.nodes[step.nodes[0]].name, owner, context.point.logs, self.masker, context.listener
        )
        process.logs_seen_at = self.seen_by(step, values).fill(tokens.LOGS)
        where = scripts.Surroundings(self.launcher, values, self.folder, self.runtime, spec)
        process.log.write_heading(scripts.save(step, where, context.point, self.masker))
        process.removal = launch.on_abort
        process.kill_strays = lambda: self.agents.kill(step.nodes, owner)
        if self.launcher.local:
            env = {**env, agent.OWNER: owner}
        process.start(argv, env)
        self.processes.append(process)
        context.listener.process_launched(process)
        self._tell_agent_of_groups()
        return process

    def _tell_agent_of_groups(self) -> None:
        """It then ends them if we are killed. Under Slurm the job's end does that."""
        if self.launcher.local:
            self.agents.watch_groups([process.pid for process in _running(self.processes)])

    async def run_task(self, step: Step, context: LaunchContext) -> None:
        """Run a task that nothing else waits for by name."""
        process = await self.launch(step, context)
        try:
            await asyncio.wait_for(process.trouble.wait(), step.timeout_s)
            if failure := process.failure():
                raise failure
            process.mark_ready()
        except asyncio.TimeoutError:
            late = f"did not finish within {step.timeout_s:g} s"
            raise Failure(late, f"see logs/{step.name}.log", step.name, process.node) from None
        finally:
            await self.stop([process], 0)

    async def stop(self, processes: Iterable[Process], grace_s: float) -> None:
        """Stop these all at once: politely, then by force."""
        stopping = [process for process in processes if process in self.processes]
        if grace_s:
            await asyncio.gather(*(_drain(process) for process in _running(stopping) if process.step.drained))
        if grace_s and (running := _running(stopping)):
            asking = asyncio.ensure_future(self._terminate(running))
            await asyncio.wait([process.exited for process in running], timeout=grace_s)
            asking.cancel()
            if stubborn := _running(stopping):
                log(f"killing {abridge([process.step.name for process in stubborn])}: no exit within {grace_s:g} s")
        if running := _running(stopping):
            for process in running:
                self.launcher.kill(process)
                process.kill_strays()  # srun can kill nothing while Slurm's controller is away
            await asyncio.wait([process.exited for process in running], timeout=_KILL_S)
        for process in stopping:
            # A leader's children may outlive it, and srun may hang on a node that has died.
            if process.code is None or self.launcher.local:
                agent.kill_group(process.pid)
        self.processes = [process for process in self.processes if process not in stopping]
        self._tell_agent_of_groups()
        await self._clear_up(stopping)

    async def _terminate(self, processes: list[Process]) -> None:
        """Slurm passes the signal on, or the agents do if its controller is not answering."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.launcher.terminate(processes), _CONTROLLER_S)
            return
        for process in _running(processes):
            self.agents.terminate(process.step.nodes, process.owner)

    async def _clear_up(self, stopped: list[Process]) -> None:
        if self.launcher.local:
            agent.kill_owned([process.owner for process in stopped])
        aborted = [process for process in stopped if process.removal and process.code != 0]
        removals = [self.agents.run(dict.fromkeys(process.step.nodes, process.removal)) for process in aborted]
        await asyncio.gather(*removals, return_exceptions=True)


async def _drain(process: Process) -> None:
    """Let a step save what a signal would lose, such as a profiler's report."""
    process.send_line()
    await race(process.log.drained.wait(), process.trouble.wait(), asyncio.sleep(_DRAIN_S))


def _running(processes: list[Process]) -> list[Process]:
    return [process for process in processes if process.code is None]


def versions_key(step: Step) -> str:
    """Steps with the same key would all give the same versions."""
    return repr((step.container and (step.container.image, step.container.name), step.versions))

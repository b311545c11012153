"""Named containers: made once on a node, changed only by installs, and removed before they could go stale."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from srtslurm.rundir.steps import Plan, Step
from srtslurm.runtime.containers import ContainerRuntime, Podman, Pyxis, short_hash
from srtslurm.runtime.nodes import Agents
from srtslurm.runtime.packing import ancestors
from srtslurm.runtime.process import Process


class _Instance(NamedTuple):
    """A named container on one machine."""

    name: str
    agent: int


@dataclass(frozen=True)
class _Creator:
    """The last install in an instance, or else its first launch."""

    process: Process
    installs: bool

    async def wait(self) -> None:
        """Wait until other launches can start from what it has made."""
        if self.installs:
            await self.process.trouble.wait()
        else:
            await self.process.started.wait()


class NamedContainers:
    def __init__(self, runtime: ContainerRuntime, agents: Agents, key: str, scratch: str) -> None:
        self._runtime = runtime
        self._agents = agents
        self._key = key
        self._scratch = scratch
        self._creators: dict[_Instance, _Creator] = {}
        self._locks: dict[_Instance, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._preparation: asyncio.Future[None] | None = None

    def name(self, step: Step) -> str:
        """The name of a step's container on the nodes, or nothing if it shares with no other step."""
        if not (step.container and step.container.name):
            return ""
        return f"srtslurm-{self._key}-{short_hash((step.container.name, step.container.image))}"

    def installs(self, step: Step, plan: Plan) -> bool:
        """Whether later steps are to start from the file system that this one leaves."""
        name = self.name(step)
        if not name or step.service or step.role != "setup":
            return False
        return any(self.name(other) == name and step in ancestors(other, plan) for other in plan.steps)

    async def in_turn(self, step: Step, installs: bool, start: Callable[[bool], Awaitable[Process]]) -> Process:
        """Start a step once it is safe: two launches must not both create a container, nor one see half an install.

        `start` is told whether there is an install to start from.
        """
        instances = self._instances(step)
        if instances or len(step.nodes) > 1 or isinstance(self._runtime, Podman):
            self._preparation = self._preparation or asyncio.ensure_future(self._prepare())
            await asyncio.shield(self._preparation)
        if not instances:
            return await start(False)
        name = self.name(step)
        self._agents.at_exit(step.nodes, name, self._runtime.remove_command(name, self._scratch))
        if isinstance(self._runtime, Pyxis) and self._runtime.shared_folder and not installs:
            instances = [_Instance(name, step.nodes[0])]  # the only one that it uses
        async with contextlib.AsyncExitStack() as held:
            for instance in instances:
                await held.enter_async_context(self._locks[instance])
                if instance in self._creators:
                    await self._creators[instance].wait()
            process = await start(all(map(self._has_install, instances)))
            for instance in instances:
                if installs or instance not in self._creators:
                    self._creators[instance] = _Creator(process, installs)
            return process

    async def discard(self, kept: Iterable[Step]) -> None:
        """Remove all containers but those steps', so that what one point installed reaches no other."""
        stale = self._creators.keys() - {instance for step in kept for instance in self._instances(step)}
        for name in {instance.name for instance in stale}:
            remove = self._runtime.remove_command(name, self._scratch)
            await self._agents.run({instance.agent: remove for instance in stale if instance.name == name})
        for instance in stale:
            del self._creators[instance]

    async def _prepare(self) -> None:
        """Do what the runtime needs once in a job."""
        nodes = range(len(self._agents.nodes))
        if isinstance(self._runtime, Podman):
            await self._agents.run({node: list(self._runtime.first_command) for node in nodes})
        elif isinstance(self._runtime, Pyxis) and len(nodes) > 1:
            await self._check_folder(self._runtime)

    async def _check_folder(self, pyxis: Pyxis) -> None:
        """Find out whether one node sees the containers that pyxis makes on another. Their names must then differ."""
        mark = f"srtslurm-{self._key}"
        await self._agents.run({0: pyxis.mark_command(mark, self._scratch)})
        listing = await self._agents.run({1: pyxis.list_command()})
        await self._agents.run({0: pyxis.unmark_command(mark)})
        pyxis.shared_folder = mark in listing[1].split()

    def _instances(self, step: Step) -> list[_Instance]:
        """The instances that a step uses, in the order in which every launch takes their locks."""
        name = self.name(step)
        if not name:
            return []
        return sorted({_Instance(name, self._agents.launcher.agent_of(node)) for node in step.nodes})

    def _has_install(self, instance: _Instance) -> bool:
        return instance in self._creators and self._creators[instance].installs

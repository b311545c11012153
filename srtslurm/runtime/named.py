"""Named containers: made once on a node, changed only by installs, and removed before they could go stale."""

from __future__ import annotations

import asyncio
import collections
from collections.abc import Awaitable, Callable, Iterable

from srtslurm.rundir.steps import Plan, Step
from srtslurm.runtime.containers import short_hash
from srtslurm.runtime.nodes import Agents
from srtslurm.runtime.packing import ancestors
from srtslurm.runtime.process import Process

Place = tuple[str, int]  # a container's name, and the agent of its node


class Named:
    def __init__(self, key: str, agents: Agents) -> None:
        self._key, self._agents = key, agents
        self._makers: dict[Place, tuple[Process, bool]] = {}  # the last install, or else the first launch
        self._turns: dict[Place, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    def name(self, step: Step) -> str:
        if not (step.container and step.container.name):
            return ""
        return f"srtslurm-{self._key}-{short_hash((step.container.name, step.container.image))}"

    def installs(self, step: Step, plan: Plan) -> bool:
        """Whether later steps are to start from the file system that this one leaves."""
        name = self.name(step)
        if not name or step.service or step.role != "setup":
            return False
        return any(self.name(other) == name and step in ancestors(other, plan) for other in plan.steps)

    def _places(self, step: Step) -> list[Place]:
        name = self.name(step)
        return sorted({(name, self._agents.launcher.agent_of(node)) for node in step.nodes}) if name else []

    async def in_turn(self, step: Step, installs: bool, start: Callable[[bool], Awaitable[Process]]) -> Process:
        """Two launches must not both create a container, nor one start from half an install.

        `start` is told whether there is an install to start from.
        """
        places, held = self._places(step), []
        try:
            for place in places:
                await self._turns[place].acquire()
                held.append(place)
                if place in self._makers:
                    maker, installing = self._makers[place]
                    await (maker.trouble if installing else maker.started).wait()
            makers = [self._makers.get(place) for place in places]
            process = await start(bool(makers) and all(maker and maker[1] for maker in makers))
            self._makers.update({p: (process, installs) for p in places if installs or p not in self._makers})
            return process
        finally:
            for place in held:
                self._turns[place].release()

    async def discard(self, kept: Iterable[Step], removal: Callable[[str], list[str]]) -> None:
        """So that what one point installed reaches no other, and no install runs twice in one container."""
        stale = self._makers.keys() - {place for step in kept for place in self._places(step)}
        for name in {name for name, _ in stale}:
            await self._agents.ask("run", {node: removal(name) for other, node in stale if other == name})
        self._makers = {place: maker for place, maker in self._makers.items() if place not in stale}

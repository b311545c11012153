"""The supervisor's side of the agents: one launch finds every node, and later questions cost no srun."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from srtslurm.runtime import agent
from srtslurm.runtime.failure import Failure, say, some
from srtslurm.runtime.launchers import Local, Node, Slurm

_ANSWER_S = 300  # a site's prolog may run ahead of the first step
_CLEAN_UP_S = 60
_LAST_WORDS_S = 2  # srun may report an end before it relays what the task printed, or the other nodes answered
_AGENT_ENDED = re.compile(rb"srun: error: \S+: tasks? ")


class Agents:
    def __init__(self, launcher: Local | Slurm, count: int) -> None:
        self.launcher = launcher
        self.nodes: list[Node] = []
        self.messages = ""  # what srun and the agents had to say, apart from answers
        self._count = count
        self._children: list[asyncio.subprocess.Process] = []
        self._readers: list[asyncio.Task[None]] = []
        self._answers: dict[int, dict[int, Any]] = {}
        self._news = asyncio.Event()
        self._numbers = itertools.count(1)
        self._gone = False

    async def start(self, zipapp: Path, key: str, scratch: str, interface: str) -> None:
        command = [sys.executable, "-I", "-S", str(zipapp), "runtime.agent", key, scratch, interface]
        pipe = subprocess.PIPE
        for argv in self.launcher.agents(command):
            child = await asyncio.create_subprocess_exec(
                *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=self.launcher.env, start_new_session=True, limit=2**24
            )
            self._children.append(child)
            self._readers.append(asyncio.create_task(self._read(child)))
        indices = [self.launcher.agent_of(node) for node in range(self._count)]
        answers = await self._collect(0, indices)
        for facts in answers.values():
            if "error" in facts:
                raise Failure(facts["error"], "set network_interface in srtslurm.yaml", node=facts["name"])
        self.nodes = [Node(**answers[index]) for index in indices]

    async def _read(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdout and child.stderr
        await asyncio.gather(self._read_answers(child.stdout), self._read_messages(child.stderr))
        self._give_up()

    async def _read_answers(self, stream: asyncio.StreamReader) -> None:
        async for line in stream:
            # A site's task prolog may print here too, so only marked lines count.
            if answer := line.partition(agent.REPLY.encode())[2]:
                number, index, value = json.loads(answer)
                self._answers.setdefault(number, {})[index] = value
                self._news.set()

    async def _read_messages(self, stream: asyncio.StreamReader) -> None:
        async for line in stream:
            self.messages += line.decode(errors="replace")
            say(line.decode(errors="replace").rstrip())
            if _AGENT_ENDED.match(line):  # srun itself goes on for as long as any other agent does
                asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._give_up)

    async def _collect(self, number: int, indices: Iterable[int]) -> dict[int, Any]:
        answers, wanted = self._answers.setdefault(number, {}), set(indices)
        deadline = asyncio.get_running_loop().call_later(_ANSWER_S, self._give_up)
        try:
            while wanted - answers.keys() and not self._gone:
                self._news.clear()
                await self._news.wait()
        finally:
            deadline.cancel()
        if silent := sorted(wanted - answers.keys()):
            names = some([self.nodes[index].name if self.nodes else f"node {index}" for index in silent])
            # What a node said itself is the cause; srun only knows that it ended.
            lines = sorted(self.messages.splitlines(), key=lambda line: not line.startswith("srun: "))
            last = " ".join(lines[-2:]) or f"nothing within {_ANSWER_S} s"
            fix = f"check that the nodes are up, and can run {sys.executable} and read the run's folder"
            raise Failure(f"no answer from {names}: {last}", fix)
        return self._answers.pop(number)

    def _give_up(self) -> None:
        self._gone = True
        self._news.set()

    def tell(self, verb: str, by_node: dict[int, Any]) -> int:
        number = next(self._numbers)
        details = {self.launcher.agent_of(node): value for node, value in by_node.items()}
        for child in self._children:
            if child.stdin and not child.stdin.is_closing():
                child.stdin.write(json.dumps([number, verb, details]).encode() + b"\n")
        return number

    async def ask(self, verb: str, by_node: dict[int, Any]) -> dict[int, Any]:
        answers = await self._collect(self.tell(verb, by_node), map(self.launcher.agent_of, by_node))
        return {node: answers[self.launcher.agent_of(node)] for node in by_node}

    def at_exit(self, nodes: Iterable[int], name: str, commands: list[tuple[list[str], dict[str, str]]]) -> None:
        """Have commands run as the job ends, however it does: in order of name, and replacing any of that name."""
        self.tell("chores", {node: {name: commands} for node in nodes})

    async def close(self) -> None:
        for child in self._children:
            assert child.stdin
            child.stdin.close()
        if self._readers:
            await asyncio.wait(self._readers, timeout=_CLEAN_UP_S)
            await asyncio.wait([asyncio.ensure_future(child.wait()) for child in self._children], timeout=1)

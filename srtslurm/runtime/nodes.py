"""The supervisor's side of the agents: one launch finds every node, and later questions cost no srun."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srtslurm.rundir import records
from srtslurm.rundir.steps import Job
from srtslurm.runtime import agent, blocks
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import abridge, log
from srtslurm.runtime.launchers import Launcher, Node, job_components, slurm_ending

_ANSWER_S = 300  # a site's prolog may run ahead of the first step
_CLEAN_UP_S = 60
_LAST_WORDS_S = 2  # srun may report an end before it relays what the task printed, or the other nodes answered
_AGENT_ENDED = re.compile(rb"srun: error: \S+: tasks? ")


@dataclass
class Needs:
    """What steps need of a node: the arguments of `agent.check`."""

    address: str  # that the ports are to be free on
    ports: list[int] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)  # to be free of other processes
    folders: list[str] = field(default_factory=list)  # to be made
    links: dict[str, str] = field(default_factory=dict)  # to be made: each link's path, to its target
    paths: list[str] = field(default_factory=list)  # to exist already
    programs: dict[str, str | None] = field(default_factory=dict)  # each name, to the PATH to look in

    def include(self, other: Needs) -> None:
        self.ports += [port for port in other.ports if port not in self.ports]
        self.gpus += [gpu for gpu in other.gpus if gpu not in self.gpus]
        self.folders += [folder for folder in other.folders if folder not in self.folders]
        self.paths += [path for path in other.paths if path not in self.paths]
        self.links.update(other.links)
        self.programs.update(other.programs)


@dataclass(frozen=True)
class Unmet:
    """The needs that a node does not meet."""

    ports: list[int]
    gpus: list[str]  # a sentence about each holder
    paths: list[str]
    programs: list[str]


class Agents:
    """The agents on a job's nodes. Nodes are indices into the allocation; under --local, they all share one agent."""

    def __init__(self, launcher: Launcher, count: int) -> None:
        self.launcher = launcher
        self.nodes: list[Node] = []
        self.messages = ""  # what srun and the agents had to say, apart from answers
        self.on_cancel: Callable[[], None] = lambda: None  # called when Slurm says that it is ending the agents
        self._count = count
        self._agent_ids = list(range(count))  # each node's place in Slurm's order, which is what its agent goes by
        self._children: list[asyncio.subprocess.Process] = []
        self._readers: list[asyncio.Task[None]] = []
        self._answers: dict[int, dict[int, Any]] = {}  # by the request's number, then by agent
        self._news = asyncio.Event()
        self._numbers = itertools.count(1)  # the agents' first words are the answer to 0
        self._gone = False

    async def start(self, zipapp: Path, key: str, scratch: str, interface: str) -> None:
        """Start the agents, and fill `nodes` in from what they say."""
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
        for description in answers.values():
            if "error" in description:
                fix = "set network_interface in srtslurm.yaml"
                raise Failure(description["error"], fix, node=description["name"])
        self.nodes = [records.decode(Node, answers[index]) for index in indices]

    def arrange(self, job: Job) -> None:
        """Renumber the nodes, if that keeps more workers within one block. Call it before any request."""
        groups = blocks.node_groups(job.plans)
        names = [node.block for node in self.nodes]
        self._agent_ids = [node for part in job_components(job) for node in blocks.arrange(part, groups, names)]
        self.nodes = [self.nodes[node] for node in self._agent_ids]

    async def check(self, needs: Mapping[int, Needs]) -> dict[int, Unmet]:
        answers = await self._ask("check", {node: vars(each) for node, each in needs.items()})
        return {node: records.decode(Unmet, answer) for node, answer in answers.items()}

    async def run(self, commands: Mapping[int, list[str]]) -> dict[int, str]:
        """Run a short command on each of these nodes. Returns what each printed, or nothing where it failed."""
        return await self._ask("run", commands)

    async def compiling(self, nodes: Iterable[int]) -> bool:
        """Whether one of the job's steps is running a compiler on any of these nodes."""
        answers = await self._ask("compiling", dict.fromkeys(nodes, True))
        return any(answers.values())

    def terminate(self, nodes: Iterable[int], owner: str) -> None:
        """Send SIGTERM to one launch's command on these nodes. It takes no answer from Slurm's controller."""
        self._send("terminate", dict.fromkeys(nodes, owner))

    def kill(self, nodes: Iterable[int], owner: str) -> None:
        """Kill all that one launch has started on these nodes."""
        self._send("kill", dict.fromkeys(nodes, owner))

    def watch_groups(self, leaders: list[int]) -> None:
        """Name the process groups that a local job's agent is to kill if the supervisor dies."""
        self._send("watch_groups", {0: leaders})

    def at_exit(self, nodes: Iterable[int], name: str, argv: list[str], env: dict[str, str] | None = None) -> None:
        """Have a command run as the job ends, however it does. Commands run in order of name; a name has only one."""
        self._send("at_exit", dict.fromkeys(nodes, (name, argv, env or {})))

    def cancel_at_exit(self, nodes: Iterable[int], name: str) -> None:
        self._send("cancel_at_exit", dict.fromkeys(nodes, name))

    async def close(self) -> None:
        for child in self._children:
            assert child.stdin
            child.stdin.close()
        if self._readers:
            _, unfinished = await asyncio.wait(self._readers, timeout=_CLEAN_UP_S)
            if unfinished:
                log(f"the nodes have not finished cleaning up within {_CLEAN_UP_S} s; ending the job anyway")

    def _send(self, verb: str, by_node: Mapping[int, object]) -> int:
        """Send a request to every agent, each of which picks out its own part. Returns the request's number."""
        number = next(self._numbers)
        by_agent = {self._agent_id(node): details for node, details in by_node.items()}
        line = json.dumps([number, verb, by_agent]).encode() + b"\n"
        for child in self._children:
            if child.stdin and not child.stdin.is_closing():
                child.stdin.write(line)
        return number

    async def _ask(self, verb: str, by_node: Mapping[int, object]) -> dict[int, Any]:
        answers = await self._collect(self._send(verb, by_node), map(self._agent_id, by_node))
        return {node: answers[self._agent_id(node)] for node in by_node}

    def _agent_id(self, node: int) -> int:
        return self.launcher.agent_of(self._agent_ids[node])

    async def _collect(self, number: int, agents: Iterable[int]) -> dict[int, Any]:
        answers = self._answers.setdefault(number, {})
        awaited = set(agents)
        deadline = asyncio.get_running_loop().call_later(_ANSWER_S, self._give_up)
        try:
            while awaited - answers.keys() and not self._gone:
                self._news.clear()
                await self._news.wait()
        finally:
            deadline.cancel()
        if silent := awaited - answers.keys():
            raise self._no_answer(sorted(silent))
        return self._answers.pop(number)

    def _no_answer(self, silent: list[int]) -> Failure:
        known = {agent_id: node.name for agent_id, node in zip(self._agent_ids, self.nodes)}
        names = [known.get(agent_id, f"node {agent_id}") for agent_id in silent]
        # What a node said itself is the cause; srun only knows that it ended.
        lines = sorted(self.messages.splitlines(), key=lambda line: not line.startswith("srun: "))
        cause = " ".join(lines[-2:]) or f"nothing within {_ANSWER_S} s"
        fix = f"check that the nodes are up, and can run {sys.executable} and read the run's folder"
        return Failure(f"no answer from {abridge(names)}: {cause}", fix)

    def _give_up(self) -> None:
        self._gone = True
        self._news.set()

    async def _read(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdout and child.stderr
        await asyncio.gather(self._read_answers(child.stdout), self._read_messages(child.stderr))
        self._give_up()

    async def _read_answers(self, stream: asyncio.StreamReader) -> None:
        parts: dict[bytes, list[bytes]] = {}  # of each agent's unfinished answer
        async for line in stream:
            _, marked, reply = line.rstrip(b"\n").partition(agent.REPLY.encode())
            if not marked:  # a site's task prolog may print here too
                continue
            index, _, part = reply.partition(b":")
            if part:
                parts.setdefault(index, []).append(part)
                continue
            number, answer = json.loads(b"".join(parts.pop(index)))
            self._answers.setdefault(number, {})[int(index)] = answer
            self._news.set()

    async def _read_messages(self, stream: asyncio.StreamReader) -> None:
        async for line in stream:
            text = line.decode(errors="replace")
            self.messages += text
            log(text.rstrip())
            if slurm_ending(text):
                self.on_cancel()
            if _AGENT_ENDED.match(line):  # srun itself goes on for as long as any other agent does
                asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._give_up)

"""The two ways to start a command on a job's nodes: through srun, or as a child on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Union

from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Job, Step
from srtslurm.runtime import agent

# srun reads dozens of variables as options, and a job submitted from inside another inherits that one's. Only those
# that say which job and cluster this is, and the site's choice of network and MPI, are passed on.
_SLURM_VARIABLE = re.compile(r"_?SLURM|SRUN_|PYXIS_|PMI_|PMIX_(?!MCA)")
_STILL_TRUE = re.compile(
    r"SLURM_(CONF|JOB|HET_|CLUSTER_NAME|WORKING_CLUSTER|NODELIST|NODE_ALIASES|TASKS_PER_NODE|SUBMIT_|RESTART_COUNT"
    r"|JWT|NETWORK|MPI_TYPE|PMIX_|TMPDIR)"
)
# In a launch's options, these stand for a node's name. pyxis takes one container name for all nodes of an srun.
EACH_NODE = "%EACH%"  # each node gets an srun of its own
FIRST_NODE = "%FIRST%"  # the first node has to have started a command with these options before the others do
# slurmstepd's own words as it ends a step. They are all that tells these apart while the job is still completing.
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+))?")
_ENDINGS = {
    "TIME": Status.TIMEOUT,
    "PREEMPTION": Status.PREEMPTED,
    "JOB REQUEUE": Status.PREEMPTED,
    "NODE": Status.NODE_FAIL,
}


@dataclass(frozen=True)
class Node:
    """A node, as its agent describes it."""

    name: str
    ip: str
    nic: str
    arch: str
    gpus: list[str]
    driver: str
    nvidia: bool
    masks: dict[str, list[str]]  # the GPUs that the job was given, by the variable that lists them
    block: str = ""  # see blocks.py


class Handle(Protocol):
    """What it takes to signal a launch."""

    step: Step
    pid: int
    step_id: str


class LocalLauncher:
    """Starts every step as a child on this machine, whichever nodes its plan gives it."""

    local = True
    any_address = "127.0.0.1"

    def __init__(self) -> None:
        self.job_id = os.environ.get("SRTSLURM_JOB_ID", str(os.getpid()))
        self.temporary = tempfile.gettempdir()
        self.env = dict(os.environ)

    def agents(self, command: list[str]) -> list[list[str]]:
        return [[*command, "local"]]

    def agent_of(self, node: int) -> int:
        return 0

    def wrap(self, step: Step, nodes: Sequence[Node], options: list[str], command: list[str]) -> list[str]:
        return command

    async def terminate(self, handles: Sequence[Handle]) -> None:
        for handle in handles:
            agent.kill_group(handle.pid, signal.SIGTERM)

    def kill(self, handle: Handle) -> None:
        agent.kill_group(handle.pid)


class SlurmLauncher:
    """Starts each step with srun, inside the job's allocation."""

    local = False
    any_address = "0.0.0.0"

    def __init__(self, job: Job) -> None:
        self.job_id = os.environ.get("SLURM_JOB_ID", "")
        self.temporary = os.environ.get("SLURM_TMPDIR", "/tmp")
        self.env = {name: value for name, value in os.environ.items() if _reaches_srun(name, job)}
        self._components = job_components(job)

    def agents(self, command: list[str]) -> list[list[str]]:
        """The commands that start an agent on every node. Each is told the index of its component's first node."""
        commands = []
        for group, component in enumerate(self._components):
            options = self._options(group, len(component), 1, {"mpi": "none", "job-name": "agent"})
            commands.append(["srun", *options, *command, str(component[0])])
        return commands

    def agent_of(self, node: int) -> int:
        return node

    def wrap(self, step: Step, nodes: Sequence[Node], options: list[str], command: list[str]) -> list[str]:
        """The command that runs `command` on a step's nodes, with more options for srun."""

        def srun(indices: Sequence[int], argv: list[str]) -> list[str]:
            name = nodes[indices[0]].name
            filled = [option.replace(EACH_NODE, name).replace(FIRST_NODE, name) for option in options]
            return self._srun(replace(step, nodes=tuple(indices)), nodes, filled, argv)

        if len(step.nodes) > 1 and any(EACH_NODE in option for option in options):
            return _side_by_side([srun([index], command) for index in step.nodes])
        parts = [[index for index in step.nodes if index in component] for component in self._components]
        if sum(map(bool, parts)) > 1 and any(option.startswith("--container-name") for option in options):
            # pyxis 0.24 refuses a second name, even an equal one, in the next component of an srun.
            steps = [replace(step, nodes=tuple(part)) for part in parts if part]
            return _side_by_side([self.wrap(each, nodes, options, command) for each in steps])
        whole = srun(step.nodes, command)
        if len(step.nodes) > 1 and any(FIRST_NODE in option for option in options):
            first = srun(step.nodes[:1], ["/bin/sh", "-c", "true"])
            return ["/bin/sh", "-c", f'{shlex.join(first)} </dev/null && exec "$@"', "sh", *whole]
        return whole

    def _srun(self, step: Step, nodes: Sequence[Node], options: list[str], command: list[str]) -> list[str]:
        wanted = {"job-name": step.name, "kill-on-bad-exit": "1", "cpu-bind": "none"}
        if step.mpi:
            wanted["mpi"] = step.mpi
        wanted.update({name.lstrip("-"): value for name, value in step.srun_options.items()})
        words: list[str] = []
        for group, component in enumerate(self._components):
            names = [nodes[index].name for index in step.nodes if index in component]
            if not names:
                continue
            if words:
                words.append(":")
            words += self._options(group, len(names), step.tasks_per_node, {**wanted, "nodelist": ",".join(names)})
            words += [*options, *command]
        return ["srun", *words]

    def _options(self, group: int, nodes: int, tasks_per_node: int, more: dict[str, str]) -> list[str]:
        # With no count of CPUs, GPUs or memory, an overlapping step has all that the job has on its nodes.
        options = {
            "overlap": "",
            "export": "ALL",
            "nodes": str(nodes),
            "ntasks": str(nodes * tasks_per_node),
            "ntasks-per-node": str(tasks_per_node),
        }
        if len(self._components) > 1:
            options["het-group"] = str(group)
        options.update(more)
        return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]

    async def terminate(self, handles: Sequence[Handle]) -> None:
        # srun turns SIGTERM into SIGKILL, so signal the step instead. One that has no id yet has nothing to save.
        ids = []
        for handle in handles:
            if handle.step_id:
                ids += self._step_ids(handle)
            else:
                self.kill(handle)
        if not ids:
            return
        env = {name: value for name, value in self.env.items() if not name.startswith("SCANCEL_")}
        scancel = await asyncio.create_subprocess_exec(
            "scancel", "--signal=TERM", *ids, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        await scancel.wait()

    def _step_ids(self, handle: Handle) -> list[str]:
        """Each component of a heterogeneous job has its own id, though a step's environment gives the first's."""
        ids = []
        for group, component in enumerate(self._components):
            if any(node in component for node in handle.step.nodes):
                job_id = self.env.get(f"SLURM_JOB_ID_HET_GROUP_{group}", self.job_id)
                ids.append(f"{job_id}.{handle.step_id}")
        return ids

    def kill(self, handle: Handle) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(handle.pid, signal.SIGTERM)


Launcher = Union[LocalLauncher, SlurmLauncher]


def job_components(job: Job) -> list[range]:
    """The nodes of each component. Only a heterogeneous job has several."""
    components = []
    first = 0
    for count in job.nodes:
        components.append(range(first, first + count))
        first += count
    return components


def _side_by_side(commands: list[list[str]]) -> list[str]:
    """One command that runs these at once, and fails if any does."""
    lines = ["trap 'kill $pids' TERM", "pids= code=0"]
    lines += [f'eval "${{{number}}} &"; pids="$pids $!"' for number in range(1, len(commands) + 1)]
    lines += ["for pid in $pids; do wait $pid || code=$?; done", "exit $code"]
    # Each is an argument of its own, as one argument cannot be longer than 128 kB.
    return ["/bin/sh", "-c", "\n".join(lines), "sh", *map(shlex.join, commands)]


def _reaches_srun(variable: str, job: Job) -> bool:
    if not _SLURM_VARIABLE.match(variable):
        return True
    if "HET_" in variable and len(job.nodes) == 1:
        return False
    return bool(_STILL_TRUE.match(variable))


def slurm_ending(text: str) -> Status | None:
    """The status that Slurm's messages call for, or None if they do not say that it ended the job."""
    # Where the site sets KillOnBadExit, one task's failure cancels its step in the same words.
    reasons = [reason for reason in _CANCELLED.findall(text) if not reason.startswith("TASK FAILURE")]
    for words, status in _ENDINGS.items():
        if any(reason.startswith(words) for reason in reasons):
            return status
    return Status.CANCELLED if reasons else None

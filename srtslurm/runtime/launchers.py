"""The two ways to start a command on a job's nodes: through srun, or as a child on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from srtslurm.rundir.steps import Job, Step
from srtslurm.runtime import agent

# srun reads dozens of variables as options, and a job submitted from inside another inherits that one's. Only those
# that say which job and cluster this is, and the site's choice of network and MPI, are passed on.
_SLURM_VARIABLE = re.compile(r"_?SLURM|SRUN_|PYXIS_|PMI_|PMIX_(?!MCA)")
_STILL_TRUE = re.compile(
    r"SLURM_(CONF|JOB|HET_|CLUSTER_NAME|WORKING_CLUSTER|NODELIST|NODE_ALIASES|TASKS_PER_NODE|SUBMIT_|RESTART_COUNT"
    r"|JWT|NETWORK|MPI_TYPE|PMIX_|TMPDIR)"
)
# slurmstepd's own words as it ends a step. They are all that tells these apart while the job is still completing.
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+))?")
_ENDINGS = {"TIME": "timeout", "PREEMPTION": "preempted", "JOB REQUEUE": "preempted", "NODE": "node_fail"}


@dataclass(frozen=True)
class Node:
    name: str
    ip: str
    nic: str
    arch: str
    gpus: list[str]
    driver: str
    nvidia: bool
    masks: dict[str, list[str]]  # the GPUs that the job was given, by the variable that lists them


class Handle(Protocol):
    """What it takes to signal a launch."""

    step: Step
    pid: int
    step_id: str


class Local:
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


class Slurm:
    local = False
    any_address = "0.0.0.0"

    def __init__(self, job: Job) -> None:
        self.job_id = os.environ.get("SLURM_JOB_ID", "")
        self.temporary = os.environ.get("SLURM_TMPDIR", "/tmp")
        self.env = {k: v for k, v in os.environ.items() if _STILL_TRUE.match(k) or not _SLURM_VARIABLE.match(k)}
        if len(job.nodes) == 1:
            self.env = {k: v for k, v in self.env.items() if not (k.startswith("SLURM_") and "HET_" in k)}
        self._components = [range(sum(job.nodes[:i]), sum(job.nodes[: i + 1])) for i in range(len(job.nodes))]

    def agents(self, command: list[str]) -> list[list[str]]:
        return [
            ["srun", *self._options(group, len(part), 1, {"mpi": "none", "job-name": "agent"}), *command, str(part[0])]
            for group, part in enumerate(self._components)
        ]

    def agent_of(self, node: int) -> int:
        return node

    def wrap(self, step: Step, nodes: Sequence[Node], options: list[str], command: list[str]) -> list[str]:
        wanted = {"job-name": step.name, "kill-on-bad-exit": "1", "cpu-bind": "none"}
        if step.mpi:
            wanted["mpi"] = step.mpi
        wanted.update({name.lstrip("-"): value for name, value in step.srun_options.items()})
        words = []
        for group, part in enumerate(self._components):
            if names := [nodes[index].name for index in step.nodes if index in part]:
                placed = {**wanted, "nodelist": ",".join(names)}
                words += [":", *self._options(group, len(names), step.tasks_per_node, placed), *options, *command]
        return ["srun", *words[1:]]

    def _options(self, group: int, nodes: int, tasks_per_node: int, more: dict[str, str]) -> list[str]:
        # With no count of CPUs, GPUs or memory, an overlapping step has all that the job has on its nodes.
        options = {"overlap": "", "export": "ALL", "nodes": str(nodes)}
        options.update({"ntasks": str(nodes * tasks_per_node), "ntasks-per-node": str(tasks_per_node)})
        if len(self._components) > 1:
            options["het-group"] = str(group)
        return [f"--{name}={value}" if value else f"--{name}" for name, value in {**options, **more}.items()]

    async def terminate(self, handles: Sequence[Handle]) -> None:
        # srun turns SIGTERM into SIGKILL, so signal the step instead. One that has no id yet has nothing to save.
        for handle in handles:
            if not handle.step_id:
                self.kill(handle)
        if ids := [name for handle in handles if handle.step_id for name in self._ids(handle)]:
            env = {name: value for name, value in self.env.items() if not name.startswith("SCANCEL_")}
            scancel = await asyncio.create_subprocess_exec(
                "scancel", "--signal=TERM", *ids, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            await scancel.wait()

    def _ids(self, handle: Handle) -> list[str]:
        """Each component of a heterogeneous job has its own id, though a step's environment gives the first's."""
        groups = [group for group, part in enumerate(self._components) if set(part) & set(handle.step.nodes)]
        return [f"{self.env.get(f'SLURM_JOB_ID_HET_GROUP_{group}', self.job_id)}.{handle.step_id}" for group in groups]

    def kill(self, handle: Handle) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(handle.pid, signal.SIGTERM)


def slurm_ending(text: str) -> str:
    """The status that Slurm's messages call for, or nothing if they do not say that it ended the job."""
    reasons = _CANCELLED.findall(text)
    named = (status for start, status in _ENDINGS.items() if any(reason.startswith(start) for reason in reasons))
    return next(named, "cancelled" if reasons else "")

"""Looks on the nodes for what would make steps fail, before any of them has spent minutes loading."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Step
from srtslurm.runtime import command, containers
from srtslurm.runtime.allocation import Allocation
from srtslurm.runtime.containers import ContainerRuntime
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import log
from srtslurm.runtime.nodes import Needs, Unmet
from srtslurm.runtime.values import Values, setup_advice

# How long the memory of an earlier job is waited for. AMD's driver can take a quarter of an hour to clear it.
NVIDIA_DRAIN_S = 30
AMD_DRAIN_S = 900


async def check(allocation: Allocation, steps: Sequence[Step], values: Values) -> None:
    """Make the folders and links that these steps need, and raise Failure for the first thing that one would lack."""
    each: list[tuple[Step, int, Needs]] = []
    by_agent: dict[int, Needs] = {}
    for step in steps:
        if not step.argv:
            continue
        for node in step.nodes:
            agent = allocation.launcher.agent_of(node)
            needs = _needs(allocation, step, node, values)
            each.append((step, agent, needs))
            by_agent.setdefault(agent, Needs(needs.address)).include(needs)

    unmet = await allocation.agents.check(by_agent)
    for step, agent, needs in each:
        if problem := _problem(allocation, step, agent, needs, unmet[agent]):
            error, fix = problem
            raise Failure(error, fix, step.name, values.nodes[agent].name)
    for agent, needs in by_agent.items():
        if unmet[agent].gpus:
            step = next(step for step, other, own in each if other == agent and own.gpus)
            await _wait_for_gpus(allocation, step, agent, needs)


async def _wait_for_gpus(allocation: Allocation, step: Step, index: int, needs: Needs) -> None:
    node = allocation.agents.nodes[index]
    patience_s = NVIDIA_DRAIN_S if node.nvidia else AMD_DRAIN_S
    deadline = time.monotonic() + patience_s
    log(f"{node.name}: waiting up to {patience_s} s for an earlier job's GPU memory to be freed")
    only_gpus = {index: Needs(needs.address, gpus=needs.gpus)}
    while holders := (await allocation.agents.check(only_gpus))[index].gpus:
        if time.monotonic() > deadline:
            fix = "an earlier job left it behind: exclude the node, and tell its administrators"
            raise Failure(holders[0], fix, step.name, node.name)
        await asyncio.sleep(1)


def _needs(allocation: Allocation, step: Step, node: int, values: Values) -> Needs:
    needs = Needs(allocation.launcher.any_address)
    needs.ports = [int(values.fill(port)) for port in step.ports]
    needs.folders.append(values.fixed[tokens.SCRATCH])

    if step.container:
        # One machine may well be shared with a desktop, and a simulated worker needs no GPU at all.
        gpus_are_ours = any(process.step.gpus for process in allocation.processes)
        if not (allocation.launcher.local or gpus_are_ours):
            mask = "CUDA_VISIBLE_DEVICES" if values.nodes[node].nvidia else "ROCR_VISIBLE_DEVICES"
            needs.gpus = command.given_gpus(values.nodes[node], mask, list(map(str, step.gpus)))
        # A folder that is named after the job cannot exist yet.
        per_job = tuple(text for text in step.container.mounts if tokens.JOB_ID in text)
        to_make = {mount.source for mount in values.own_mounts(per_job)}
        for mount in values.mounts(step.container):
            if mount.source in to_make or mount.source.startswith(
                (allocation.scratch, f"{values.fixed[tokens.POINT]}/")
            ):
                needs.folders.append(mount.source)
            elif mount.source != "tmpfs":
                needs.paths.append(mount.source)

    if step.container and allocation.runtime:
        _add_container(needs, allocation, allocation.runtime, step, step.container, values)
    elif not step.preamble:  # which might put the program on the PATH
        seen = allocation.seen_by(step, values)
        needs.programs[seen.fill(step.argv[0])] = command.environment(step, seen).get("PATH")
    return needs


def _add_container(
    needs: Needs, allocation: Allocation, runtime: ContainerRuntime, step: Step, container: Container, values: Values
) -> None:
    if step.tasks_per_node > 1 and not (allocation.launcher.local or runtime.runs_mpi):
        error = f"srun cannot start MPI ranks inside {runtime.program}"
        raise Failure(error, "use pyxis or apptainer for this engine", step.name)
    for mount in values.mounts(container):
        link = containers.linked(mount, allocation.scratch)
        if link != mount:
            needs.links[link.source] = mount.source
    image = values.fill(container.image)
    if containers.is_path(image):
        needs.paths.append(image)
    # pyxis finds enroot by itself; we need it only to import.
    if not (isinstance(runtime, containers.Pyxis) and containers.is_path(image)):
        needs.programs[runtime.program] = None


def _problem(allocation: Allocation, step: Step, node: int, needs: Needs, unmet: Unmet) -> tuple[str, str] | None:
    """The first of a step's needs that the node does not meet, and its fix."""
    for program in unmet.programs:
        if program in needs.programs:
            return f"the program {program} is not on this node", _program_fix(allocation, step, node)
    for path in unmet.paths:
        if path in needs.paths:
            fix = "correct the model, image or mount, or put it on shared storage"
            return f"{path} does not exist on this node", fix
        if path in needs.folders:
            return f"{path} cannot be made on this node", "choose a folder that you may write to, or free some space"
    for port in unmet.ports:
        if port in needs.ports:
            fix = f"stop what holds it (`ss -ltnp sport = {port}`), or exclude the node"
            return f"port {port} is already in use", fix
    return None


def _program_fix(allocation: Allocation, step: Step, node: int) -> str:
    if allocation.contained(step):
        return "set container_runtime in srtslurm.yaml to one that the nodes have"
    if step.argv[0] == tokens.PYTHON:
        return setup_advice(allocation.agents.nodes[node])
    return "install it on the compute nodes, or give its path under `binaries` in srtslurm.yaml"

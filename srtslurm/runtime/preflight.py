"""Looks on the nodes for what would make steps fail, before any of them has spent minutes loading."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Step
from srtslurm.runtime import command, containers
from srtslurm.runtime.allocation import Allocation
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.values import Values, setup_advice


@dataclass
class _Needs:
    """The arguments of `agent.check`."""

    address: str
    ports: list[int] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)
    programs: dict[str, str | None] = field(default_factory=dict)  # to the PATH to look in


async def check(allocation: Allocation, steps: Sequence[Step], values: Values) -> None:
    by_node: dict[int, list[tuple[Step, _Needs]]] = {}
    for step in steps:
        for node in step.nodes if step.argv else ():
            needs = _needs(allocation, step, node, values)
            by_node.setdefault(allocation.launcher.agent_of(node), []).append((step, needs))
    answers = await allocation.agents.ask("check", {node: _merge(pairs) for node, pairs in by_node.items()})
    for node, pairs in by_node.items():
        for step, needs in pairs:
            if problem := _problem(allocation, step, node, needs, answers[node]):
                raise Failure(*problem, step.name, values.nodes[node].name)


def _needs(allocation: Allocation, step: Step, node: int, values: Values) -> _Needs:
    needs = _Needs(allocation.launcher.any_address, [int(values.fill(port)) for port in step.ports])
    # One machine may well be shared with a desktop, and a simulated worker needs no GPU at all.
    if step.container and not allocation.launcher.local and not any(p.step.gpus for p in allocation.processes):
        needs.gpus = command.given_gpus(values.nodes[node], "CUDA_VISIBLE_DEVICES", list(map(str, step.gpus)))
    needs.folders.append(values.fixed[tokens.SCRATCH])
    for mount in values.mounts(step.container) if step.container else ():
        if mount.source.startswith((allocation.scratch, f"{values.fixed[tokens.POINT]}/")):
            needs.folders.append(mount.source)
        elif mount.source != "tmpfs":
            needs.paths.append(mount.source)
        if allocation.contained(step) and (plain := containers.plain(mount, allocation.scratch)) != mount:
            needs.links[plain.source] = mount.source
    if step.container and allocation.contained(step):
        if containers.is_path(image := values.fill(step.container.image)):
            needs.paths.append(image)
        if step.tasks_per_node > 1 and not (allocation.launcher.local or allocation.runtime.joins_slurm):
            error = f"srun cannot start MPI ranks inside {allocation.runtime.program}"
            raise Failure(error, "use pyxis or apptainer for this engine", step.name)
        # pyxis finds enroot by itself; we need it only to import.
        if not (allocation.job.container_runtime == "pyxis" and containers.is_path(image)):
            needs.programs[allocation.runtime.program] = None
    elif not step.preamble:
        seen = allocation.seen_by(step, values)
        needs.programs[seen.fill(step.argv[0])] = command.environment(step, seen).get("PATH")
    return needs


def _merge(pairs: list[tuple[Step, _Needs]]) -> dict[str, Any]:
    merged = asdict(pairs[0][1])
    for _, needs in pairs[1:]:
        for name, value in vars(needs).items():
            if isinstance(value, list):
                merged[name] = list(dict.fromkeys(merged[name] + value))
            elif isinstance(value, dict):
                merged[name].update(value)
    return merged


def _problem(
    allocation: Allocation, step: Step, node: int, needs: _Needs, answer: dict[str, Any]
) -> tuple[str, str] | None:
    for program in needs.programs.keys() & answer["programs"]:
        if allocation.contained(step):
            fix = "set container_runtime in srtslurm.yaml to one that the nodes have"
        elif step.argv[0] == tokens.PYTHON:
            fix = setup_advice(allocation.agents.nodes[node])
        else:
            fix = "install it on the compute nodes, or give its path under `binaries` in srtslurm.yaml"
        return f"the program {program} is not on this node", fix
    for path in filter(needs.paths.__contains__, answer["paths"]):
        return f"{path} does not exist on this node", "correct the model, image or mount, or put it on shared storage"
    for port in filter(needs.ports.__contains__, answer["ports"]):
        return f"port {port} is already in use", f"stop what holds it (`ss -ltnp sport = {port}`), or exclude the node"
    if needs.gpus and answer["gpus"]:
        return answer["gpus"][0], "an earlier job left it behind: exclude the node, and tell its administrators"
    return None

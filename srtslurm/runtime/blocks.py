"""Keeps each worker within one block of nodes. On NVL72 systems a block is a rack, whose GPUs share NVLink."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from srtslurm.rundir.steps import Plan
from srtslurm.runtime.launchers import Node


def wide_workers(plan: Plan) -> dict[str, frozenset[int]]:
    """The nodes of each worker that has several, by the worker's name."""
    nodes: dict[str, set[int]] = collections.defaultdict(set)
    for step in plan.steps:
        if step.worker is not None and step.service:
            nodes[f"{step.role}-{step.worker}"].update(step.nodes)
    return {name: frozenset(own) for name, own in nodes.items() if len(own) > 1}


def node_groups(plans: Iterable[Plan]) -> list[frozenset[int]]:
    """The sets of nodes that should each lie in one block for all of these plans. No two overlap."""
    groups: list[frozenset[int]] = []
    for plan in plans:
        for nodes in wide_workers(plan).values():
            overlapping = [group for group in groups if group & nodes]
            groups = [group for group in groups if not group & nodes]
            groups.append(nodes.union(*overlapping))
    return groups


def fit(groups: Iterable[frozenset[int]], room: Sequence[int]) -> dict[frozenset[int], int]:
    """Give groups the index of a block with room for them, the largest first. Those that find none are left out."""
    left = list(room)
    placed = {}
    for group in sorted(groups, key=lambda group: (-len(group), min(group))):
        for block, free in enumerate(left):
            if free >= len(group):
                placed[group] = block
                left[block] -= len(group)
                break
    return placed


def arrange(nodes: range, groups: Sequence[frozenset[int]], blocks: Sequence[str]) -> list[int]:
    """Choose which of Slurm's nodes plays each of a plan's. `blocks` names the block of every node, in Slurm's order.

    Slurm's order stands unless it would split a group.
    """
    own = [group for group in groups if all(node in nodes for node in group)]
    if all(len({blocks[node] for node in group}) == 1 for group in own):
        return list(nodes)
    free = [[node for node in nodes if blocks[node] == name] for name in dict.fromkeys(blocks[node] for node in nodes)]
    chosen = {}
    for group, block in fit(own, [len(members) for members in free]).items():
        for node in sorted(group):
            chosen[node] = free[block].pop(0)
    rest = iter([node for members in free for node in members])
    return [chosen[node] if node in chosen else next(rest) for node in nodes]


def names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted({node.block for node in nodes if node.block}))


def split_workers(plan: Plan, nodes: Sequence[Node]) -> tuple[str, ...]:
    """A sentence about each worker that runs in more than one block."""
    sentences = []
    for worker, indices in wide_workers(plan).items():
        blocks = names(nodes[index] for index in indices)
        if len(blocks) > 1:
            sentences.append(f"{worker} spans the blocks {' and '.join(blocks)}, so its GPUs do not all share NVLink")
    return tuple(sentences)

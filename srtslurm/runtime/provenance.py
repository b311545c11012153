"""Gathers what a point really ran on."""

from __future__ import annotations

from srtslurm.rundir.state import ImageFacts, Provenance
from srtslurm.rundir.steps import Plan
from srtslurm.runtime import blocks
from srtslurm.runtime.allocation import Allocation, versions_key
from srtslurm.runtime.images import mismatches
from srtslurm.runtime.values import Values


def provenance_of(allocation: Allocation, plan: Plan, values: Values) -> Provenance:
    images = {}
    versions: dict[str, str | None] = {}
    for step in plan.steps:
        if step.container and allocation.contained(step):
            image = values.fill(step.container.image)
            images[image] = allocation.images.known.get(image, ImageFacts())
        for name, version in allocation.versions.get(versions_key(step), {}).items():
            versions[name] = versions.get(name) or version
    nodes = allocation.agents.nodes
    return Provenance(
        nodes=tuple(dict.fromkeys(node.name for node in nodes)),
        blocks=blocks.names(nodes),
        architecture=", ".join(sorted({node.arch for node in nodes})),
        gpus=tuple(sorted({gpu for node in nodes for gpu in node.gpus})),
        driver=", ".join(sorted({node.driver for node in nodes if node.driver})),
        images=images,
        versions={name: version for name, version in versions.items() if version},
        mismatches=mismatches(plan.identity, images, versions) + blocks.split_workers(plan, nodes),
    )

"""Which steps one plan can hand on to the next."""

from __future__ import annotations

import re
from collections.abc import Collection

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Plan, Step

# A running step cannot be pointed at the next point's folder, and must not write into this one's.
_OWN_FOLDER = re.compile(rf"{tokens.LOGS}|{tokens.POINT}|(?<![\w.>/-])/logs\b")


def ancestors(step: Step, plan: Plan) -> list[Step]:
    """All that a step starts after, directly or not."""
    by_name = {other.name: other for other in plan.steps}
    found: dict[str, Step] = {}
    names = list(step.after)
    while names:
        if (name := names.pop()) not in found:
            found[name] = by_name[name]
            names += found[name].after
    return list(found.values())


def handed_on(plan: Plan, following: Plan, healthy: Collection[str]) -> set[str]:
    """The services that keep running, and the setup tasks behind them, which are not done again."""
    if plan.teardown != following.teardown:
        return set()
    earlier = {step.name: step for step in plan.steps if step.name in healthy}
    same_workers = plan.workers == following.workers

    def stays(step: Step) -> bool:
        if earlier.get(step.name) != step:
            return False
        if step.registry and not same_workers:
            return False  # etcd and NATS remember stopped workers for a while, and a ready check would count those
        if not step.service:
            return step.role in ("setup", "check")
        mounts = step.container.mounts if step.container else ()
        return not any(map(_OWN_FOLDER.search, (*step.argv, *step.env.values(), *step.files.values(), *mounts)))

    kept: set[str] = set()
    for service in (step for step in following.steps if step.service):
        peers = [step for step in following.steps if same_worker(step, service)]
        needed = [*peers, *(step for peer in peers for step in ancestors(peer, following))]
        if all(map(stays, needed)):
            kept.update(step.name for step in needed if step.service or step.role == "setup")
    return kept


def same_worker(one: Step, other: Step) -> bool:
    if one.worker is None or not (one.service and other.service):
        return one.name == other.name
    return (one.role, one.worker) == (other.role, other.worker)

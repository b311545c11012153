"""Keeps the names that users give their services apart from those of the plan's own steps.

A name is how steps wait for each other, and it names the log file. Until a plan is whole, the steps of a recipe's
service go by a draft name that no other step can have. Each then takes the service's own name, if that is free.
"""

from collections.abc import Sequence

from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Step

_MARK = ":"  # in no step's final name


def draft_name(service_index: int, name: str) -> str:
    return f"{service_index}{_MARK}{name}"


def with_final_names(steps: Sequence[Step], reserved: Sequence[Step] = ()) -> list[Step]:
    """Replaces draft names. A service whose name is taken, here or in `reserved`, gets `service-` before it."""
    drafts = [step.name for step in steps if _MARK in step.name]
    taken = {step.name for step in (*steps, *reserved)}
    if len(taken) < len(steps) + len(reserved):
        raise ValueError(f"two steps of a plan share a name: {sorted(step.name for step in steps)}")
    if not drafts:
        return list(steps)
    final = {}
    for draft in drafts:
        name = draft.partition(_MARK)[2]
        while name in taken:
            name = f"service-{name}"
        taken.add(name)
        final[draft] = name

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(final.get(name, name) for name in names)

    return [
        revised(step, name=final.get(step.name, step.name), after=renamed(step.after), go_after=renamed(step.go_after))
        for step in steps
    ]

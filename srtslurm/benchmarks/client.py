"""Steps for the benchmarks that srtslurm.evals carries out."""

import json
from dataclasses import replace
from typing import Any

from pydantic import BeforeValidator

from srtslurm.benchmarks.base import Target, host_safe
from srtslurm.evals.spec import Client
from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Step

# A list may also be written as one value, or as words with spaces or commas between them.
Listed = BeforeValidator(lambda v: str(v).replace(",", " ").split() if isinstance(v, str | int | float) else v)
_REPORTERS = {"evals.accuracy", "evals.verify"}


def common(kind: str, target: Target) -> dict[str, Any]:
    """The fields of evals.spec.Client."""
    return vars(Client(target.url, target.served_name, f"{tokens.LOGS}/{kind}", tokens.SCRATCH, target.simulated))


def seen_by_client(path: str, target: Target) -> str:
    return path if target.container else target.on_host(path)


def client_steps(kind: str, module: str, spec: Client, target: Target, *, on_host: bool = False) -> list[Step]:
    """Bring back what earlier attempts finished, prepare while the model loads, and run."""
    container = None if on_host or target.simulated else target.container
    argv = [
        "python3" if container else tokens.PYTHON,
        tokens.ZIPAPP,
        f"evals.{module}",
        f"{tokens.FILES}/{kind}.json",
    ]
    details = {
        "container": container,
        "env": host_safe(target.env) if on_host or target.simulated else target.env,
        "files": {f"{kind}.json": json.dumps(vars(spec))},
    }
    # A container does not see the earlier attempts, so this is a step of its own.
    restore = [tokens.PYTHON, tokens.ZIPAPP, "evals.restore", tokens.POINT, kind]
    return [
        target.task(f"{kind}-restore", restore, role="setup", after=target.prepared),
        target.task(f"{kind}-setup", [*argv, "setup"], role="setup", after=(f"{kind}-restore",), **details),
        target.task(kind, [*argv, "run"], after=(f"{kind}-setup", target.ready), **details),
    ]


def wait_for_setup(steps: list[Step]) -> list[Step]:
    """Takes all of a point's client steps. No install then disturbs a measurement, or ends the point during one."""
    setup = tuple(step.name for step in steps if step.role == "setup")

    def patient(step: Step) -> Step:
        others = tuple(name for name in setup if name not in step.after)
        return (
            replace(step, go_after=step.go_after + others)
            if step.go_after
            else replace(step, after=step.after + others)
        )

    return [patient(step) if step.role == "benchmark" else step for step in steps]


def defer_failures(steps: list[Step], target: Target) -> list[Step]:
    """Takes all of a point's client steps. An evaluation that fails lets later ones run, and then fails the point."""
    names = [step.name for step in steps if step.role == "benchmark" and _REPORTERS.intersection(step.argv)]
    if not names or names == [steps[-1].name]:
        return steps
    argv = [tokens.PYTHON, tokens.ZIPAPP, "evals.report", *(f"{tokens.LOGS}/{name}" for name in names)]
    verdict = target.task("evaluations", argv, after=(steps[-1].name,))
    return [*(replace(step, critical=False) if step.name in names else step for step in steps), verdict]

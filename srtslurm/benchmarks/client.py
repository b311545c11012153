"""Steps for the benchmarks that srtslurm.evals carries out."""

from dataclasses import replace
from typing import Any

from pydantic import BeforeValidator

from srtslurm.benchmarks.base import Target, host_safe
from srtslurm.evals.spec import Destination, Spec
from srtslurm.rundir import records, tokens
from srtslurm.rundir.steps import Step


def _words(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return str(value).replace(",", " ").split()
    return value


# A list may also be written as one value, or as words with spaces or commas between them.
Listed = BeforeValidator(_words)


def destination(target: Target) -> Destination:
    return Destination(target.url, target.served_name, target.output, tokens.SCRATCH, target.simulated)


def seen_by_client(path: str, target: Target) -> str:
    return path if target.container else target.on_host(path)


def client_steps(module: str, spec: Spec, target: Target, *, on_host: bool = False) -> list[Step]:
    """A step that prepares while the model loads, and one that sends the load."""
    container = target.container
    env = target.env
    if on_host or target.simulated:
        container = None
        env = host_safe(env)
    python = "python3" if container else tokens.PYTHON
    argv = [python, tokens.ZIPAPP, f"evals.{module}", f"{tokens.FILES}/{target.name}.json"]
    files = {f"{target.name}.json": records.encode(spec).decode()}
    setup = replace(target.setup(f"{target.name}-setup", [*argv, "setup"]), container=container, env=env, files=files)
    client = replace(target.client([*argv, "run"]), container=container, env=env, files=files)
    return [setup, replace(client, after=(setup.name,))]


def evaluation_steps(module: str, spec: Spec, target: Target, *, on_host: bool = False) -> list[Step]:
    """The steps of an evaluation. If it breaks off, later loads still run, and the point fails at its end."""
    setup, client = client_steps(module, spec, target, on_host=on_host)
    return [setup, replace(client, critical=False)]

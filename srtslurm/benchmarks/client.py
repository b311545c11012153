"""Steps for the benchmarks that srtslurm.evals carries out."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import BeforeValidator

from srtslurm.benchmarks.base import Target, host_safe
from srtslurm.cache.entries import digest
from srtslurm.evals.spec import Destination, Spec, Tool
from srtslurm.rundir import records, tokens
from srtslurm.rundir.steps import Call, Container, Step

EVAL_RESULTS = f"{tokens.LOGS}/eval_results"  # where InferenceX's pipeline looks
_RELEASE = re.compile(r"(?!.*\.(whl|gz|zip)$)\w[\w.,\[\]<>=!~* -]*")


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


def profile_calls(target: Target) -> list[Call]:
    return [Call(call["url"], call.get("body")) for call in target.before]


def tool(program: str, usual: tuple[str, ...], chosen: str | None, target: Target) -> tuple[Tool, list[Step]]:
    """A program for a client to run, and the step that puts it into the site's cache.

    A `chosen` package takes the place of the first of the usual ones.
    """
    packages = (chosen, *usual[1:]) if chosen else usual
    container = _with_cache(target.container)
    cache = tokens.CACHE_INSIDE if container else tokens.CACHE
    # A file or a repository can change under its name, so only releases are kept.
    if target.simulated or not all(map(_RELEASE.fullmatch, packages)):
        return Tool(program, packages, bool(chosen), cache), []
    if container:
        key = digest(packages, bool(chosen), target.architecture, container.image)
    else:
        key = digest(packages, bool(chosen), target.architecture, sys.implementation.cache_tag)
    entry = f"tools/{program}-{key}"
    ours = ["python3" if container else tokens.PYTHON, tokens.ZIPAPP]
    install = [*ours, "evals.tools", program, "exact" if chosen else "any", *packages]
    step = replace(
        target.setup(f"{target.name}-fetch", [*ours, "cache.fill", cache, entry, packages[0], *install]),
        container=replace(container, name="") if container else None,
        env=target.own_env if container else host_safe(target.own_env),
        after=(),
        cache_entry=entry,
    )
    return Tool(program, packages, bool(chosen), cache, entry), [step]


def _with_cache(container: Container | None) -> Container | None:
    if container is None:
        return None
    return replace(container, mounts=(*container.mounts, f"{tokens.CACHE}:{tokens.CACHE_INSIDE}"))


def client_steps(
    module: str, spec: Spec, target: Target, fetch: Sequence[Step] = (), *, on_host: bool = False
) -> list[Step]:
    """After any steps that fetch its tool, one that prepares while the model loads, and one that sends the load."""
    container = target.container
    env = target.env
    if on_host or target.simulated:
        container = None
        env = host_safe(env)
    python = "python3" if container else tokens.PYTHON
    argv = [python, tokens.ZIPAPP, f"evals.{module}", f"{tokens.FILES}/{target.name}.json"]
    files = {f"{target.name}.json": records.encode(spec).decode()}
    setup = replace(
        target.setup(f"{target.name}-setup", [*argv, "setup"]),
        container=_with_cache(container) if fetch else container,
        env=env,
        files=files,
        after=(*target.prepared, *(step.name for step in fetch)),
    )
    client = replace(target.client([*argv, "run"]), container=container, env=env, files=files, after=(setup.name,))
    return [*fetch, setup, client]


def evaluation_steps(
    module: str, spec: Spec, target: Target, fetch: Sequence[Step] = (), *, on_host: bool = False
) -> list[Step]:
    """The steps of an evaluation. If it breaks off, later loads still run, and the point fails at its end."""
    *setup, client = client_steps(module, spec, target, fetch, on_host=on_host)
    return [*setup, replace(client, critical=False)]

"""A standing server's API key: putting a gate before the server, and giving the key to its clients."""

import os
import secrets
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from srtslurm.engines.ports import BEHIND_GATE_PORT, PUBLIC_PORT
from srtslurm.errors import UserError
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir import tokens
from srtslurm.rundir.files import publish
from srtslurm.rundir.steps import API_KEY, Probe, Step

_PUBLIC = tokens.port(PUBLIC_PORT)
_INNER = tokens.port(BEHIND_GATE_PORT)
_LOOPBACK = "127.0.0.1"
_SECRET = "SERVER_API_KEY"


def key_file(run: Path) -> Path:
    return run / "api-key"


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


def store(run: Path, key: str) -> None:
    publish(key_file(run), key.encode(), 0o600)


def stored(run: Path) -> str:
    """The key of a run that serves. It is empty if there is none, or if it is another user's."""
    try:
        return os.fsdecode(key_file(run).read_bytes()).strip()
    except OSError:
        return ""


def recipe_key(point: PlannedPoint) -> str | None:
    """The key that a recipe sets for itself, as its plan writes it."""
    return next((step.env[API_KEY] for step in point.plan.steps if _generates(step) and API_KEY in step.env), None)


def behind_gate(point: PlannedPoint, key: str) -> PlannedPoint:
    """The point with its public endpoint on loopback, and in its place a gate that wants the recipe's key, or this."""
    value = recipe_key(point)
    if value is None:
        value = tokens.secret(_SECRET)
        point = replace(point, secrets=point.secrets | {_SECRET: key})
    steps = []
    for step in point.plan.steps:
        if _PUBLIC in step.ports:
            steps += [_on_loopback(step), _gate(step, value, _open_paths(point))]
        elif _generates(step) or step.role in ("benchmark", "service"):
            steps.append(replace(step, env={API_KEY: value} | step.env))
        else:
            steps.append(step)
    return replace(point, plan=replace(point.plan, steps=tuple(steps)))


def with_key(point: PlannedPoint, key: str) -> PlannedPoint:
    """A point that only sends load, with the server's key for each of its steps."""
    steps = tuple(replace(step, env=step.env | {API_KEY: tokens.secret(_SECRET)}) for step in point.plan.steps)
    return replace(point, plan=replace(point.plan, steps=steps), secrets=point.secrets | {_SECRET: key})


def _generates(step: Step) -> bool:
    return any(probe.kind == "generate" for probe in step.probes)


def _on_loopback(step: Step) -> Step:
    """Its probes still go to the public port, and so through the gate."""
    if not any(tokens.ANY_ADDRESS in text for text in (*step.argv, *step.files.values())):
        raise UserError(f"{step.name} cannot be put behind a key; add --no-key to serve without one")

    def moved(text: str) -> str:
        return text.replace(tokens.ANY_ADDRESS, _LOOPBACK).replace(_PUBLIC, _INNER)

    files = {name: moved(text) for name, text in step.files.items()}
    return replace(step, argv=tuple(map(moved, step.argv)), files=files, ports=tuple(map(moved, step.ports)))


def _gate(server: Step, key: str, open_paths: list[str]) -> Step:
    node = server.nodes[0]
    argv = [tokens.HOST_PYTHON, "-I", "-S", tokens.ZIPAPP, "runtime.gate"]
    argv += [f"--listen={tokens.ANY_ADDRESS}:{_PUBLIC}", f"--to={_LOOPBACK}:{_INNER}"]
    argv += [f"--open={path}" for path in open_paths]
    return Step(
        "api-key-gate",
        "proxy",
        tuple(argv),
        (node,),
        env={API_KEY: key},
        ports=(_PUBLIC,),
        after=server.after,
        probes=(Probe("tcp", f"{tokens.ip(node)}:{_PUBLIC}"),),
    )


def _open_paths(point: PlannedPoint) -> list[str]:
    """What the supervisor reads without a key. None of it generates."""
    urls = [probe.target for step in point.plan.steps for probe in step.probes if probe.kind in ("http", "count")]
    paths = {urlsplit("//host" + url.partition(_PUBLIC)[2]).path for url in urls if _PUBLIC in url}
    return sorted({"/health", "/metrics", *paths})

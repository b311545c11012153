"""A step as a person would type it: for the head of its log, for a dry run, and as a script that runs it again.

No secret is written. A script reads each from where the job got it: the owner's file, or the environment.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import stat
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from srtslurm.rundir import control, tokens
from srtslurm.rundir.layout import JobDir, PointDir
from srtslurm.rundir.secrets import redact
from srtslurm.rundir.steps import Job, Step
from srtslurm.runtime import command, containers
from srtslurm.runtime.launchers import Launcher, LocalLauncher, Node, SlurmLauncher
from srtslurm.runtime.masking import Masker
from srtslurm.runtime.values import INSIDE, Values

_COMMAND = "SRTSLURM_COMMAND"
_RUN_COMMAND = f'eval "${_COMMAND}"'
_SECRET = re.compile(r"<<(secret|env):([\w.-]+)>>")
_READ_SECRET = "import json, sys; print(json.load(open(sys.argv[1]))[sys.argv[2]], end='')"
_ARGUMENTS = "SRTSLURM_ARGUMENTS"  # a command to run in place of the shell
_SHELL = f'eval "exec ${{{_ARGUMENTS}:-$(command -v bash || echo sh)}}"'


@dataclass(frozen=True)
class Surroundings:
    """Where a step is launched."""

    launcher: Launcher
    values: Values
    folder: JobDir
    runtime: containers.ContainerRuntime | None = None
    container: containers.ContainerSpec | None = None  # as the job starts it, if it has one


def save(step: Step, where: Surroundings, point: PointDir, masker: Masker) -> str:
    """Write the script that runs a step again and the one that opens a shell beside it. Returns the step as typed."""
    typed = _script(step, where, shell=False)
    shell = _script(replace(step, nodes=step.nodes[:1], tasks_per_node=1, mpi=""), where, shell=True)
    with contextlib.suppress(OSError):  # they are only an aid
        point.scripts.mkdir(exist_ok=True)
        rerun = _client_script(step, where, point) if step.load else typed
        for path, text in ((point.script(step.name), rerun), (point.shell_script(step.name), shell)):
            path.write_bytes(masker.mask(os.fsencode(redact(f"#!/bin/bash\n{text}"))))
            path.chmod(path.stat().st_mode | stat.S_IXUSR)
    return redact(typed)


def _client_script(step: Step, where: Surroundings, point: PointDir) -> str:
    """Run again, a client writes to a folder of its own, or it would replace the results that it first measured."""
    moved = {tokens.LOGS: str(point.path / "rerun"), tokens.FILES: str(point.scripts / "files")}
    values = replace(where.values, fixed={**where.values.fixed, **moved})
    seen = values.for_step(step, contained=bool(where.container))
    Path(moved[tokens.FILES]).mkdir(exist_ok=True)
    for name, text in step.files.items():
        Path(moved[tokens.FILES], name).write_bytes(os.fsencode(seen.fill(text)))
    container = where.container
    if container and step.container:
        mounts = [containers.linked(mount, container.scratch) for mount in values.mounts(step.container)]
        container = replace(container, mounts=mounts)
    lines = [f"mkdir -p {shlex.quote(moved[tokens.LOGS])}", "exec <<<go  # it waits for a line before it sends"]
    return "\n".join([*lines, _script(step, replace(where, values=values, container=container), shell=False)])


def preview(step: Step, job: Job) -> str:
    """The script of a step that has not run, with tokens for what only its job will know."""
    count = sum(job.nodes)
    nodes = [Node(tokens.host(n), tokens.ip(n), tokens.nic(n), "", [], "", True, {}) for n in range(count)]
    unknown = {token: token for token in tokens.used_in(step)}
    values = Values(nodes, {**unknown, **{token: token for token in INSIDE}}, {}, {"": tokens.PYTHON}, {})
    launcher: Launcher = LocalLauncher() if job.launcher == "local" else SlurmLauncher(job)
    launcher.job_id = tokens.JOB_ID
    where = Surroundings(launcher, values, JobDir(Path("<<dir:job>>")))
    if step.container and (runtime := containers.runtime_for(job)):
        spec = containers.ContainerSpec(
            script="",
            env={},
            image=step.container.image,
            mounts=values.mounts(step.container),
            devices=step.container.devices,
            name=step.container.name,
            installs=False,
            installed=False,
            nvidia=not step.container.devices,
            owner=step.name,
            scratch=tokens.SCRATCH,
        )
        where = replace(where, runtime=runtime, container=spec)
    return redact(_script(step, where, shell=False))


def _script(step: Step, where: Surroundings, shell: bool) -> str:
    seen = where.values.for_step(step, contained=bool(where.container))
    # Run by hand, a client measures all that its own file lists, and tells no supervisor.
    planned = {name: text for name, text in step.env.items() if name != control.ASSIGNMENT}
    secrets = {match[0]: match for text in planned.values() for match in _SECRET.finditer(text)}
    variables = {token: f"SRTSLURM_VALUE_{number}" for number, token in enumerate(secrets)}
    # Each secret's token is filled in with itself, and then replaced by its variable.
    env = command.environment(replace(step, env=planned), replace(seen, secrets={each: each for each in secrets}))
    inner = [f"export {name}={_quote_with_secrets(text, variables)}" for name, text in env.items()]
    if shell:
        # The preamble may be just what the user has come to look into.
        inner += command.preparation(step, seen, on_failure="echo 'warning: the preamble failed' >&2")
        inner.append(_SHELL)
    else:
        inner += command.preparation(step, seen)
        inner.append("exec " + _wrapped(command.arguments(step, seen, where.launcher.local)))
    lines = [_fetch_value(variables[token], match[1], match[2], where.folder) for token, match in secrets.items()]
    lines += _here_document(_COMMAND, "\n".join(inner))
    passed = [_COMMAND, *variables.values()]
    if shell:
        lines.append(f'export {_ARGUMENTS}="${{*:+$(printf "%q " "$@")}}"')
        passed.append(_ARGUMENTS)
    lines += _launch(step, where, env, passed, shell)
    return "\n".join(lines) + "\n"


def _launch(step: Step, where: Surroundings, env: dict[str, str], passed: list[str], shell: bool) -> list[str]:
    launch = containers.Launch(command.in_bash(_RUN_COMMAND))
    lines = []
    if where.runtime and where.container:
        # The runtime passes the first variables on by name, and reads the others for its own hooks.
        carried = {**dict.fromkeys(passed, ""), **{name: f"{name}={text}" for name, text in env.items()}}
        owner = where.container.owner + ("shell/" if shell else "again/")
        launch = where.runtime.launch(replace(where.container, script=launch.script, env=carried, owner=owner))
        lines.append("unset " + " ".join(containers.HOST_ONLY))
        lines += [f"export {name}={shlex.quote(text)}" for name, text in launch.env.items()]
    if where.launcher.local:
        return [*lines, launch.script]
    placed = where.values.fill_srun_options(step)
    argv = where.launcher.wrap(placed, where.values.nodes, launch.options, ["/bin/sh", "-c", launch.script])
    srun = f'exec srun --jobid="${{SLURM_JOB_ID:-{where.launcher.job_id}}}"'
    if shell:
        lines.append("[ -t 0 ] && terminal=--pty || terminal=")
        srun += " $terminal"
    return [*lines, f"{srun} {_wrapped(argv[1:])}"]


def _fetch_value(variable: str, kind: str, name: str, folder: JobDir) -> str:
    if kind == "env":
        return f'export {variable}="${{{name}:?export it first}}"'
    file = folder.generated_secrets if name.startswith(tokens.GENERATED) else folder.secrets
    return f'export {variable}="$({shlex.join([sys.executable, "-c", _READ_SECRET, str(file), name])})"'


def _quote_with_secrets(text: str, variables: dict[str, str]) -> str:
    pieces = []
    position = 0
    for match in _SECRET.finditer(text):
        if match[0] in variables:
            before = text[position : match.start()]
            pieces += [shlex.quote(before) if before else "", f'"${variables[match[0]]}"']
            position = match.end()
    if position < len(text) or not pieces:
        pieces.append(shlex.quote(text[position:]))
    return "".join(pieces)


def _here_document(variable: str, text: str) -> list[str]:
    end = "END"
    while end in text.split("\n"):
        end += "_"
    return [f"read -r -d '' {variable} <<'{end}'", text, end, f"export {variable}"]


def _wrapped(argv: list[str]) -> str:
    """A command with each of its options on a line of its own."""
    words = [f"\\\n    {shlex.quote(word)}" if word.startswith("--") else shlex.quote(word) for word in argv]
    return " ".join(words)

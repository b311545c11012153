"""The last few lines of shell ahead of a step's command, which run wherever it does.

The step's environment travels in variables with names of our own, and is only put in place here. So it wins over the
image's and Slurm's in any runtime, cannot disturb srun or the runtime, and is in no argument list.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from pathlib import PurePath

from srtslurm.rundir import control
from srtslurm.rundir.steps import Step
from srtslurm.runtime.agent import GPU_MASKS, OWNER
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.launchers import Node
from srtslurm.runtime.values import Values

NOTE = "::srtslurm-note:: "  # then a word and its value: for the supervisor, and left out of the log

_ARRIVED = ': "${SRTSLURM_ENV_0:?error: the environment was cleared, so remove --cleanenv, --containall or --export}"'
_VERSIONS = f"""\
import importlib.metadata as m, json, sys
found = {{name: next((d.version for d in m.distributions(name=name)), None) for name in sys.argv[1:]}}
sys.stdout.write("{NOTE}versions " + json.dumps(found) + "\\n")"""


@dataclass(frozen=True)
class Command:
    script: str  # for /bin/sh
    variables: dict[str, str]  # to add to the environment that it starts in; each holds a NAME=VALUE


def watched(script: str, owner: str, forward_term: bool) -> list[str]:
    """A command that runs the script, and says when it starts and ends. srun reports an end only after clean-up.

    Where Slurm tracks processes by cgroup, it signals only this outermost shell, which must then pass SIGTERM on.
    """
    forward = "kill -TERM $child 2>/dev/null" if forward_term else ":"
    watcher = f"""\
export {OWNER}={owner}
ulimit -Sn 1048576 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"
trap 'signalled=1; {forward}' TERM
exec 8<&0
(
trap - INT QUIT
{script}
) <&8 8<&- &
child=$!
echo "{NOTE}started ${{SLURM_STEP_ID-local}}"
while signalled=; wait $child 2>/dev/null; code=$?; [ -n "$signalled" ]; do :; done
note="{NOTE}exited $code ${{SLURM_PROCID-0}} ${{SLURMD_NODENAME-}}"
echo "$note"
echo "$note" >&2
exit $code"""
    # dash leaves a background command deaf to SIGINT and SIGQUIT for good, so it serves only where there is no bash.
    return ["/bin/sh", "-c", 'command -v bash >/dev/null && exec bash --posix --norc -c "$0"; eval "$0"', watcher]


def in_bash(script: str) -> str:
    """Runs a script in bash where there is one. Some images set their library path through BASH_ENV."""
    return f'exec "$(command -v bash || echo sh)" -c {shlex.quote(script)}'


def environment(step: Step, values: Values) -> dict[str, str]:
    env = {"PYTHONUNBUFFERED": "1"}
    env.update({name: values.fill(text, secret=True) for name, text in step.env.items()})
    for name in (*env, *step.unset):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Failure(f"{name!r} cannot name a variable", "use letters, digits and underscores", step.name)
    node = values.nodes[values.node]
    # Where a plan sets two masks, the second chooses among the GPUs that the first leaves.
    for name in [mask for mask in GPU_MASKS if mask in env][:1]:
        env[name] = ",".join(given_gpus(node, name, env[name].split(",")))
    return env


def given_gpus(node: Node, mask: str, planned: list[str]) -> list[str]:
    """A plan counts GPUs from 0, but on a shared node the job may have been given others."""
    given = {str(place): gpu for place, gpu in enumerate(node.masks.get(mask, ()))}
    return [given[gpu] for gpu in planned] if given.keys() >= set(planned) else planned


def preparation(step: Step, values: Values, on_failure: str = "exit") -> list[str]:
    """The lines of shell between a step's exports and its command. `on_failure` runs if its preamble fails."""
    lines = []
    if unset := [name for name in step.unset if name not in step.env]:
        lines.append("unset " + " ".join(unset))
    if step.preamble:
        lines.append(f"eval {shlex.quote(values.fill(step.preamble, shlex.quote))} || {on_failure}")
    return lines


def build(step: Step, values: Values, local: bool, ask_versions: bool = False) -> Command:
    env = environment(step, values)
    if step.reports:
        env[control.DESCRIPTOR] = "9"
    variables = {f"SRTSLURM_ENV_{number}": f"{name}={value}" for number, (name, value) in enumerate(env.items())}
    lines = ["export " + " ".join(f'"${name}"' for name in variables), "unset " + " ".join(variables)]
    lines += preparation(step, values)
    if ask_versions:
        # Beside the step rather than as one more, which could mean unpacking the image again.
        program = values.fill(step.argv[0])
        python = program if PurePath(program).name.startswith("python") else "python3"
        lines.append(f"({shlex.join([python, '-c', _VERSIONS, *step.versions])} >&9 2>/dev/null &)")
    if not step.reports:
        lines.append("exec 9>&-")
    lines.append(f"exec {shlex.join(arguments(step, values, local))}")
    script = "\n".join(lines)
    if step.container or step.preamble:
        script = in_bash(script)
    # What the command prints is all for the log, and descriptor 9 leads to the supervisor.
    return Command("\n".join([_ARRIVED, "exec 9>&1 1>&2", script]), variables)


def arguments(step: Step, values: Values, local: bool) -> list[str]:
    argv = [values.fill(word) for word in (*step.wrapper, *step.argv)]
    if local and step.mpi and (ranks := step.tasks_per_node * len(step.nodes)) > 1:
        return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks), *argv]
    return argv

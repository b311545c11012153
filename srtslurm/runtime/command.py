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


def watched(script: str, owner: str) -> str:
    """Says when the command starts and ends. srun reports an end only after clean-up, which can take a minute."""
    return f"""\
export {OWNER}={owner}
echo "{NOTE}started ${{SLURM_STEP_ID-local}}"
ulimit -Sn 1048576 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"
trap : TERM
(
{script}
)
set -- $?
echo "{NOTE}exited $1 ${{SLURM_PROCID-0}} ${{SLURMD_NODENAME-}}"
echo "{NOTE}exited $1 ${{SLURM_PROCID-0}} ${{SLURMD_NODENAME-}}" >&2
exit $1"""


def environment(step: Step, values: Values) -> dict[str, str]:
    env = {name: values.fill(text, secret=True) for name, text in step.env.items()}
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


def build(step: Step, values: Values, local: bool, ask_versions: bool = False) -> Command:
    env = {"PYTHONUNBUFFERED": "1", **environment(step, values)}
    if step.reports:
        env[control.DESCRIPTOR] = "9"
    variables = {f"SRTSLURM_ENV_{number}": f"{name}={value}" for number, (name, value) in enumerate(env.items())}
    unset = [*variables, *(name for name in step.unset if name not in step.env)]
    lines = [
        _ARRIVED,
        "export " + " ".join(f'"${name}"' for name in variables),
        "unset " + " ".join(unset),
        "exec 9>&1 1>&2",  # what the command prints is all for the log, and descriptor 9 leads to the supervisor
        _launch(step, values, local, ask_versions),
    ]
    return Command("\n".join(lines), variables)


def _launch(step: Step, values: Values, local: bool, ask_versions: bool) -> str:
    argv = [values.fill(word) for word in step.argv]
    python = argv[0] if PurePath(argv[0]).name.startswith("python") else "python3"
    argv = [*step.wrapper, *argv]
    if local and step.mpi and (ranks := step.tasks_per_node * len(step.nodes)) > 1:
        argv = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks), *argv]
    launch = f"exec {shlex.join(argv)}"
    if not step.reports:
        launch += " 9>&-"
    if ask_versions:
        # Beside the step rather than as one more, which could mean unpacking the image again.
        launch = f"({shlex.join([python, '-c', _VERSIONS, *step.versions])} >&9 2>/dev/null &)\n{launch}"
    if not step.preamble:
        return launch
    preamble = shlex.quote(values.fill(step.preamble, shlex.quote))
    return "exec bash -c " + shlex.quote(f"eval {preamble} || exit\n{launch}")

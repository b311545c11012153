"""The tasks that make nodes and containers ready for workers."""

import shlex
from collections import defaultdict
from typing import NamedTuple

from srtslurm.engines.dynamo import Dynamo
from srtslurm.planning import dynamo_install
from srtslurm.planning.context import Context
from srtslurm.recipe.sections import HostSetup
from srtslurm.rundir.records import revised
from srtslurm.rundir.steps import Container, Step

_SCRIPT = """\
for script in "$2/$1" "$2/patches/$1"; do [ -f "$script" ] && exec bash "$script"; done
echo "error: the setup script $1 is in neither configs/ nor configs/patches/" >&2; exit 1
"""
_STAGE = 'mkdir -p "$2" && exec flock "$2" cp -RLu --preserve=timestamps "$1/." "$2"'

# PYTORCH_ROCM_ARCH lists what the image was built for. It is only ever read.
_ROCM_TARGET = """\
for target in $(echo "${PYTORCH_ROCM_ARCH:-$1}" | tr ';,' '  '); do [ "${target%%:*}" = "$1" ] && exit; done
echo "error: this image is built for $PYTORCH_ROCM_ARCH, which does not include $1; choose another" >&2; exit 1
"""


def host_steps(context: Context) -> tuple[list[Step], list[Step]]:
    """What runs on the hosts before everything else, and what runs after."""
    first = []
    last = []
    setup = _host_setup(context)
    if setup and setup.commands:
        step = _host_step(context, setup, "host-setup", setup.commands, on_failure="exit")
        first.append(revised(step, critical=not setup.ignore_failure))
    if setup and setup.teardown:
        last.append(_host_step(context, setup, "host-teardown", setup.teardown, on_failure="true"))
    if context.staged_model and not context.site.simulate:
        argv = ("sh", "-c", _STAGE, "stage", context.model_folder, context.staged_model)
        nodes = context.distinct(context.layout.nodes_of())
        first.append(Step("stage-model", "setup", argv, nodes, service=False, after=tuple(step.name for step in first)))
    return first, last


def _host_setup(context: Context) -> HostSetup | None:
    if context.recipe.host_setup:
        return context.recipe.host_setup
    if context.site.simulate or context.site.local:
        return None
    return context.site.cluster.default_host_setup


def _host_step(context: Context, setup: HostSetup, name: str, commands: tuple[str, ...], on_failure: str) -> Step:
    nodes = range(context.layout.nodes) if setup.nodes == "all" else context.layout.nodes_of()
    argv = ("bash", "-c", f'for command; do bash -c "$command" || {on_failure}; done', name, *commands)
    return Step(name, "setup", argv, context.distinct(nodes), service=False, timeout_s=setup.timeout_seconds)


class _NodeContainer(NamedTuple):
    """A named container on one machine."""

    name: str
    node: int


def prepare_containers(context: Context, steps: list[Step], after: tuple[str, ...]) -> list[Step]:
    """Puts the setup script and the Dynamo install, once for each node, ahead of the steps that need them."""
    first_users: dict[_NodeContainer, Step] = {}
    for step in sorted(steps, key=lambda step: step.worker is None):  # scripts expect a worker's variables
        for container in _containers_of(context, step):
            first_users.setdefault(container, step)
    if not first_users:
        return steps
    groups: dict[tuple[str, str], list[_NodeContainer]] = defaultdict(list)
    for container, user in first_users.items():
        groups[container.name, user.role].append(container)
    fetches: dict[str, Step] = {}  # by container name
    tasks = []
    prepared_by: dict[_NodeContainer, str] = {}
    for index, containers in enumerate(groups.values()):
        user = first_users[containers[0]]
        assert user.container
        task = Step(
            f"{user.role}-{index}",
            "setup",
            (),
            tuple(sorted(container.node for container in containers)),
            service=False,
            env=user.env,
            container=user.container,
            preamble=user.preamble,
            after=after,
            timeout_s=max(3600, context.health.timeout_s),
        )
        waits = after
        if script := context.recipe.setup_script:
            argv = ("bash", "-c", _SCRIPT, "setup", script, "/configs")
            tasks.append(revised(task, name=f"setup-script-{task.name}", argv=argv))
            waits = (tasks[-1].name,)
        if context.dynamo and context.installs_dynamo:
            if user.container.name not in fetches:
                fetches[user.container.name] = _fetch_dynamo(context, context.dynamo, task, user.container)
            task = revised(task, name=f"install-dynamo-{task.name}", after=(*waits, fetches[user.container.name].name))
            tasks.append(dynamo_install.install_step(context, context.dynamo, task, user.container))
        prepared_by |= dict.fromkeys(containers, tasks[-1].name)
    waiting = []
    for step in steps:
        needs = sorted({prepared_by[container] for container in _containers_of(context, step)})
        waiting.append(revised(step, after=(*step.after, *needs)) if needs else step)
    return [*fetches.values(), *tasks, *waiting]


def _containers_of(context: Context, step: Step) -> list[_NodeContainer]:
    if not (step.container and step.container.name):
        return []
    nodes = (0,) if context.site.local else step.nodes
    return [_NodeContainer(step.container.name, node) for node in nodes]


def _fetch_dynamo(context: Context, dynamo: Dynamo, task: Step, container: Container) -> Step:
    setup = ""
    if script := context.recipe.setup_script:
        # It may be what tells pip where to look. It may also want a GPU, which the job that fetches lacks.
        setup = f"{shlex.join(['bash', '-c', _SCRIPT, 'setup', script, '/configs'])} || true\n"
    step = dynamo_install.fetch_step(context, dynamo, f"fetch-dynamo-{task.name}", task, container, setup)
    return revised(step, after=task.after)


def image_guard(context: Context, container: Container | None, node: int) -> list[Step]:
    """A task that refuses a ROCm image built for other GPUs, which would fail only once the weights have loaded."""
    hardware = context.roles.hardware
    if hardware.vendor != "amd" or not hardware.arch or not container:
        return []
    argv = ("sh", "-c", _ROCM_TARGET, "check", hardware.arch)
    return [Step("image-target", "setup", argv, (node,), service=False, container=revised(container, name=""))]

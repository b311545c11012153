"""The tasks that make nodes and containers ready for workers."""

from dataclasses import replace

from srtslurm.planning.context import Context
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
    """What runs on the hosts before everything else, and after."""
    site, layout = context.site, context.layout
    setup = context.recipe.host_setup or (None if site.simulate or site.local else site.cluster.default_host_setup)
    first, last = [], []
    if setup:
        nodes = context.distinct(range(layout.nodes) if setup.nodes == "all" else layout.nodes_of())

        def step(name: str, commands: tuple[str, ...], on_failure: str) -> Step:
            argv = ("bash", "-c", f'for command; do bash -c "$command" || {on_failure}; done', name, *commands)
            return Step(name, "setup", argv, nodes, service=False, timeout_s=setup.timeout_seconds)

        if setup.commands:
            first.append(replace(step("host-setup", setup.commands, "exit"), critical=not setup.ignore_failure))
        if setup.teardown:
            last.append(step("host-teardown", setup.teardown, "true"))
    if context.staged_model and not site.simulate:
        argv = ("sh", "-c", _STAGE, "stage", context.model_folder, context.staged_model)
        after = tuple(step.name for step in first)
        first.append(
            Step("stage-model", "setup", argv, context.distinct(layout.nodes_of()), service=False, after=after)
        )
    return first, last


def prepare_containers(context: Context, steps: list[Step], after: tuple[str, ...]) -> list[Step]:
    """Puts the setup script and the Dynamo install, once for each node, ahead of the steps that need them."""
    users: dict[tuple[str, int], Step] = {}
    for step in sorted(steps, key=lambda step: step.worker is None):  # scripts expect a worker's variables
        for node in step.nodes if step.container and step.container.name else ():
            users.setdefault((step.container.name, 0 if context.site.local else node), step)  # type: ignore[union-attr]
    if not users:
        return steps
    groups: dict[tuple[str, str], list[int]] = {}
    for (name, node), user in users.items():
        groups.setdefault((name, user.role), []).append(node)
    tasks = []
    last: dict[tuple[str, int], str] = {}
    for index, ((name, role), nodes) in enumerate(groups.items()):
        user, previous = users[name, nodes[0]], after
        for label, argv in _commands(context):
            task = Step(
                f"{label}-{role}-{index}",
                "setup",
                tuple(argv),
                tuple(sorted(nodes)),
                service=False,
                env=user.env,
                container=user.container,
                preamble=user.preamble,
                after=previous,
                timeout_s=max(3600, context.health.timeout_s),
            )
            tasks.append(task)
            previous = (task.name,)
        last |= {(name, node): previous[0] for node in nodes}

    def needs(step: Step) -> tuple[str, ...]:
        name = step.container.name if step.container else ""
        return tuple(sorted({last[name, 0 if context.site.local else node] for node in step.nodes})) if name else ()

    return tasks + [replace(step, after=step.after + needs(step)) for step in steps]


def _commands(context: Context) -> list[tuple[str, list[str]]]:
    commands = []
    if script := context.recipe.setup_script:
        commands.append(("setup-script", ["bash", "-c", _SCRIPT, "setup", script, "/configs"]))
    if context.dynamo and context.installs_dynamo:
        commands.append(("install-dynamo", context.dynamo.install_argv()))
    return commands


def image_guard(context: Context, container: Container | None, node: int) -> list[Step]:
    hardware = context.roles.hardware
    if hardware.vendor != "amd" or not hardware.arch or not container:
        return []
    argv = ("sh", "-c", _ROCM_TARGET, "check", hardware.arch)
    return [Step("image-target", "setup", argv, (node,), service=False, container=replace(container, name=""))]

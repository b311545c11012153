"""Container runtimes. Each turns a step's script into the options and command that run it inside an image."""

from __future__ import annotations

import abc
import hashlib
import os
import re
import resource
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Job
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.launchers import EACH_NODE, FIRST_NODE
from srtslurm.runtime.values import INSIDE, Mount

# These variables are the submitting shell's, and would be wrong inside an image.
HOST_ONLY = ("TMPDIR", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
RDMA = "/dev/infiniband"
_REGISTRY = re.compile(r"^([^/]*[.:][^/]*|localhost)/")  # at the start of an image's name in Docker's spelling
_UNSAFE_IN_PATH = re.compile(r"[^\w/.+@=-]")
_READ_BY_ENROOT = re.compile("ENROOT_|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAP|DISABLE_REQUIRE|IMEX)|MELLANOX_|PMIX_MCA_")
_PYXIS_LOG = re.compile(r"pyxis: printing \w+ log file:\n((?:.*pyxis: {5}.*\n?)+)")
# For a user with no subordinate ids, `apptainer --fakeroot` (1.4) starts itself again as a child, and on SIGTERM exits
# without passing it on. So the signal goes to that child, where there is one.
_PAST_FAKEROOT = """\
trap 'again=1; grep -qx apptainer /proc/$first/comm && pkill -P $first || kill $first' TERM
exec 7<&0
(trap - INT QUIT; {run}) <&7 7<&- &
first=$!
while again=; wait $first; code=$?; [ -n "$again" ]; do :; done
exit $code"""


@dataclass(frozen=True)
class ContainerSpec:
    """A step's script, and the container that it is to run in."""

    script: str  # for /bin/sh
    env: dict[str, str]  # has to reach the script; each value is NAME=VALUE, which the script then exports
    image: str
    mounts: list[Mount]
    devices: tuple[str, ...]
    name: str  # unique to the job; empty for a container that nothing else shares
    installs: bool  # later steps of that name start from what this one leaves
    installed: bool  # an earlier one did, on these nodes
    nvidia: bool
    owner: str  # see agent.OWNER
    scratch: str
    node_count: int = 1
    mpi: bool = False

    @property
    def as_root(self) -> bool:
        """Installs need root. MPI ranks cannot have it: Slurm's PMIx server refuses one that is not the job's user."""
        return bool(self.name) and not self.mpi

    @property
    def job_key(self) -> str:
        return self.owner.partition("/")[0]

    @property
    def launch_name(self) -> str:
        """A name that no other launch of any job has."""
        return "srtslurm-" + self.owner.strip("/").replace("/", "-")


@dataclass(frozen=True)
class Launch:
    """What to start on a step's nodes, and how to clean up after it."""

    script: str  # for /bin/sh on the node; or in the container, if the options put it there
    options: list[str] = field(default_factory=list)  # srun's
    env: dict[str, str] = field(default_factory=dict)
    on_abort: list[str] = field(default_factory=list)  # to run on its nodes if it did not end well by itself
    at_exit: dict[str, list[str]] = field(default_factory=dict)  # to run on them as the job ends, in order of name


def is_path(image: str) -> bool:
    return image.startswith(("/", "."))


def reference(image: str) -> str:
    """A registry image's name in Docker's spelling."""
    return image.removeprefix("docker://").replace("#", "/")


def by_digest(image: str, digest: str) -> str:
    """A registry image's name, with that digest in place of its tag."""
    return re.sub(r"(:sha256)?(:[\w.-]+)?(@sha256:\w+)?$", "", image, count=1) + f"@{digest}"


def start_error(output: str) -> str:
    """Why pyxis could not start a container, or nothing. Its own errors say only that a child failed."""
    match = _PYXIS_LOG.search(output)
    if not match:
        return ""
    lines = [line.partition("pyxis:")[2].strip() for line in match[1].splitlines()]
    causes = [line for line in lines if line and not line.startswith(("[INFO]", "[WARN]"))]
    return "pyxis: " + " ".join(causes[-3:]) if causes else ""


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


class ContainerRuntime(abc.ABC):
    """A program that runs containers. Its methods only build commands."""

    program: str
    runs_mpi: bool  # its processes are the step's own, so Slurm can make them the ranks of one MPI job

    def __init__(self, args: tuple[str, ...]) -> None:
        self.args = args

    @abc.abstractmethod
    def launch(self, spec: ContainerSpec) -> Launch:
        """How to run a script in that container."""

    @abc.abstractmethod
    def remove_command(self, name: str, scratch: str) -> list[str]:
        """A command that removes a named container from a node."""

    @abc.abstractmethod
    def digest_command(self, image: str, file: str) -> list[str]:
        """A command whose output holds the digest of a registry image."""


class FileRuntime(ContainerRuntime):
    """A runtime whose images are files, into which a registry image has to be imported first."""

    suffix: str

    @abc.abstractmethod
    def import_command(self, image: str, file: str) -> list[str]:
        """A command that writes a registry image to that file."""


class Pyxis(FileRuntime):
    program = "enroot"
    runs_mpi = True
    suffix = ".sqsh"
    # Whether the nodes unpack containers into one folder, as they do by default: it is in the user's home.
    shared_folder = False

    def launch(self, spec: ContainerSpec) -> Launch:
        mounts = [*spec.mounts, *(Mount(device, device) for device in spec.devices)]
        options = [
            f"--container-image={spec.image}",
            "--container-mounts=" + ",".join(map(_bind, mounts)),
            "--container-writable",
            "--no-container-entrypoint",
            "--no-container-mount-home",
        ]
        name = spec.name
        at_exit = {}
        if self.shared_folder and not name and spec.node_count > 1:
            # pyxis would give it the same name on every node.
            name = spec.launch_name
            at_exit[name] = self.remove_command(name, spec.scratch)
        if name:
            if self.shared_folder:
                # Every node gets its own install. Ranks that must share an srun all use their first node's.
                name += f"-{EACH_NODE if spec.installs else FIRST_NODE}"
            # Without no_exec, pyxis joins a running container of that name and ignores this step's mounts.
            options.append(f"--container-name={name}:no_exec")
        if spec.as_root:
            options.append("--container-remap-root")
        # enroot's hooks read these as the container starts, which is before our script has run.
        for_hooks = dict(text.split("=", 1) for text in spec.env.values() if _READ_BY_ENROOT.match(text))
        if for_hooks:
            options.append("--container-env=" + ",".join(for_hooks))
        return Launch(spec.script, [*options, *self.args], for_hooks, at_exit=at_exit)

    def remove_command(self, name: str, scratch: str) -> list[str]:
        # pyxis keeps named containers. Where the site scopes them to jobs, it puts the job's id in their names.
        on_node = "$0-$SLURMD_NODENAME" if self.shared_folder else "$0"
        script = f'enroot remove --force "pyxis_{on_node}" || enroot remove --force "pyxis_${{SLURM_JOB_ID}}_{on_node}"'
        return _as_pyxis(script, name)

    def mark_command(self, name: str, scratch: str) -> list[str]:
        """A command that makes an empty container, for `list_command` to look for on another node."""
        script = 'mkdir "$1" && mksquashfs "$1" "$1.sqsh" -no-progress && enroot create --name "$0" "$1.sqsh"'
        return _as_pyxis(script, name, f"{scratch}/{name}")

    def list_command(self) -> list[str]:
        return _as_pyxis("enroot list")

    def unmark_command(self, name: str) -> list[str]:
        return _as_pyxis('enroot remove --force "$0"', name)

    def import_command(self, image: str, file: str) -> list[str]:
        return ["enroot", "import", "--output", file, self._uri(image)]

    def digest_command(self, image: str, file: str) -> list[str]:
        return ["enroot", "digest", self._uri(image)]

    @staticmethod
    def _uri(image: str) -> str:
        if _has_other_scheme(image):
            return image
        # enroot before 3.5 takes the registry for part of the name unless a # follows it.
        name = image.removeprefix("docker://")
        if "#" not in name:
            name = _REGISTRY.sub(r"\1#", name)
        name = re.sub(r"^(index\.)?docker\.io#", "registry-1.docker.io#", name)  # docker.io itself has no registry
        if "@sha256:" in name:
            # enroot 3 refuses an @ there. Every release takes a digest that is written as a tag.
            digest = name.rpartition("@")[2]
            name = by_digest(name, digest).replace("@sha256:", ":sha256:")
        return f"docker://{name}"


class Apptainer(FileRuntime):
    program = "apptainer"
    runs_mpi = True
    suffix = ".sif"

    def launch(self, spec: ContainerSpec) -> Launch:
        words = ["apptainer", "exec", "--no-eval", "--no-home", "--no-mount=cwd", "--pwd=/"]
        if spec.nvidia:
            words.append("--nv")
        fakeroot = spec.as_root and os.geteuid() != 0
        if fakeroot:
            # The host's fakeroot program may not suit the image, and would slow an engine's system calls.
            words += ["--fakeroot", "--ignore-fakeroot-command"]
        words += [f"--bind={_bind(mount)}" for mount in spec.mounts]

        # An overlay can have one writer, so only installs write to the named one, and others get their own on top.
        # --writable-tmpfs would cap what an engine may compile and cache at 64 MB.
        base = shlex.quote(spec.scratch) + '/"${SLURMD_NODENAME-}"'
        named = f"{base}-{spec.name}"
        writable = named if spec.installs else f'{base}-{spec.launch_name}-"${{SLURM_LOCALID-}}"'
        overlays = f"--overlay={writable}"
        if spec.installed and not spec.installs:
            overlays = f"--overlay={named}:ro {overlays}"
        rest = shlex.join([*self.args, spec.image, "/bin/sh", "-c", spec.script])
        run = f"exec {shlex.join(words)} {overlays} {rest}"
        if fakeroot:
            run = _PAST_FAKEROOT.format(run=run)
        return Launch(f"mkdir -p {writable}/upper {writable}/work\n{run}")

    def remove_command(self, name: str, scratch: str) -> list[str]:
        script = 'overlay="$0/${SLURMD_NODENAME-}-$1"; chmod -R u+rwX "$overlay"; rm -rf "$overlay"'
        return ["/bin/sh", "-c", script, scratch, name]

    def import_command(self, image: str, file: str) -> list[str]:
        if _has_other_scheme(image):
            return ["apptainer", "pull", file, image]
        if "@sha256:" in image:  # Apptainer refuses a name with both a tag and a digest
            image = by_digest(image, image.rpartition("@")[2])
        return ["apptainer", "pull", file, f"docker://{reference(image)}"]

    def digest_command(self, image: str, file: str) -> list[str]:
        return ["apptainer", "inspect", "--labels", file]


class Docker(ContainerRuntime):
    program = "docker"
    runs_mpi = False
    nvidia_option = "--gpus=all"
    device_group = "video"

    def launch(self, spec: ContainerSpec) -> Launch:
        if is_path(spec.image):
            raise Failure(f"{self.program} cannot run the file {spec.image}", "name an image in a registry")
        image = spec.name if spec.installed else self._reference(spec.image)
        run = shlex.join([self.program, "run", *self._options(spec), *self.args, image, "-c", spec.script])
        # Killing the client leaves the container running, so it is removed by name.
        remove = [self.program, "rm", "--force", spec.launch_name]
        at_exit = {"0": self._remove_all_command(spec), **self._chown_command(spec)}
        if not spec.installs:
            return Launch(f"exec {run}", on_abort=remove, at_exit=at_exit)
        # The saved image would otherwise keep the task's environment, secrets and all.
        blanks = [f'--change=ENV {name}=""' for name in spec.env]
        save = shlex.join([self.program, "commit", *blanks, spec.launch_name, spec.name])
        return Launch(f"{run} && {save} && {shlex.join(remove)}", on_abort=remove, at_exit=at_exit)

    def remove_command(self, name: str, scratch: str) -> list[str]:
        return [self.program, "rmi", "--force", name]

    def digest_command(self, image: str, file: str) -> list[str]:
        return [self.program, "image", "inspect", "--format={{.RepoDigests}} {{.Id}}", self._reference(image)]

    def _reference(self, image: str) -> str:
        return reference(image)

    def _options(self, spec: ContainerSpec) -> list[str]:
        options = [f"--name={spec.launch_name}", f"--label=srtslurm={spec.job_key}", "--init", "--interactive"]
        options += ["--network=host", "--ipc=host", "--entrypoint=/bin/sh"]
        # Podman allows 2,048 threads, which is too few for eight ranks.
        options += ["--pids-limit=-1", f"--ulimit=memlock={self._memlock()}"]
        # Docker 29 allows 1,024 open files.
        options.append(f"--ulimit=nofile={resource.getrlimit(resource.RLIMIT_NOFILE)[0]}")
        if spec.name:
            options.append("--user=0")
        if not spec.installs:
            options.append("--rm")
        if spec.nvidia:
            options.append(self.nvidia_option)
        if spec.devices:
            # ROCm's device files belong to that group, and its runtime makes calls that the default profile blocks.
            options += [f"--group-add={self.device_group}", "--security-opt=seccomp=unconfined"]
        options += [f"--device={device}" for device in spec.devices]
        if Path(RDMA).is_dir() and RDMA not in spec.devices:
            # Without the fabric's devices, NCCL falls back to sockets and says nothing.
            options.append(f"--device={RDMA}")
        options += [f"--volume={_bind(mount)}" for mount in spec.mounts]
        options += [f"--env={name}" for name in spec.env]
        return options

    def _memlock(self) -> int:
        """RDMA pins memory. Docker's daemon can lift the limit, whatever the job's own is."""
        return -1

    def _remove_all_command(self, spec: ContainerSpec) -> list[str]:
        listing = f"{self.program} ps -aq --filter label=srtslurm={spec.job_key}"
        return ["/bin/sh", "-c", f"{listing} | xargs -r {self.program} rm --force"]

    def _chown_command(self, spec: ContainerSpec) -> dict[str, list[str]]:
        """A command, under its name, that gives what root wrote back to the user, who could not otherwise remove it."""
        ours = [mount for mount in spec.mounts if mount.target in INSIDE.values()]
        run = [self.program, "run", "--rm", "--user=0", "--entrypoint=chown"]
        run += [f"--volume={_bind(mount)}" for mount in ours]
        chown = ["-hR", f"--reference={INSIDE[tokens.ZIPAPP]}", INSIDE[tokens.LOGS], INSIDE[tokens.SCRATCH]]
        return {f"1-{short_hash(ours)}": [*run, self._reference(spec.image), *chown]}


class Podman(Docker):
    program = "podman"
    nvidia_option = "--device=nvidia.com/gpu=all"
    device_group = "keep-groups"  # without root, only the user's own groups count
    # Without root, all of a user's containers depend on one process, which the first podman command leaves behind.
    # If a step ran that command, Slurm would end the process with the step. So the agents run this first.
    first_command = ("podman", "unshare", "true")

    def _reference(self, image: str) -> str:
        """Podman does not take a name without a registry for Docker Hub's, which is where its digest came from.

        A name without a digest is left alone, as it may be that of an image built on the node.
        """
        name = reference(image)
        if "@sha256:" in name and not _REGISTRY.match(name):
            return f"docker.io/{name}"
        return name

    def _memlock(self) -> int:
        return resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]  # with no daemon, nothing can exceed the hard limit


RUNTIMES: dict[str, type[ContainerRuntime]] = {
    "pyxis": Pyxis,
    "apptainer": Apptainer,
    "docker": Docker,
    "podman": Podman,
}


def runtime_for(job: Job) -> ContainerRuntime | None:
    """The job's runtime, or None if its steps run on the hosts."""
    if job.container_runtime == "none":
        return None
    return RUNTIMES[job.container_runtime](job.container_args)


def linked(mount: Mount, scratch: str) -> Mount:
    """The mount, with a link in place of a source whose path has unusual characters.

    Runtimes split paths at commas and colons, and pyxis hands them to a shell.
    """
    if _UNSAFE_IN_PATH.search(mount.target + mount.flags):
        raise Failure(f"{mount.target!r} cannot be a mount point", "use only letters, digits and /._+@=- in it")
    if _UNSAFE_IN_PATH.search(mount.source):
        return replace(mount, source=f"{scratch}/link-{short_hash(mount.source)}")
    return mount


def _as_pyxis(script: str, *args: str) -> list[str]:
    """A shell command for enroot's folder of containers. pyxis takes that from the site, never from the job."""
    return ["/bin/sh", "-c", f"unset ENROOT_DATA_PATH ENROOT_SYSCONF_PATH; {script}", *args]


def _bind(mount: Mount) -> str:
    return ":".join(filter(None, (mount.source, mount.target, mount.flags)))


def _has_other_scheme(image: str) -> bool:
    return "://" in image.removeprefix("docker://")

"""Container runtimes. Each turns a step's script into the options and command that run it inside an image."""

from __future__ import annotations

import hashlib
import os
import re
import resource
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from srtslurm.rundir import tokens
from srtslurm.runtime.command import Command
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.values import INSIDE, Mount

# The submitting shell's, and wrong inside an image.
HOST_ONLY = ("TMPDIR", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
RDMA = "/dev/infiniband"
_ODD = re.compile(r"[^\w/.+@=-]")


@dataclass(frozen=True)
class Request:
    """A step, and what it is to run in."""

    command: Command
    image: str
    mounts: list[Mount]
    devices: tuple[str, ...]
    name: str  # unique to the job; empty for a container that nothing else shares
    installs: bool  # later steps of that name start from what this one leaves
    installed: bool  # an earlier one did, on these nodes
    nvidia: bool
    owner: str  # see agent.OWNER
    scratch: str

    @property
    def unique(self) -> str:
        return "srtslurm-" + self.owner.strip("/").replace("/", "-")


@dataclass(frozen=True)
class Launch:
    script: str  # for /bin/sh on the node; or in the container, if the options put it there
    options: list[str] = field(default_factory=list)  # srun's
    env: dict[str, str] = field(default_factory=dict)
    after: list[str] = field(default_factory=list)  # to run on its nodes if it did not end by itself
    at_exit: dict[str, list[str]] = field(default_factory=dict)  # to run on them as the job ends, in order of name


def is_path(image: str) -> bool:
    return image.startswith(("/", "."))


def reference(image: str) -> str:
    """In Docker's spelling."""
    return image.removeprefix("docker://").replace("#", "/")


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


class Runtime:
    """No runtime: the step runs on the host."""

    program = ""
    joins_slurm = True  # its processes are the step's own, so Slurm can make them the ranks of one MPI job
    suffix = ""  # of the file that a registry image is imported into, if it is

    def __init__(self, args: tuple[str, ...]) -> None:
        self.args = args

    def launch(self, request: Request) -> Launch:
        raise NotImplementedError

    def removal(self, name: str, scratch: str) -> list[str]:
        """A command that removes a named container from a node."""
        raise NotImplementedError

    def fetch(self, image: str, file: str) -> list[str]:
        raise NotImplementedError

    def inspect(self, image: str, file: str) -> list[str]:
        """A command whose output holds the image's digest."""
        raise NotImplementedError


class Pyxis(Runtime):
    program, suffix = "enroot", ".sqsh"

    def launch(self, request: Request) -> Launch:
        mounts = [*request.mounts, *(Mount(device, device) for device in request.devices)]
        options = [
            f"--container-image={request.image}",
            "--container-mounts=" + ",".join(map(_bind, mounts)),
            *("--container-writable", "--no-container-entrypoint", "--no-container-mount-home"),
        ]
        if request.name:
            # Without no_exec, pyxis joins a running container of that name and ignores this step's mounts.
            options += [f"--container-name={request.name}:no_exec", "--container-remap-root"]
        # enroot's hooks read these as the container starts, which is before our script has run.
        early = dict(text.split("=", 1) for text in request.command.carriers.values() if _FOR_HOOKS.match(text))
        if early:
            options.append("--container-env=" + ",".join(early))
        return Launch(request.command.script, [*options, *self.args], early)

    def removal(self, name: str, scratch: str) -> list[str]:
        # pyxis keeps named containers. Where the site scopes them to jobs, it puts the job's id in their names.
        script = 'enroot remove --force "pyxis_$0" || enroot remove --force "pyxis_${SLURM_JOB_ID}_$0"'
        return ["/bin/sh", "-c", script, name]

    def fetch(self, image: str, file: str) -> list[str]:
        return ["enroot", "import", "--output", file, self._uri(image)]

    def inspect(self, image: str, file: str) -> list[str]:
        return ["enroot", "digest", self._uri(image)]

    @staticmethod
    def _uri(image: str) -> str:
        if "://" in image.removeprefix("docker://"):
            return image
        # enroot before 3.5 takes the registry for part of the name unless a # follows it.
        return "docker://" + re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", reference(image))


_FOR_HOOKS = re.compile("ENROOT_|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAP|DISABLE_REQUIRE|IMEX)|MELLANOX_|PMIX_MCA_")


class Apptainer(Runtime):
    program, suffix = "apptainer", ".sif"

    def launch(self, request: Request) -> Launch:
        words = ["apptainer", "exec", "--no-eval", "--no-home", "--no-mount=cwd", "--pwd=/"]
        words += ["--nv"] * request.nvidia
        if request.name and os.geteuid():
            # The host's fakeroot program may not suit the image, and would slow an engine's system calls.
            words += ["--fakeroot", "--ignore-fakeroot-command"]
        words += [f"--bind={_bind(mount)}" for mount in request.mounts]
        # An overlay can have one writer, so only installs write to the named one, and others get their own on top.
        # --writable-tmpfs would cap what an engine may compile and cache at 64 MB.
        base = shlex.quote(request.scratch) + '/"${SLURMD_NODENAME-}"'
        named, own = f"{base}-{request.name}", f'{base}-{request.unique}-"${{SLURM_LOCALID-}}"'
        top = named if request.installs else own
        overlays = f"--overlay={named}:ro " * (request.installed and not request.installs) + f"--overlay={top}"
        rest = shlex.join([*self.args, request.image, "/bin/sh", "-c", request.command.script])
        script = f"mkdir -p {top}/upper {top}/work\nexec {shlex.join(words)} {overlays} {rest}"
        return Launch(script)

    def removal(self, name: str, scratch: str) -> list[str]:
        script = 'overlay="$0/${SLURMD_NODENAME-}-$1"; chmod -R u+rwX "$overlay"; rm -rf "$overlay"'
        return ["/bin/sh", "-c", script, scratch, name]

    def fetch(self, image: str, file: str) -> list[str]:
        uri = image if "://" in image.removeprefix("docker://") else f"docker://{reference(image)}"
        return ["apptainer", "pull", file, uri]

    def inspect(self, image: str, file: str) -> list[str]:
        return ["apptainer", "inspect", "--labels", file]


class Docker(Runtime):
    program, joins_slurm = "docker", False
    gpus, group = "--gpus=all", "video"

    def launch(self, request: Request) -> Launch:
        if is_path(request.image):
            raise Failure(f"{self.program} cannot run the file {request.image}", "name an image in a registry")
        tool, job = self.program, request.owner.partition("/")[0]
        image = request.name if request.installed else reference(request.image)
        words = [tool, "run", f"--name={request.unique}", f"--label=srtslurm={job}", "--init", "--interactive"]
        words += ["--network=host", "--ipc=host", "--ulimit=memlock=-1", "--entrypoint=/bin/sh"]
        words += ["--user=0"] * bool(request.name) + ["--rm"] * (not request.installs) + [self.gpus] * request.nvidia
        # Docker 29 allows 1,024 open files. Without the fabric's devices, NCCL falls back to sockets and says nothing.
        words.append(f"--ulimit=nofile={resource.getrlimit(resource.RLIMIT_NOFILE)[0]}")
        devices = dict.fromkeys([*request.devices, *[RDMA] * Path(RDMA).is_dir()])
        words += [f"--device={device}" for device in devices]
        # ROCm's device files belong to that group, and its runtime makes calls that the default profile blocks.
        words += [f"--group-add={self.group}", "--security-opt=seccomp=unconfined"] * bool(request.devices)
        words += [f"--volume={_bind(mount)}" for mount in request.mounts]
        words += [f"--env={name}" for name in request.command.carriers]
        run = shlex.join([*words, *self.args, image, "-c", request.command.script])
        # Killing the client leaves the container running, so it is removed by name.
        remove = [tool, "rm", "--force", request.unique]
        at_exit = {"0": ["/bin/sh", "-c", f"{tool} ps -aq --filter label=srtslurm={job} | xargs -r {tool} rm --force"]}
        at_exit.update(self._return_files(request))
        if not request.installs:
            return Launch(f"exec {run}", after=remove, at_exit=at_exit)
        # The saved image would otherwise keep the task's environment, secrets and all.
        blanks = [f'--change=ENV {name}=""' for name in request.command.carriers]
        save = shlex.join([tool, "commit", *blanks, request.unique, request.name])
        return Launch(f"{run} && {save} && {shlex.join(remove)}", after=remove, at_exit=at_exit)

    def removal(self, name: str, scratch: str) -> list[str]:
        return [self.program, "rmi", "--force", name]

    def _return_files(self, request: Request) -> dict[str, list[str]]:
        """What root wrote in a container goes back to the user, who could not otherwise remove it."""
        ours = [mount for mount in request.mounts if mount.target in INSIDE.values()]
        run = [self.program, "run", "--rm", "--user=0", "--entrypoint=chown", *(f"--volume={_bind(m)}" for m in ours)]
        chown = ["-hR", f"--reference={INSIDE[tokens.ZIPAPP]}", INSIDE[tokens.LOGS], INSIDE[tokens.SCRATCH]]
        return {f"1-{short_hash(ours)}": [*run, reference(request.image), *chown]}

    def inspect(self, image: str, file: str) -> list[str]:
        return [self.program, "image", "inspect", "--format={{.RepoDigests}} {{.Id}}", reference(image)]


class Podman(Docker):
    program = "podman"
    gpus, group = "--device=nvidia.com/gpu=all", "keep-groups"  # without root, only the user's own groups count


RUNTIMES = {"none": Runtime, "pyxis": Pyxis, "apptainer": Apptainer, "docker": Docker, "podman": Podman}


def _bind(mount: Mount) -> str:
    return ":".join(filter(None, (mount.source, mount.target, mount.flags)))


def plain(mount: Mount, scratch: str) -> Mount:
    """Runtimes split paths at commas and colons, and pyxis hands them to a shell, so an odd source goes by a link."""
    if _ODD.search(mount.target + mount.flags):
        raise Failure(f"{mount.target!r} cannot be a mount point", "use only letters, digits and /._+@=- in it")
    return replace(mount, source=f"{scratch}/link-{short_hash(mount.source)}") if _ODD.search(mount.source) else mount

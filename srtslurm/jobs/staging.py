"""What `srtslurm setup` keeps ready for compute nodes, so that a job needs no internet.

TOOLS/ARCH/python      starts an interpreter with the load generator's libraries
TOOLS/ARCH/bin/        programs, first on a job's PATH
TOOLS/ARCH/packages/   what those two lead to
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.rundir.files import publish
from srtslurm.site.cluster import Cluster

LIBRARIES = ("httptools", "jinja2", "msgspec", "numpy", "pyarrow", "tokenizers", "uvloop")
PROGRAMS = ("etcd", "nats-server", "nginx")  # conda-forge's packages have the same names
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
OUR_VERSION = "{}.{}".format(*sys.version_info)


def root(cluster: Cluster) -> Path:
    default = f"{os.environ.get('XDG_DATA_HOME') or '~/.local/share'}/srtslurm"
    return Path(os.path.expandvars(cluster.tools_dir or default)).expanduser().absolute()


def pythons(cluster: Cluster) -> dict[str, str]:
    """An interpreter with the load generator's libraries, by architecture."""
    staged = {path.parent.name: str(path) for path in root(cluster).glob("*/python")}
    return {platform.machine(): sys.executable} | staged


def stage_python(cluster: Cluster, architecture: str, nodes_version: str = "") -> Path:
    """Stage the load generator's libraries, for the nodes' own Python of that version or else for a fetched one."""
    import importlib.metadata

    folder = root(cluster) / architecture
    version = nodes_version or OUR_VERSION
    libraries = folder / "packages" / f"libraries-{version}"
    # The versions that run here, where they exist for that Python, so that measurements agree.
    wanted = [f"{name}<={importlib.metadata.version(name)}" for name in LIBRARIES]
    options = [f"--python={sys.executable}", f"--target={libraries}", "--only-binary=:all:"]
    options += [f"--python-version={version}", f"--python-platform={architecture}-manylinux_2_28"]
    _uv("pip", "install", *options, *wanted)
    interpreter = cluster.python if nodes_version else str(_fetch_python(folder / "packages", architecture))
    launcher = f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(libraries))} exec {shlex.quote(interpreter)} -s "$@"\n'
    publish(folder / "python", launcher.encode(), 0o777)
    return folder / "python"


def stage_programs(cluster: Cluster, architecture: str) -> Iterator[tuple[str, str]]:
    """Stage each program that the nodes lack. Yields its name, and the reason if that failed."""
    folder = root(cluster) / architecture
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    for name in PROGRAMS:
        link = folder / "bin" / name
        native = architecture == platform.machine() and shutil.which(name)
        problem = ""
        if not (name in cluster.binaries or link.exists() or native):
            try:
                program = _conda(folder / "packages" / name, architecture, package=name, program=name)
            except UserError as error:
                problem = f"{error}; put a build for {architecture} at {link}"
            else:
                link.unlink(missing_ok=True)
                link.symlink_to(program)
        yield name, problem


def _fetch_python(packages: Path, architecture: str) -> Path:
    name = f"python{OUR_VERSION}"
    try:
        if shutil.which("micromamba"):
            return _conda(packages / name, architecture, f"python={OUR_VERSION}", name)
        build = f"cpython-{OUR_VERSION}-linux-{architecture}-gnu"
        _uv("python", "install", "--no-bin", f"--install-dir={packages}", build)
    except UserError as error:
        raise UserError(f"{error}\nTo use the nodes' own Python, give its version with --python-version") from None
    return max(packages.glob(f"cpython-*/bin/{name}"))


def _conda(prefix: Path, architecture: str, package: str, program: str) -> Path:
    """Install a package of conda-forge's, and return the path of its program."""
    if not shutil.which("micromamba"):
        raise UserError("micromamba, which would fetch it from conda-forge, is not installed")
    if not prefix.exists():
        source = ("--override-channels", "--channel=conda-forge", f"--platform={CONDA_PLATFORMS[architecture]}")
        try:
            failure = f"micromamba could not install {package} for {architecture}"
            _run(failure, "micromamba", "create", "--yes", f"--prefix={prefix}", *source, package)
        except BaseException:
            shutil.rmtree(prefix, ignore_errors=True)
            raise
    # conda-forge's bin/nginx is a script that looks for sbin/nginx from where it was called, so a link to it fails.
    for path in (prefix / "sbin" / program, prefix / "bin" / program):
        if path.exists():
            return path
    raise UserError(f"{prefix} holds no {program}")


def _uv(*arguments: str) -> None:
    # Copies, not links into uv's cache, which the nodes may not see.
    _run("uv failed", sys.executable, "-m", "uv", *arguments, UV_LINK_MODE="copy")


def _run(failure: str, *argv: str, **env: str) -> None:
    done = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, check=False)
    if done.returncode:
        ending = " ".join(done.stderr.strip().splitlines()[-3:])
        raise UserError(f"{failure} ({' '.join(ending.split())})")

"""Other projects' programs: found on the PATH, unpacked from the site's cache, or installed on this node.

`evals.tools PROGRAM any|exact PACKAGE...` is the step that fills a program's entry in the cache.
"""

from __future__ import annotations

import fcntl
import importlib.util
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from srtslurm.cache.entries import digest
from srtslurm.cache.fill import DRAFT_VARIABLE
from srtslurm.cache.store import Cache
from srtslurm.errors import UserError
from srtslurm.evals.common import execute
from srtslurm.evals.spec import Tool

# One file, since an install has tens of thousands and a shared file system is slow at each.
_ARCHIVE = f"packages-{sys.implementation.cache_tag}.tar"


@dataclass(frozen=True)
class Program:
    command: list[str]
    python: str  # an interpreter that has its packages


def provide(tool: Tool, scratch: str) -> Program:
    """Make a tool ready to run. Steps that share `scratch` do the work once."""
    if found := _on_path(tool):
        return Program([found], _interpreter_of(Path(found)))
    home = Path(scratch, f"{tool.program}-{digest(tool.packages, sys.executable, sys.version)}")
    home.mkdir(exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            _build(tool, home)
            (home / "installed").touch()
    python = str(home / "bin/python")
    return Program([python, str(home / "packages/bin" / tool.program)], python)


def _on_path(tool: Tool) -> str | None:
    return None if tool.exact else shutil.which(tool.program)


def _interpreter_of(script: Path) -> str:
    beside = script.resolve().with_name("python")
    if beside.exists():
        return str(beside)
    with script.open(errors="replace") as text:
        return text.readline().removeprefix("#!").split()[0]


def _build(tool: Tool, home: Path) -> None:
    """Make an environment that has the tool's packages and none of the image's."""
    packages = home / "packages"
    shutil.rmtree(packages, ignore_errors=True)
    # Images often lack ensurepip, so the installer works from outside the environment.
    execute([sys.executable, "-m", "venv", "--without-pip", str(home)], f"install {tool.program}", _fix(tool))
    entry = Cache(Path(tool.cache)).find(tool.entry) if tool.entry else None
    if entry and (entry / _ARCHIVE).exists():
        execute(["tar", "-xf", str(entry / _ARCHIVE), "--no-same-owner", "-C", str(home)], "unpack it", "free the disk")
    else:
        _install(tool, packages)
    site_packages = next(home.glob("lib/*/site-packages"))
    (site_packages / "tool.pth").write_text(f"import site; site.addsitedir({str(packages)!r})\n")


def _install(tool: Tool, folder: Path) -> None:
    if importlib.util.find_spec("pip"):  # first, as a site's index is usually set up for it alone
        installer = [sys.executable, "-m", "pip", "install", "--no-compile"]
    else:
        uv = ["uv"] if shutil.which("uv") else [sys.executable, "-m", "uv"]
        installer = [*uv, "pip", "install", "--python", sys.executable]
    argv = [*installer, "--quiet", "--target", str(folder), "--", *tool.packages]
    execute(argv, f"install {' and '.join(tool.packages)}", _fix(tool))


def _fix(tool: Tool) -> str:
    return f"without a package index, or with a Python that it does not support, put {tool.program} on the PATH"


def fetch(tool: Tool, draft: Path) -> None:
    if _on_path(tool):
        return
    with tempfile.TemporaryDirectory() as folder:
        _install(tool, Path(folder, "packages"))
        with tarfile.open(draft / _ARCHIVE, "w", dereference=True) as archive:
            archive.add(Path(folder, "packages"), "packages")


if __name__ == "__main__":
    program, choice, *requirements = sys.argv[1:]
    try:
        fetch(Tool(program, tuple(requirements), exact=choice == "exact"), Path(os.environ[DRAFT_VARIABLE]))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")

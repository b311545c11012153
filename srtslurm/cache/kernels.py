"""Keeps compiled kernels from one job to the next.

    cache.kernels restore CACHE FOLDER LABEL KEY...      in a worker's container, just before it starts
    cache.kernels publish CACHE FOLDER... [autotuning]   on their host, once the deployment has generated a token

Compilers corrupt a folder that several workers share, so each worker gets a copy of its own on its node. An entry never
changes: a worker that has compiled more publishes a later one, and the latest is the one restored.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import platform
import re
import shutil
import sys
import tarfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from srtslurm.cache.entries import digest
from srtslurm.cache.store import LIMIT_VARIABLE, Cache
from srtslurm.errors import UserError
from srtslurm.rundir import records

RESTORED_FACT = {"restored_kernel_files": r"^srtslurm: restored (\d+) files of compiled kernels"}  # see Step.log_facts
LARGEST_BYTES = 4 << 30  # past this, unpacking starts to cost what compiling would

_ARCHIVE = "kernels.tar"  # one file, as shared file systems are slow with many
_LAUNCH_VARIABLE = "SRTSLURM_STEP"  # the supervisor gives all the tasks of one launch the same value
_AUTOTUNING = re.compile(r"autotun|\.best_config$")
_TEMPORARY = re.compile(r"(^|/)(tmp|locks)/|\.(lock|tmp)$")
_UNKNOWN_PIN = re.compile(r"run-[0-9a-f]+")


@dataclass(frozen=True)
class WorkerCopy:
    """What a worker's folder held when it last agreed with the cache."""

    prefix: str  # of the names of its entries
    label: str
    launch: str
    files: tuple[str, ...]


def restore(cache: Cache, folder: Path, label: str, key: list[str]) -> int:
    """Fill a worker's folder from the cache, and return the number of files."""
    # Where no registry gave a digest, the image is known by its name and its packages.
    known = [part for part in key if not _UNKNOWN_PIN.fullmatch(part)]
    prefix = f"kernels/{digest(known, _installed_packages(), _processor())}-"
    launch = os.environ.get(_LAUNCH_VARIABLE, "")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # MPI ranks on a node share a copy, which the first of them makes
        with contextlib.suppress(FileNotFoundError, records.DamagedFileError):
            copy = records.read(WorkerCopy, _note(folder))
            if launch and copy.launch == launch:
                return len(copy.files)
        _empty(folder)  # an earlier launch may have been killed while compiling
        try:
            _unpack_latest(cache, prefix, folder)
        except (OSError, tarfile.TarError) as error:
            print(f"srtslurm: the cached kernels are unusable, and are ignored: {error}")
            _empty(folder)
        copy = WorkerCopy(prefix, label, launch, tuple(_files(folder)))
        records.write(_note(folder), copy)
    return len(copy.files)


def publish(cache: Cache, folders: list[Path], autotuning: bool) -> str:
    """Put the kernels of some like workers in the cache if they have compiled any, and say what was done."""
    copy = records.read(WorkerCopy, _note(folders[0]))
    earlier = cache.names(copy.prefix)
    if earlier:
        cache.find(earlier[-1])  # notes its use, which a container may not write
    files: dict[str, Path] = {}
    for folder in folders:
        for name in _files(folder):
            if autotuning or not _AUTOTUNING.search(name):
                files.setdefault(name, folder / name)
    if set(files) <= set(copy.files):
        return "no kernel is new"
    if sum(path.lstat().st_size for path in files.values()) > LARGEST_BYTES:
        return f"the kernels take over {LARGEST_BYTES >> 30} GiB, so the new ones are not kept"
    entry = f"{copy.prefix}{time.time_ns():020}"
    with cache.write(entry, copy.label) as draft, tarfile.open(draft / _ARCHIVE, "w", dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, name)
    for name in earlier[:-1]:  # the last may be being unpacked at this moment
        cache.remove(name)
    records.write(_note(folders[0]), replace(copy, files=tuple(files)))
    return f"kept {len(files)} files of compiled kernels"


def _unpack_latest(cache: Cache, prefix: str, folder: Path) -> None:
    entry = next(filter(None, map(cache.find, reversed(cache.names(prefix)))), None)
    if entry is None:
        return
    with tarfile.open(entry / _ARCHIVE) as archive:
        for member in archive:
            content = archive.extractfile(member) if member.isfile() else None
            if content is None or member.name.startswith("/") or ".." in member.name.split("/"):
                raise tarfile.TarError(f"{member.name} is not a file of the archive's own")
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(member.mode & 0o755 | 0o644)
            os.utime(path, (member.mtime, member.mtime))  # ninja builds again what seems to have changed


def _files(folder: Path) -> list[str]:
    """The regular files. Links lead into the image, and their makers make them again."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    names = [str(path.relative_to(folder)) for path in paths if path.is_file() and not path.is_symlink()]
    return sorted(name for name in names if not _TEMPORARY.search(name))


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)


def _note(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.json")


def _installed_packages() -> list[str]:
    """The names of their metadata folders hold their versions, and are far quicker to read than the metadata."""
    folders = [Path(entry) for entry in sys.path if Path(entry).is_dir()]
    return sorted({path.name for folder in folders for path in folder.glob("*.*-info")})


def _processor() -> list[str]:
    """Host code is compiled for the features of the processor at hand."""
    features = None
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as info:
        features = re.search(r"^(?:flags|Features)\s*:(.*)", info.read(8192), re.M)
    return [platform.machine(), features[1] if features else ""]


def main(arguments: list[str]) -> int:
    action, root, folder, *rest = arguments
    cache = Cache(Path(root), int(os.environ.get(LIMIT_VARIABLE, 0)))
    try:
        if action == "restore":
            print(f"srtslurm: restored {restore(cache, Path(folder), rest[0], rest[1:])} files of compiled kernels")
        else:
            folders = [Path(word) for word in (folder, *rest) if word != "autotuning"]
            print(publish(cache, folders, autotuning="autotuning" in rest))
    except (UserError, OSError) as error:
        print(f"srtslurm: going on without the kernel cache: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

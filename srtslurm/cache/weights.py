"""Reads a model's weights into the page cache, in order, while the containers start: `cache.weights FOLDER`.

Engines touch memory-mapped files in scattered pieces, which Lustre serves at a small fraction of its speed. A line on
standard input stops the reading.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MEMORY_SHARE = 0.5  # of what is free; a checkpoint that did not fit would evict its own beginning
READERS = 16
_BLOCK_BYTES = 8 << 20
_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")  # engines take the first kind that they find
# Each version of cgroups: where it is mounted, and the files of a group's limit and use.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def weight_files(folder: Path) -> list[Path]:
    for pattern in _PATTERNS:
        if files := list(folder.glob(pattern)):
            return sorted(files, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(9), path.name))
    return []


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that this node has available, within the limit of every cgroup that the job is in."""
    available = re.search(r"^MemAvailable:\s*(\d+) kB", (root / "proc/meminfo").read_text(), re.M)
    free = int(available[1]) << 10 if available else 0
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit_file, use_file = _CGROUPS[controllers]
        own_group = Path(own.lstrip("/"))
        for group in (root / mount / each for each in (own_group, *own_group.parents)):
            with contextlib.suppress(OSError, ValueError):  # the limit may be "max"
                free = min(free, int((group / limit_file).read_text()) - int((group / use_file).read_text()))
    return max(free, 0)


def read_ahead(files: list[Path], most_bytes: int, stop: threading.Event) -> int:
    """Read the first `most_bytes` of these files, and return how many were read."""
    portions = {}
    for file in files:
        size = min(file.stat().st_size, most_bytes)
        most_bytes -= size
        if size:
            portions[file] = size
    with ThreadPoolExecutor(READERS) as pool:
        return sum(pool.map(lambda file: _read(file, portions[file], stop), portions))


def _read(path: Path, size: int, stop: threading.Event) -> int:
    block = memoryview(bytearray(min(size, _BLOCK_BYTES)))
    done = 0
    with path.open("rb", buffering=0) as file:
        while done < size and not stop.is_set() and (count := file.readinto(block[: size - done])):
            done += count
    return done


def main(folder: Path) -> int:
    stop = threading.Event()

    def stop_when_told() -> None:
        if os.read(0, 1):
            stop.set()

    threading.Thread(target=stop_when_told, daemon=True).start()
    began = time.monotonic()
    try:
        files = weight_files(folder)
        total = sum(file.stat().st_size for file in files)
        done = read_ahead(files, int(free_memory() * MEMORY_SHARE), stop)
    except OSError as error:
        print(f"going on without reading ahead: {error}")
    else:
        print(f"read {done / 1e9:.2f} of {total / 1e9:.2f} GB ahead in {time.monotonic() - began:.1f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

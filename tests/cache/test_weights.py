"""Reading weights ahead, as the page cache shows it."""

import ctypes
import mmap
import os
import threading

import numpy as np
import pytest

from srtslurm.cache import weights

MB = 1 << 20


def resident_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        pages = (ctypes.c_ubyte * (len(mapping) // mmap.PAGESIZE))()
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)), pages) == 0
    return float((np.frombuffer(pages, np.uint8) & 1).mean())


@pytest.fixture
def cold_model(tmp_path):
    """Three shards, in order, and the same weights in another format."""
    files = [tmp_path / name for name in ("m-1.safetensors", "m-2.safetensors", "m-10.safetensors", "m.bin")]
    for path in files:
        with path.open("wb") as file:
            file.write(bytes(8 * MB))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if any(map(resident_share, files)):
        pytest.skip("the temporary folder is in memory")
    return files


@pytest.mark.parametrize(("bound_mb", "resident"), [(100, [1, 1, 1, 0]), (16, [1, 1, 0, 0]), (0, [0, 0, 0, 0])])
def test_the_weights_become_resident_in_order_up_to_the_bound(cold_model, tmp_path, bound_mb, resident):
    done = weights.read_ahead(weights.weight_files(tmp_path), bound_mb * MB, threading.Event())
    assert list(map(resident_share, cold_model)) == resident and done == sum(resident) * 8 * MB


def test_it_stops_when_told_and_within_a_file(cold_model):
    stop = threading.Event()
    assert weights.read_ahead(cold_model, 9 * MB, stop) == 9 * MB
    stop.set()
    assert weights.read_ahead(cold_model, 100 * MB, stop) == 0


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/job/step", {}, 1024_000),
        ("0::/job/step", {"job/memory.max": 5000, "job/memory.current": 1000, "job/step/memory.max": "max"}, 4000),
        (
            "3:cpu:/\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 900, "memory/job/memory.usage_in_bytes": 0},
            900,
        ),
    ],
)
def test_free_memory_is_the_least_of_the_nodes_and_the_jobs(tmp_path, membership, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemAvailable:  1000 kB", "proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert weights.free_memory(tmp_path) == free

"""The kernel cache, driven by the wrapper and the step that a plan has for it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from srtslurm.cache import kernels
from srtslurm.cache.store import Cache
from srtslurm.jobs.zipapp import zipapp
from srtslurm.rundir import tokens
from tests.planning.recipes import Planner

# A worker that compiles what it lacks, and says what it found.
ENGINE = """
mkdir -p "$TRITON_CACHE_DIR" && cd "$TRITON_CACHE_DIR" && echo found $(ls)
for name in "$@"; do [ -f "$name" ] || echo "code of $name" > "$name"; done
"""


class Site:
    def __init__(self, folder, archive):
        self.folder, self.archive = folder, archive
        self.cache = Cache(folder / "cache")

    def steps(self, **changes):
        return Planner(self.folder).steps(**changes)

    def start(self, words, node, pin="sha256:1", **options):
        values = {tokens.SCRATCH: self.folder / node, tokens.ZIPAPP: self.archive, tokens.CACHE: self.cache.root}
        values[tokens.HOST_PYTHON] = sys.executable
        words = [tokens.PATTERN.sub(lambda match: str(values.get(match[0], pin)), word) for word in words]
        words = [str(self.cache.root) if word == tokens.CACHE_INSIDE else word for word in words]
        words = [word.replace("/srtslurm/kernels", f"{self.folder / node}/kernels/decode-0") for word in words]
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | options.pop("env", {})
        return subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True, **options)

    def worker(self, steps, node, *needs, **options):
        return self.start([*steps["decode-0"].wrapper, "sh", "-c", ENGINE, "engine", *needs], node, **options)

    def run(self, steps, node, *needs, **options):
        """Start a worker and publish its kernels. Return those that it found."""
        said = self.worker(steps, node, *needs, **options).communicate()[0]
        self.start(steps["keep-kernels-decode"].argv, node).communicate()
        found = re.search(r"^found(.*)", said, re.M)[1].split()
        assert int(re.search(steps["decode-0"].log_facts["restored_kernel_files"], said, re.M)[1]) == len(found)
        return found


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "srtslurm.pyz"
    path.write_bytes(zipapp())
    return path


@pytest.fixture
def site(tmp_path, archive):
    return Site(tmp_path, archive)


@pytest.mark.slow
def test_twenty_workers_start_together_and_one_is_killed_while_publishing(site):
    steps, names = site.steps(), [f"k{number:02}" for number in range(30)]
    workers = [site.worker(steps, f"n{node}", *names) for node in range(20)]
    assert all("found\n" in worker.communicate()[0] for worker in workers)
    with (site.folder / "n0/kernels/decode-0/files/triton/k15").open("ab") as file:
        file.truncate(2 << 30)  # so that there is time to kill it
    with site.start(steps["keep-kernels-decode"].argv, "n0") as doomed:
        while not any(path.stat().st_size for path in site.cache.root.glob(".drafts/*/kernels.tar")):
            assert doomed.poll() is None
        doomed.send_signal(signal.SIGKILL)
    assert site.run(steps, "next") == []
    publishers = [site.start(steps["keep-kernels-decode"].argv, f"n{node}") for node in range(1, 20)]
    late = [site.worker(steps, f"late{node}") for node in range(3)]
    assert all(worker.communicate()[0].split("found")[1].split() in ([], names) for worker in late)
    assert all(publisher.communicate()[0].startswith("kept 30 files") for publisher in publishers)
    assert site.run(steps, "second") == names
    assert (site.folder / "second/kernels/decode-0/files/triton/k15").read_text() == "code of k15\n"


@pytest.mark.slow
def test_kernels_are_found_again_only_for_the_same_image_packages_and_gpu(site):
    steps = site.steps(resources={"gpu_type": "h100"})
    assert site.run(steps, "a", "gemm", "gemm.autotune.json") == []
    assert site.run(steps, "b", "attention") == ["gemm"]
    assert site.run(steps, "c") == ["attention", "gemm"]
    assert len(site.cache.entries()) == 2
    assert site.run(steps, "d", pin="sha256:2") == []
    assert site.run(site.steps(resources={"gpu_type": "b200"}), "e") == []
    (site.folder / "more/deep_gemm-2.0.dist-info").mkdir(parents=True)
    assert site.run(steps, "f", env={"PYTHONPATH": str(site.folder / "more")}) == []


def test_autotuning_is_kept_only_when_asked_for(site):
    steps = site.steps(startup={"reuse_autotuning": True})
    site.run(steps, "a", "gemm.autotune.json")
    assert site.run(steps, "b") == ["gemm.autotune.json"]
    assert site.run(site.steps(), "c") == []


def test_the_workers_of_one_node_are_published_together(tmp_path):
    cache, folders = Cache(tmp_path / "cache"), [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        kernels.restore(cache, folder, "label", ["key"])
        (folder / "gemm").touch()
        (folder / f"graph-{folder.name}").touch()
    kernels.publish(cache, folders, autotuning=False)
    assert kernels.restore(cache, tmp_path / "c", "label", ["key"]) == 3


def test_a_variable_that_is_already_set_wins(site):
    site.worker(site.steps(), "a", "gemm", env={"TRITON_CACHE_DIR": str(site.folder / "own")}).communicate()
    assert (site.folder / "own/gemm").exists()


def test_ranks_share_a_copy_and_a_damaged_entry_is_a_cold_start(tmp_path, monkeypatch):
    cache, folder = Cache(tmp_path / "cache"), tmp_path / "worker"
    monkeypatch.setenv("SRTSLURM_STEP", "job/1/")
    kernels.restore(cache, folder, "label", ["key"])
    (folder / "gemm").write_bytes(bytes(2000))
    os.utime(folder / "gemm", (5, 5))
    kernels.restore(cache, folder, "label", ["key"])
    assert kernels.publish(cache, [folder], autotuning=False).startswith("kept 1")
    assert kernels.publish(cache, [folder], autotuning=False) == "no kernel is new"
    monkeypatch.setenv("SRTSLURM_STEP", "job/2/")
    (folder / "half-written").touch()
    assert kernels.restore(cache, folder, "label", ["key"]) == 1 and (folder / "gemm").stat().st_mtime == 5
    (archive,) = cache.root.glob("kernels/*/kernels.tar")
    archive.write_bytes(b"x" * archive.stat().st_size)
    assert kernels.restore(cache, tmp_path / "other", "label", ["key"]) == 0

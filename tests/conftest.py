"""Fixtures for every suite: the command line, the Slurm test cluster, and the reference material."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
MINI_SLURM = ROOT / "tests/tools/mini-slurm"


def unavailable(reason):
    """CI must not pass by skipping what it was set up to run."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@dataclass(frozen=True)
class SlurmCluster:
    path: Path

    @property
    def env(self):
        return {"SLURM_CONF": str(self.path / "slurm.conf")}

    def run(self, *argv):
        """The output of a Slurm command on this cluster."""
        return subprocess.check_output([str(word) for word in argv], env=os.environ | self.env, text=True).strip()

    def drain(self):
        """Cancel what a test left in the queue, so that the next one has every node."""
        deadline = time.monotonic() + 60
        while (jobs := self.run("squeue", "-h", "-o", "%A").split()) and time.monotonic() < deadline:
            self.run("scancel", "--quiet", *jobs)
            time.sleep(0.5)


@contextlib.contextmanager
def start_cluster(accounting=False, nodes=18):
    needed = ["slurmctld", "munged", "ip"] + ["slurmdbd", "mariadbd"] * accounting
    missing = [name for name in needed if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")]
    if missing or os.geteuid():
        unavailable(f"the test cluster needs root and {', '.join(needed)}; see .ci/run")
    path = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # short, as it holds sockets
    env = os.environ | {"MINI_SLURM_NETNS": "1", "MINI_SLURM_ACCT": str(int(accounting))}
    started = subprocess.run([MINI_SLURM, "start", path, str(nodes), "4"], env=env, capture_output=True, text=True)
    if started.returncode:
        unavailable(f"the test cluster did not start: {started.stderr}")
    try:
        yield SlurmCluster(path)
    finally:
        subprocess.run([MINI_SLURM, "stop", path], check=True)
        shutil.rmtree(path)


@pytest.fixture(scope="session")
def cluster_without_accounting():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster_with_accounting():
    with start_cluster(accounting=True) as cluster:
        yield cluster


def use(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.env["SLURM_CONF"])
    yield cluster
    cluster.drain()


@pytest.fixture
def slurm(cluster_without_accounting, monkeypatch):
    """Points SLURM_CONF at 18 nodes of 4 GPUs, each with its own network. They start once a session; sacct fails."""
    yield from use(cluster_without_accounting, monkeypatch)


@pytest.fixture
def slurm_with_accounting(cluster_with_accounting, monkeypatch):
    """The same on a second cluster, where sacct works."""
    yield from use(cluster_with_accounting, monkeypatch)


@pytest.fixture(scope="session")
def shared():
    """The folder of published recipes and results that lies beside the repository."""
    path = ROOT.parent / "shared"
    if not path.is_dir():
        unavailable(f"{path} is absent")
    return path


@pytest.fixture(scope="session")
def tool():
    """tool("dynamo") is the folder that `make .tools/dynamo` builds."""

    def find(name):
        if not (ROOT / ".tools" / name).exists():
            unavailable(f"run `make .tools/{name}` first")
        return ROOT / ".tools" / name

    return find


@dataclass(frozen=True)
class Cli:
    cwd: Path

    def start(self, *args, env=None, **options):
        """Start `srtslurm ARGS`, with `env` added to the environment."""
        return subprocess.Popen(
            [Path(sys.executable).with_name("srtslurm"), *map(str, args)],
            env=os.environ | (env or {}),
            text=True,
            **{"cwd": self.cwd, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def __call__(self, *args, status=0, timeout=240, **options):
        """Run it to its end, and require that exit status (any, if None) and no traceback."""
        with self.start(*args, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except BaseException:
                process.terminate()
                raise
        assert "Traceback" not in stderr, stderr
        assert status in (None, process.returncode), f"exit status {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the installed command in `tmp_path`, away from the developer's own cluster file."""
    monkeypatch.delenv("SRTSLURM_CONFIG", raising=False)
    return Cli(tmp_path)

"""Fixtures for every suite: the command line, the Slurm test cluster, and the reference material."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
MINI_SLURM = ROOT / "tests/tools/mini-slurm"


def pytest_configure():
    """A shell ignores Ctrl-C for what it starts in the background, and so would all that the tests start."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def unavailable(reason):
    """CI must not pass by skipping what it was set up to run."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def delete_live(folder):
    """Delete a folder that a job may still be writing to."""
    while folder.exists():
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class SlurmCluster:
    """A site as strict as a real one, which tests/tools/mini-slurm describes. Its jobs run as the user `tester`."""

    path: Path

    @property
    def env(self):
        return {
            "SLURM_CONF": str(self.path / "slurm.conf"),
            "PATH": f"{self.path}/bin:{os.environ['PATH']}",
            "USER": "tester",
            "LOGNAME": "tester",
        }

    @property
    def login_address(self):
        """This machine's address on the cluster's own network."""
        return (self.path / "gateway").read_text().strip()

    @property
    def version(self):
        return tuple(int(part) for part in self.run("sinfo", "--version").split()[1].split(".")[:2])

    def run(self, *argv):
        """The output of a Slurm command on this cluster. scontrol and sacctmgr are run by its administrator."""
        words = [str(word) for word in argv]
        if words[0] in ("scontrol", "sacctmgr") and (self.path / "as-admin").exists():
            words = [self.path / "as-admin", *words]
        return subprocess.check_output(words, env=os.environ | self.env, text=True).strip()

    def daemon(self, name):
        """The process id of `ctl`, or of a node's slurmd."""
        lines = (self.path / "mini-slurm.pids").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def use(self, monkeypatch):
        """Point Slurm's commands, and so srtslurm, at this cluster."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def drain(self):
        """Cancel what a test left in the queue, so that the next one has every node."""
        deadline = time.monotonic() + 60
        while (jobs := self.run("squeue", "-h", "-o", "%A").split()) and time.monotonic() < deadline:
            self.run("scancel", "--quiet", *jobs)
            time.sleep(0.2)


def slurm_release():
    """The folder of the Slurm that SRTSLURM_TEST_SLURM names: 24.11, newest, or `system` for this machine's own."""
    name = os.environ.get("SRTSLURM_TEST_SLURM", "24.11")
    if name == "system":
        return ""
    folder = ROOT / ".tools" / f"slurm-{name}"
    if not folder.is_dir():
        unavailable(f"run `make .tools/{folder.name}` first")
    return str(folder)


@contextlib.contextmanager
def start_cluster(accounting=False, nodes=18, block=None, settings="", plugins=""):
    """`block` is the number of nodes in each block; `settings` is added to slurm.conf, and `plugins` to plugstack."""
    needed = ["slurmctld", "munged", "ip"]
    if accounting:
        needed += ["slurmdbd", "mariadbd"]
    missing = [name for name in needed if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")]
    if missing or os.geteuid():
        unavailable(f"the test cluster needs root and {', '.join(needed)}; see .ci/run")
    lent = {str(folder.resolve()) for folder in (ROOT, ROOT / ".tools", Path(tempfile.gettempdir())) if folder.exists()}
    env = {
        "MINI_SLURM_SITE": "1",
        "MINI_SLURM_ROOT": slurm_release(),
        "MINI_SLURM_ACCT": str(int(accounting)),
        "MINI_SLURM_BLOCK": str(block or nodes),
        "MINI_SLURM_CONF": settings,
        "MINI_SLURM_SPANK": plugins,
        "MINI_SLURM_LEND": ":".join(lent),
        "MINI_SLURM_OWNER": str(os.getpid()),
    }
    path = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # short, as it holds sockets
    start = [MINI_SLURM, "start", path, str(nodes), "4"]
    started = subprocess.run(start, env=os.environ | env, capture_output=True, text=True)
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


@pytest.fixture
def slurm(cluster_with_accounting, monkeypatch):
    """Points Slurm's commands at 18 nodes of 4 GPUs, each with its own network. They start once a session."""
    cluster_with_accounting.use(monkeypatch)
    yield cluster_with_accounting
    cluster_with_accounting.drain()


@pytest.fixture(autouse=True)
def nothing_remembered_of_slurm():
    if limits := sys.modules.get("srtslurm.jobs.limits"):
        limits.forget()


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
        """Start `srtslurm ARGS`, with `env` added to the environment. At a test site, its ordinary user does."""
        env = os.environ | (env or {})
        argv = [Path(sys.executable).with_name("srtslurm"), *map(str, args)]
        as_user = Path(env.get("SLURM_CONF", "/")).parent / "as-user"
        if as_user.exists():
            argv.insert(0, as_user)
        return subprocess.Popen(
            argv,
            env=env,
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

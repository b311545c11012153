"""Runs hand-built jobs under a real supervisor, on the oldest Python that it supports where there is one."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from srtslurm.rundir import records, tokens
from srtslurm.rundir.facts import Facts, LoadFacts, LoadKind
from srtslurm.rundir.files import write_json
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Manifest
from srtslurm.rundir.points import read_point
from srtslurm.rundir.steps import Job, Plan, Probe, Step

ROOT = Path(__file__).resolve().parents[2]
STANDIN = (sys.executable, "-S", str(Path(__file__).with_name("standin.py")))
MAIN = 'import runpy, sys\nrunpy.run_module("srtslurm." + sys.argv.pop(1), run_name="__main__", alter_sys=True)\n'


@pytest.fixture(scope="session")
def python():
    """SRTSLURM_TEST_PYTHON, or a Python 3.9 from `make .tools/python3.9` or the PATH, or else this one."""
    choices = (os.environ.get("SRTSLURM_TEST_PYTHON", ""), ROOT / ".tools/python3.9/bin/python", "python3.9")
    for choice in filter(None, map(shutil.which, choices)):
        found = subprocess.run([choice, "-c", "import sys; print(sys.executable)"], capture_output=True, text=True)
        if found.returncode == 0:
            return found.stdout.strip()
    return sys.executable


@pytest.fixture(scope="session")
def zipapp(tmp_path_factory, python):
    """Nothing but the supervisor, which shows that it needs nothing else."""
    path = tmp_path_factory.mktemp("zipapp") / "srtslurm.pyz"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__main__.py", MAIN)
        archive.writestr("srtslurm/__init__.py", "")
        for name in ("errors.py", "web.py"):
            archive.write(ROOT / "srtslurm" / name, f"srtslurm/{name}")
    add = "import sys, zipfile\nwith zipfile.PyZipFile(sys.argv[1], 'a') as z: z.writepy(sys.argv[2], 'srtslurm')"
    for package in ("rundir", "cache", "runtime"):
        tree = shutil.copytree(ROOT / "srtslurm" / package, path.with_name(package))
        subprocess.run([python, "-c", add, path, tree], check=True)
    return path


class Rig:
    def __init__(self, path, python, zipapp, cluster=None):
        self.python, self.zipapp, self.cluster = python, zipapp, cluster
        self.child, self.job_id, self.mark = None, "", os.urandom(6).hex()
        self.loads = {}
        self.move_to(path)

    def move_to(self, path):
        self.run = RunDir(path)
        self.point = self.run.point("p")
        self.point.path.mkdir(parents=True)
        shutil.copy(self.zipapp, self.run.zipapp)

    @staticmethod
    def url(port, path="", node=0):
        return f"http://{tokens.ip(node)}:{tokens.port(port)}{path}"

    def server(self, name, port, node=0, env=(), answers=(), **fields):
        env = {"HOST": tokens.ip(node), "ANSWERS": json.dumps(dict(answers)), **dict(env)}
        probes = (Probe("http", self.url(port, "/health", node)),)
        given = {"role": "decode", "worker": port, "ports": (tokens.port(port),), "probes": probes, **fields}
        return Step(name, argv=(*STANDIN, "serve", tokens.port(port)), nodes=(node,), env=env, **given)

    @staticmethod
    def shell(name, script, *args, **fields):
        given = {"role": "check", "nodes": (0,), "service": False, **fields}
        return Step(name, argv=("sh", "-c", script, name, *args), **given)

    @staticmethod
    def gate(*probes, **fields):
        return Step("gate", "check", (), (0,), service=False, probes=probes, **fields)

    def benchmark(self, *concurrencies, go_after, silent=False, name="benchmark", kind=None, **fields):
        """A client of ours, or with `silent` a user's command. Points that have its step are given its load."""
        kind = kind or (LoadKind.COMMAND if silent else LoadKind.LISTED)
        self.loads[name] = LoadFacts(name, "standin", kind, {}, concurrencies if kind is LoadKind.LISTED else ())
        argv = (*STANDIN, "measure", name, *map(str, concurrencies))
        given = {"env": {"POINT": tokens.POINT}, "go_after": go_after, "load": name, "reports": not silent, **fields}
        return Step(name, "benchmark", argv, (0,), service=False, **given)

    def plan(self, *steps, name="p", **fields):
        return Plan(name, steps, self.url(8000), **fields)

    def start(self, *parts, secrets=None, env=(), sbatch=(), **fields):
        """Takes plans, or the steps of one."""
        plans = parts if isinstance(parts[0], Plan) else (self.plan(*parts),)
        nodes = (1 + max(node for plan in plans for step in plan.steps for node in step.nodes),)
        given = {
            "nodes": nodes,
            "launcher": "slurm" if self.cluster else "local",
            "container_runtime": "none",
            "run": "r",
        }
        job, folder = Job("j", plans, **given | fields), self.run.job("j")
        folder.path.mkdir(parents=True, exist_ok=True)
        records.write(folder.spec, job)
        records.write(self.run.manifest, Manifest({"j": [plan.name for plan in plans]}, id="r"))
        for plan in plans:
            loads = tuple(self.loads[step.load] for step in plan.steps if step.load)
            records.write(self.run.point(plan.name).facts, Facts(plan.name, "deployment", loads))
        if secrets:
            write_json(folder.secrets, secrets, 0o600)
        command = [self.python, "-I", "-S", self.run.zipapp, "runtime", folder.path]
        env = os.environ | {"RIG": self.mark} | dict(env)
        if self.cluster:
            sizes = [word for count in job.nodes for word in (":", f"--nodes={count}", "--exclusive", "--gres=gpu:4")]
            script = self.run.path / "job.sbatch"
            script.write_text('#!/bin/sh\nexec "$@"\n')
            options = ["--parsable", "--open-mode=append", f"--output={folder.log('%j')}", *sbatch, *sizes[1:]]
            self.job_id = subprocess.check_output(["sbatch", *options, script, *command], env=env, text=True).strip()
        else:
            self.job_id = f"local-{time.time_ns()}"
            with folder.log(self.job_id).open("w") as log:
                env["SRTSLURM_JOB_ID"] = self.job_id
                self.child = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def finish(self, status):
        """Wait for the end, and require that status of the point, a fitting exit code, and nothing left over."""
        if self.cluster:
            self.until(lambda: not self.cluster.run("squeue", "-h", "-j", self.job_id), 90)
            good = "JobState=COMPLETED" in self.cluster.run("scontrol", "show", "job", self.job_id)
        else:
            good = self.child.wait(90) == 0
        assert self.state.get("status") == status, self.log()
        states = [path.read_text() for path in self.run.path.glob("points/*/state.json")]
        assert good == all(json.loads(state)["status"] == "ok" for state in states), self.log()
        assert "Traceback" not in self.log(), self.log()
        self.until(lambda: not self.processes())
        return self.state

    def __call__(self, *parts, status="ok", **options):
        self.start(*parts, **options)
        return self.finish(status)

    @property
    def state(self):
        return json.loads(self.point.state.read_text()) if self.point.state.exists() else {}

    def measurements(self):
        return {each.concurrency: each for each in read_point(self.point).measurements.values()}

    def statuses(self):
        return {concurrency: each.status for concurrency, each in self.measurements().items()}

    def log(self, step=None, point="p"):
        path = self.run.point(point).logs / f"{step}.log" if step else self.run.job("j").log(self.job_id)
        text = path.read_text() if path.exists() else ""
        return re.sub(r"(?m)^# .*\n", "", text)  # less the heading that shows the step's command

    def until(self, condition, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert time.monotonic() < deadline, f"{self.log()}\n{self.processes()}"
            time.sleep(0.02)
        return value

    def hold(self, concurrency):
        path = self.point.path / f"hold-{concurrency}"
        path.touch()
        return path

    def until_measuring(self, concurrency):
        wanted = {"phase": "measure", "concurrency": concurrency}
        self.until(lambda: wanted.items() <= (self.state.get("timeline") or [{}])[-1].items())

    def pids(self, step, point="p"):
        return [int(pid) for pid in re.findall(r"pid (\d+)", self.log(step, point))]

    def kill(self, step, number=signal.SIGKILL):
        os.kill(self.until(lambda: self.pids(step))[-1], number)

    def signal(self, number):
        supervisor = next(pid for pid, words in self.processes().items() if "runtime" in words)
        os.kill(supervisor, number)

    def processes(self):
        """All that this rig's jobs started, with their arguments."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"RIG={self.mark}".encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")
        return found

    def close(self):
        if self.child:
            self.child.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.child.wait(20)
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if self.child:
            self.child.wait()


@pytest.fixture
def local(tmp_path, python, zipapp):
    with contextlib.closing(Rig(tmp_path / "run", python, zipapp)) as rig:
        yield rig


@pytest.fixture
def cluster(tmp_path, python, zipapp, slurm):
    with contextlib.closing(Rig(tmp_path / "run", python, zipapp, slurm)) as rig:
        yield rig


@pytest.fixture(params=["local", pytest.param("cluster", marks=pytest.mark.slurm)])
def rig(request):
    """Both launchers keep one contract."""
    return request.getfixturevalue(request.param)

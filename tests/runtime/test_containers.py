"""Under Slurm, Apptainer is the real one. Elsewhere runtimes are stand-ins that record how they were called."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Probe
from srtslurm.runtime import containers

DIGEST = "sha256:" + "ab" * 32
ODD = "a 'b' \"c\" $(d) `e` \\ , :\né"
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
words = sys.argv[1:]
with open(sys.argv[0] + ".calls", "a") as calls:
    calls.write(json.dumps(words) + "\\n")
if words[0] == "run" and "-c" in words:
    passed = {{word[6:]: os.environ[word[6:]] for word in words if word.startswith("--env=")}}
    os.execve("/bin/sh", ["sh", *words[-2:]], {{"PATH": os.defpath, "RIG": os.environ["RIG"], "A": "image", **passed}})
if words[0] == "pull":
    if "gone" in words[-1]:
        sys.exit("FATAL: manifest unknown")
    open(words[1], "w").close()
if "inspect" in words:
    print("{DIGEST}")
"""


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name):
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)
        return lambda: [json.loads(line) for line in (tmp_path / f"{name}.calls").read_text().splitlines()]

    return install


@pytest.fixture
def image(tmp_path):
    """A root file system of this machine's own shell and a few tools."""
    root = tmp_path / "image"
    for folder in ("bin", "etc", "proc", "sys", "dev", "tmp", "opt", "root", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    for name in ("sh", "bash", "cat", "sleep"):
        shutil.copy(shutil.which(name), root / "bin" / name)
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", shutil.which(name)], text=True)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / ".singularity.d/env/10-docker2singularity.sh").write_text("export A=image B=image C=image\n")
    return root


def contained_job(rig, image, folder):
    """Installs on two nodes; two services on one of them then use that, and say what they see."""

    rig.move_to(folder / "a, b:c $(d)")
    (folder / "model").mkdir()
    (folder / "model/config").write_text("weights")
    mounts = (f"{folder}/model:/model:ro", f"{tokens.SCRATCH}/cache:/cache")
    named = Container(str(image), mounts, "engine")
    script = """echo "$(cat /opt/installed) $A $B ${C-unset} $D $(cat /model/config "$1")"
        echo x > /model/config; echo x > /opt/mine-$0 && echo x > /cache/x && printf %s "$ODD$2" > /logs/$0.txt
        trap 'echo stopped politely; exit' TERM; echo ready; while :; do sleep 0.1; done"""
    fields = {"env": {"A": "recipe", "ODD": ODD}, "unset": ("C",), "preamble": "D=preamble; export D"}
    fields |= {"service": True, "after": ("install",), "probes": (Probe("log", "^ready"),), "files": {"f": "+file"}}
    return (
        rig.shell("install", "echo once >> /opt/installed", role="setup", nodes=(0, 1), container=named),
        *(rig.shell(name, script, f"{tokens.FILES}/f", ODD, nodes=(1,), container=named, **fields) for name in "ab"),
        rig.shell("fresh", "test ! -e /opt/installed", after=("install",), container=replace(named, name="")),
    )


def check_contained_job(rig, point="p"):
    for name in "ab":
        assert "once recipe image unset preamble weights+file" in rig.log(name, point)
        assert "Read-only" in rig.log(name, point) and "stopped politely" in rig.log(name, point)
        assert (rig.run.point(point).logs / f"{name}.txt").read_text() == ODD * 2


@pytest.mark.slurm
def test_a_job_in_apptainer(cluster, tool, image, tmp_path):
    steps = contained_job(cluster, image, tmp_path)
    changed = [replace(step, env={**step.env, "OTHER": "1"}) for step in steps]
    plans = cluster.plan(*steps, name="first"), cluster.plan(*changed)
    env = {"PATH": f"{os.environ['PATH']}:{tool('apptainer')}/bin"}
    state = cluster(*plans, container_runtime="apptainer", container_args=("--userns",), env=env)
    check_contained_job(cluster, "first")
    check_contained_job(cluster)
    assert state["provenance"]["images"][str(image)]["modified"]
    assert not list(image.glob("opt/*"))


@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_docker_installs_once_and_removes_what_it_made(local, recorded, runtime):
    calls, named = recorded(runtime), Container("nvcr.io#a/b:1", name="engine", devices=("/dev/kfd",))
    fields = {"container": named, "env": {"A": tokens.secret("key")}}
    install = local.shell("install", "true", role="setup", **fields)
    script = 'test "${A%22}" = hunter && echo ready && sleep 600'
    worker = local.shell("worker", script, service=True, after=("install",), probes=(Probe("log", "ready"),), **fields)
    state = local(install, worker, container_runtime=runtime, container_args=("--site",), secrets={"key": "hunter22"})

    first, second = (words for words in calls() if words[0] == "run" and "-c" in words)
    (commit,) = (words for words in calls() if words[0] == "commit")
    assert first[-3] == "nvcr.io/a/b:1" and "--rm" not in first and f"--name={commit[-2]}" in first
    assert second[-3] == commit[-1] and '--change=ENV SRTSLURM_ENV_1=""' in commit
    assert {"--site", "--device=/dev/kfd", "--network=host", f"--volume={local.point.logs}:/logs"} <= set(second)
    assert ["rm", "--force", second[1].removeprefix("--name=")] in calls()
    assert calls()[-1] == ["rmi", "--force", commit[-1]]
    assert "hunter22" not in repr(calls())
    assert state["provenance"]["images"]["nvcr.io#a/b:1"]["digest"] == DIGEST


def test_containers_are_removed_when_the_supervisor_is_killed(local, recorded):
    calls = recorded("docker")
    worker = local.shell("worker", "echo up; sleep 600", service=True, container=Container("a:1"))
    local.start(local.plan(worker, hold=True), container_runtime="docker")
    local.until(lambda: local.log("worker"))
    local.signal(signal.SIGKILL)
    local.finish("running")
    label = next(word for words in calls() for word in words if word.startswith("--label="))
    assert ["ps", "-aq", "--filter", label[2:]] in calls()


def test_an_image_is_imported_once_for_a_run(local, recorded):
    calls = recorded("apptainer")
    steps = [local.shell(name, "true", container=Container("nvcr.io#a/b:1")) for name in "ab"]
    local(*steps, container_runtime="apptainer")
    local.point.state.unlink()
    state = local(*steps, container_runtime="apptainer")
    assert [words[-1] for words in calls() if words[0] == "pull"] == ["docker://nvcr.io/a/b:1"]
    (file,) = local.run.path.rglob("*.sif")
    assert [Path(words[-4]) for words in calls() if words[0] == "exec"] == [file] * 4
    assert state["provenance"]["images"]["nvcr.io#a/b:1"]["digest"] == DIGEST


def test_an_image_that_has_gone(local, recorded):
    recorded("apptainer")
    state = local(
        local.shell("a", "true", container=Container("gone:1")), container_runtime="apptainer", status="failed"
    )
    assert "manifest unknown" in state["failure"]["error"] and "gone:1 still exists" in state["failure"]["fix"]
    assert not list(local.run.path.rglob("*.sif"))


@pytest.mark.parametrize(("runtime", "group"), [("docker", "video"), ("podman", "keep-groups")])
def test_docker_gets_the_jobs_open_files_and_the_fabric(monkeypatch, tmp_path, runtime, group):
    def words():
        spec = containers.ContainerSpec("", {}, "a:1", [], ("/dev/kfd",), "", False, False, False, "1/a", "/s")
        return containers.RUNTIMES[runtime](()).launch(spec).script.split()

    monkeypatch.setattr(containers, "RDMA", str(tmp_path / "infiniband"))
    assert [word for word in words() if word.startswith("--device")] == ["--device=/dev/kfd"]
    (tmp_path / "infiniband").mkdir()
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert {f"--device={tmp_path}/infiniband", f"--ulimit=nofile={files}", f"--group-add={group}"} <= set(words())

"""Under Slurm, Apptainer and Podman are real. Elsewhere runtimes are stand-ins that record how they were called."""

import json
import os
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
from tests.conftest import unavailable
from tests.runtime.contained import check_contained_job, contained_job, small_image

DIGEST = "sha256:" + "ab" * 32
PODMAN_WITHOUT_SYSTEMD = """\
[containers]
cgroups = "disabled"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "crun"
"""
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
    return small_image(tmp_path / "image")


@pytest.mark.slurm
def test_a_job_in_apptainer(cluster, tool, image, tmp_path):
    steps = contained_job(cluster, image, tmp_path)
    script = 'cat /opt/installed && bash -c "((EUID))"'  # PMIx refuses a rank that takes itself for root
    steps += (cluster.shell("ranks", script, mpi="pmi2", after=("install",), container=steps[0].container),)
    changed = [replace(step, env={**step.env, "OTHER": "1"}) for step in steps]
    plans = cluster.plan(*steps, name="first"), cluster.plan(*changed)
    env = {"PATH": f"{os.environ['PATH']}:{tool('apptainer')}/bin"}
    state = cluster(*plans, container_runtime="apptainer", container_args=("--userns",), env=env)
    check_contained_job(cluster, "first")
    check_contained_job(cluster)
    assert state["provenance"]["images"][str(image)]["modified"]
    assert not list(image.glob("opt/*"))


@pytest.mark.slurm
def test_a_job_in_podman(cluster, image, tmp_path):
    """Podman runs without root, and so without the right to raise a limit."""
    if not shutil.which("podman"):
        unavailable("podman is not installed")
    folders = {"rootless_storage_path": "storage", "graphroot": "storage", "runroot": "xdg/containers"}
    lines = [f'{key} = "{tmp_path / name}"' for key, name in folders.items()]
    (tmp_path / "storage.conf").write_text("\n".join(["[storage]", 'driver = "vfs"', *lines]))
    (tmp_path / "containers.conf").write_text(PODMAN_WITHOUT_SYSTEMD)
    (tmp_path / "xdg").mkdir(0o700)
    env = {
        "CONTAINERS_STORAGE_CONF": f"{tmp_path}/storage.conf",
        "CONTAINERS_CONF": f"{tmp_path}/containers.conf",
        "XDG_RUNTIME_DIR": f"{tmp_path}/xdg",
        "HOME": str(tmp_path),
    }

    def podman(*words):
        argv = ["srun", "--quiet", "podman", *map(str, words)]
        return subprocess.check_output(argv, env=os.environ | env, text=True).split()

    archive = shutil.make_archive(tmp_path / "image", "tar", image)
    podman("import", *(f"--change=ENV {name}=image" for name in "ABC"), archive, "localhost/engine:1")
    steps = [replace(step, nodes=(0,)) for step in contained_job(cluster, "localhost/engine:1", tmp_path)]
    limits = cluster.shell("limits", "ulimit -Hl", container=Container("localhost/engine:1"))
    host = cluster.shell("host", "ulimit -Hl")
    args = () if Path("/dev/mqueue").exists() else ("--ipc=private",)  # a small virtual machine may have none to share
    state = cluster(*steps, limits, host, container_runtime="podman", container_args=args, env=env)
    check_contained_job(cluster)
    assert cluster.log("limits").split()[-1] == cluster.log("host").split()[-1]
    assert state["provenance"]["images"]["localhost/engine:1"]["digest"].startswith("sha256:")
    assert podman("ps", "--all", "--quiet") == []
    assert podman("images", "--format={{.Repository}}") == ["localhost/engine"]


def test_docker_installs_once_and_removes_what_it_made(local, recorded):
    calls = recorded("docker")
    named = Container("nvcr.io#a/b:1", name="engine", devices=("/dev/kfd",))
    fields = {"container": named, "env": {"A": tokens.secret("key")}}
    install = local.shell("install", "true", role="setup", **fields)
    script = 'test "${A%22}" = hunter && echo ready && sleep 600'
    worker = local.shell("worker", script, service=True, after=("install",), probes=(Probe("log", "ready"),), **fields)
    state = local(install, worker, container_runtime="docker", container_args=("--site",), secrets={"key": "hunter22"})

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
    (file,) = local.run.path.rglob("image.sif")
    assert [Path(words[-4]) for words in calls() if words[0] == "exec"] == [file] * 4
    assert state["provenance"]["images"]["nvcr.io#a/b:1"]["digest"] == DIGEST


def test_an_image_that_has_gone(local, recorded):
    recorded("apptainer")
    state = local(
        local.shell("a", "true", container=Container("gone:1")), container_runtime="apptainer", status="failed"
    )
    assert "manifest unknown" in state["failure"]["error"] and "gone:1 still exists" in state["failure"]["fix"]
    assert not list(local.run.path.rglob("image.sif"))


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
    assert "--pids-limit=-1" in words()


@pytest.mark.parametrize(
    ("name", "given"),
    [
        (f"lmsysorg/sglang@{DIGEST}", f"docker.io/lmsysorg/sglang@{DIGEST}"),
        (f"nginx@{DIGEST}", f"docker.io/nginx@{DIGEST}"),
        (f"nvcr.io#nvidia/engine@{DIGEST}", f"nvcr.io/nvidia/engine@{DIGEST}"),
        ("built-here:1", "built-here:1"),
    ],
)
def test_podman_is_told_that_a_pinned_image_is_docker_hubs(name, given):
    podman = containers.Podman(())
    launch = podman.launch(containers.ContainerSpec("", {}, name, [], (), "", False, False, False, "1/a", "/s"))
    assert f" {given} -c " in launch.script
    assert podman.digest_command(name, "")[-1] == given

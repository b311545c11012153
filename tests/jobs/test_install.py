"""The package as users get it, and what it stages for other machines."""

import json
import platform
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.jobs.builders import recipe

pytestmark = pytest.mark.slow

UV = [sys.executable, "-m", "uv", "--quiet"]


def wheel(tmp_path):
    subprocess.run([*UV, "build", "--wheel", "--out-dir", tmp_path / "dist", ROOT], check=True)
    return next((tmp_path / "dist").glob("*.whl"))


def git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_outside_the_checkout_it_runs_the_demo(tmp_path, source):
    venv = tmp_path / "venv"
    subprocess.run([*UV, "venv", "--python", sys.executable, venv], check=True)
    subprocess.run([*UV, "pip", "install", "--python", venv, source(tmp_path)], check=True)

    def srtslurm(*args):
        return subprocess.check_output([venv / "bin/srtslurm", *args], cwd=tmp_path, text=True)

    run = srtslurm("submit", ROOT / "configs/gb300-fp4-glm5-8k1k.yaml", "--local", "--simulate").strip()
    rows = json.loads(srtslurm("results", run, "--format", "json"))
    assert [(row["status"], row["simulated"]) for row in rows] == [("ok", True)] * 8


def test_setup_stages_another_architectures_wheels(cli, tmp_path, command):
    command("micromamba", "echo 'no channel' >&2; exit 1")
    foreign = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    (tmp_path / "srtslurm.yaml").write_text(f"tools_dir: {tmp_path}/tools\n")
    done = cli("setup", "--arch", foreign, "--python-version", "3.12")
    assert f"put a build for {foreign} at {tmp_path}/tools/{foreign}/bin/etcd" in done.stderr
    assert list(tmp_path.glob(f"tools/{foreign}/packages/*/uvloop/loop.cpython-312-{foreign}-*.so"))
    cli("dry-run", recipe(tmp_path / "sweep.yaml"), "--output", "dry")
    job = json.loads(next(tmp_path.glob("dry/jobs/*/job.json")).read_text())
    assert job["pythons"][foreign] == f"{tmp_path}/tools/{foreign}/python"


def test_the_staged_libraries_are_all_that_a_job_needs(cli, tmp_path, command):
    command("micromamba", "exit 1")
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "bare"], check=True)
    (tmp_path / "srtslurm.yaml").write_text(f"tools_dir: {tmp_path}/tools\npython: {tmp_path}/bare/bin/python\n")
    cli("setup", "--arch", platform.machine(), "--python-version", "{}.{}".format(*sys.version_info))
    cli("dry-run", recipe(tmp_path / "sweep.yaml"), "--simulate", "--output", "run")
    (spec,) = tmp_path.glob("run/jobs/*/job.json")
    job = json.loads(spec.read_text())
    assert job["pythons"][platform.machine()].startswith(f"{tmp_path}/tools/")
    spec.write_text(json.dumps(job | {"launcher": "local"}))
    subprocess.run(["bash", spec.with_name("job.sbatch")], check=True)
    assert [row["status"] for row in json.loads(cli("results", "run", "--format", "json").stdout)] == ["ok", "ok"]

"""Whole sweeps against a registry and a hub on loopback, with the fetch job on real Slurm."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from tests.conftest import MINI_SLURM, ROOT, unavailable
from tests.runtime.contained import small_image
from tests.tools.registry import Registry

REVISION = "a" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"the same, pickled"}
STAND_INS = ROOT / "tests/stack/stand_ins"


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as its client needs, for org/model."""

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": n, "size": len(data), "oid": "0" * 40} for n, data in FILES.items()]
            body = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps(
                {"id": "org/model", "sha": REVISION, "siblings": [{"rfilename": n} for n in FILES]}
            ).encode()
        else:
            body = FILES.get(name, b"")
            if self.command == "GET":
                self.server.downloads.append(name)
        self.send_response(200 if body and "org/model" in self.path else 404)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def write_recipe(folder, environment, image="org/engine:1", cluster=None, **sections):
    """Two jobs of a stand-in engine, which shows the weights that it was given."""
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    env = {"TEST_ROLE": "agg", "TEST_PYTHON": sys.executable, "PYTHONPATH": str(STAND_INS), "PATH": path}
    recipe = {
        "schema": 2,
        "name": "r",
        "model": {"path": "hf:org/model", "container": image},
        "resources": {"gpus_per_node": 4},
        "roles": {"agg": {"workers": 1, "gpus": 1, "env": env}},
        "frontend": {"type": "sglang"},
        "environment": environment,
        "benchmark": {"type": "custom", "command": "true"},
        "repeat": 2,
    }
    show = 'cat "$HF_HUB_CACHE"/models--org--model/snapshots/$(cat "$HF_HUB_CACHE"/*/refs/main)/*.safetensors; echo'
    settings = {"container_runtime": "none", "default_bash_preamble": show, "max_queued_jobs": 1} | (cluster or {})
    (folder / "r.yaml").write_text(yaml.safe_dump(recipe | sections))
    (folder / "srtslurm.yaml").write_text(yaml.safe_dump(settings))


def states(run):
    return [json.loads(path.read_text()) for path in run.glob("points/*/state.json")]


@pytest.mark.slow
def test_a_local_run_downloads_a_model_once_and_the_cache_can_be_listed_and_pruned(cli, hub, tmp_path):
    write_recipe(tmp_path, {"HF_ENDPOINT": hub.url})
    cli("submit", "r.yaml", "--local", "--wait", "--output", "outputs/run")
    assert sorted(hub.downloads) == ["config.json", "model.safetensors"]
    assert [log.read_text().count("\nweights\n") for log in tmp_path.glob("outputs/run/points/*/logs/agg-0.log")] == [
        1,
        1,
    ]
    assert re.search(r"models +org/model", cli("cache").stdout)
    assert "Removed 0 items" in cli("cache", "--prune").stderr
    assert "Removed 1 item" in cli("cache", "outputs", "--prune", "--limit-gb", 0).stderr
    assert not cli("cache").stdout


@pytest.fixture
def image(tmp_path):
    """An image of a shell. All else that it runs is mounted."""
    with Registry(tmp_path / "registry") as registry:
        registry.push("team/engine", "1", small_image(tmp_path / "root"))
        yield f"{registry.host}/team/engine:1"


@pytest.fixture
def loopback_cluster(monkeypatch):
    """One node that shares this machine's network, so that it reaches servers on its loopback."""
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        unavailable("the test cluster needs root and Slurm")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        env = os.environ | {"MINI_SLURM_OWNER": str(os.getpid())}
        subprocess.run([MINI_SLURM, "start", folder, "1", "4"], env=env, check=True, capture_output=True)
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        try:
            yield
        finally:
            subprocess.run([MINI_SLURM, "stop", folder], check=True)


@pytest.mark.slurm
def test_two_sweeps_fetch_once_and_no_job_with_gpus_does(
    cli, loopback_cluster, image, hub, tool, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tool('apptainer')}/bin")
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "apptainer"))
    monkeypatch.setenv("APPTAINER_NOHTTPS", "true")
    lent = {"/usr", "/lib", "/bin", str(ROOT), sys.base_prefix}
    cluster = {"container_runtime": "apptainer", "container_args": ["--userns"], "max_queued_jobs": None}
    cluster["default_mounts"] = {folder: f"{folder}:ro" for folder in lent}
    write_recipe(tmp_path, {"HF_ENDPOINT": hub.url}, image, cluster)
    for name in ("first", "second"):
        cli("submit", "r.yaml", "--wait", "--output", name)
    (fetched,) = states(tmp_path / "first/fetch/1")
    assert "import" in fetched["steps"] and "gpu" not in (tmp_path / "first/fetch/1/jobs/fetch/job.sbatch").read_text()
    assert not list(tmp_path.glob("second/fetch/1/jobs/*/submissions"))
    measured = states(tmp_path / "first") + states(tmp_path / "second")
    assert len(measured) == 4 and not any({"import", "fetch-model"} & state["steps"].keys() for state in measured)
    assert all(state["started"] > fetched["ended"] for state in measured)
    assert len({state["provenance"]["images"][image]["digest"] for state in measured}) == 1
    assert sorted(hub.downloads) == ["config.json", "model.safetensors"]
    assert all("\nweights\n" in log.read_text() for log in tmp_path.glob("*/points/*/logs/agg-0.log"))
    shutil.rmtree(tmp_path / ".srtslurm-cache")
    next(tmp_path.glob("second/points/*/measurements/*.json")).unlink()
    cli("resume", "second", "--wait")
    assert "import" in states(tmp_path / "second/fetch/1")[0]["steps"]


@pytest.mark.slurm
def test_a_failed_fetch_is_the_cause_and_no_job_starts_even_where_gpus_are_required(cli, slurm, tmp_path):
    nowhere = {"HF_ENDPOINT": "http://127.0.0.1:9"}
    write_recipe(tmp_path, nowhere, cluster={"max_queued_jobs": None}, sbatch_directives={"qos": "gpu"})
    cli("submit", "r.yaml", "--wait", "--output", "run", status=1)
    said = cli("status", "run", status=1).stdout
    assert "cannot fetch the model org/model" in said and "fetch job" in said and "cancelled" not in said
    assert not states(tmp_path / "run")
    assert "--gpus-per-node=1\n" in (tmp_path / "run/fetch/1/jobs/fetch/job.sbatch").read_text()


@pytest.mark.slurm
def test_a_pipeline_that_keeps_only_a_jobs_logs_learns_why_its_fetch_failed(cli, slurm, tmp_path):
    write_recipe(tmp_path, {"HF_ENDPOINT": "http://127.0.0.1:9"}, cluster={"max_queued_jobs": None})
    job_id = cli("apply", "-f", "r.yaml", "--wait", status=1).stdout.split()[1]
    (log,) = (tmp_path / "outputs" / job_id / "logs").glob("fetch-*.log")
    assert "cannot fetch the model org/model" in log.read_text()


@pytest.mark.slurm
def test_cancelling_a_run_cancels_its_fetch_job(cli, slurm, tmp_path):
    cluster = {"max_queued_jobs": None, "fetch_sbatch_directives": {"begin": "now+1hour"}}
    write_recipe(tmp_path, {"HF_ENDPOINT": "http://127.0.0.1:9"}, cluster=cluster)
    cli("submit", "r.yaml", "--output", "run")
    assert len(slurm.run("squeue", "-h").splitlines()) == 3
    cli("cancel", "run")
    assert not slurm.run("squeue", "-h")

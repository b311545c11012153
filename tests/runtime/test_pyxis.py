"""pyxis and enroot. No distribution packages them, so the tests of the real ones run only where they are installed.

SRTSLURM_TEST_PYXIS names spank_pyxis.so, built for the test cluster's Slurm, and enroot has to be on the PATH.
"""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Job, Step
from srtslurm.runtime import containers, launchers
from tests.cache.test_fetch import write_recipe
from tests.conftest import ROOT, start_cluster
from tests.runtime.conftest import Rig
from tests.runtime.contained import check_contained_job, contained_job, small_image
from tests.tools.registry import Registry

DIGEST = "sha256:" + "ab" * 32
# From pyxis 0.24 with enroot 3.5.0. Each line follows slurmstepd's own prefix.
FAILED_START = """\
pyxis: child 4711 failed with error code: 1
pyxis: failed to create container filesystem for image: /images/engine.sqsh
pyxis: printing enroot log file:
pyxis:     [INFO] Extracting squashfs filesystem...
pyxis:     [ERROR] Invalid image format: /images/engine.sqsh
pyxis: couldn't start container
spank: required plugin spank_pyxis.so: task_init() failed with rc=-1
Failed to invoke spank plugin stack"""


@pytest.mark.parametrize(
    ("image", "uri"),
    [
        (f"nvcr.io/a/b:1@{DIGEST}", f"docker://nvcr.io#a/b:{DIGEST}"),
        (f"me@hub:5000#b@{DIGEST}", f"docker://me@hub:5000#b:{DIGEST}"),
        (f"docker://lmsysorg/sglang@{DIGEST}", f"docker://lmsysorg/sglang:{DIGEST}"),
        ("docker.io/vllm/vllm-openai:v1", "docker://registry-1.docker.io#vllm/vllm-openai:v1"),
        ("dockerd://local:1", "dockerd://local:1"),
    ],
)
def test_an_image_is_named_as_enroot_3_reads_it(image, uri):
    assert containers.Pyxis(()).import_command(image, "file")[-1] == uri


@pytest.mark.parametrize("prefix", ["slurmstepd-node01: error: ", "[2026-06-01T10:00:00.123] error: "])
def test_the_cause_of_a_failed_start_is_enroots(prefix):
    output = "".join(f"{prefix}{line}\n" for line in FAILED_START.splitlines())
    assert containers.start_error(output) == "pyxis: [ERROR] Invalid image format: /images/engine.sqsh"


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        (launchers.EACH_NODE, ["0/1:node01", "0/1:node02"]),
        (launchers.FIRST_NODE, ["0/2:node01", "1/2:node01"]),
    ],
)
def test_an_option_can_name_each_node_or_the_first(slurm, marker, expected):
    """This is how containers get their names where nodes share enroot's folder. A working folder stands in here."""
    nodes = [launchers.Node(name, "", "", "", [], "", False, {}) for name in ("node01", "node02")]
    command = ["sh", "-c", 'echo "$SLURM_PROCID/$SLURM_NTASKS:${PWD##*/}"']
    launcher = launchers.SlurmLauncher(Job("j", (), (2,)))
    srun = launcher.wrap(Step("s", "setup", (), (0, 1)), nodes, [f"--chdir={slurm.path}/spool/{marker}"], command)
    printed = slurm.run("salloc", "--quiet", "--exclusive", "--nodelist=node[01-02]", *srun)
    assert sorted(printed.split()) == expected


@pytest.fixture(scope="module")
def pyxis_cluster(tmp_path_factory):
    plugin = os.environ.get("SRTSLURM_TEST_PYXIS")
    if not plugin:
        pytest.skip("SRTSLURM_TEST_PYXIS is not set")
    with start_cluster(nodes=3, plugins=f"required {plugin} runtime_path={tmp_path_factory.mktemp('pyxis')}") as site:
        yield site


@pytest.fixture
def pyxis(pyxis_cluster, tmp_path, monkeypatch, python, zipapp):
    """Its nodes share a home folder, and so by default the folder of enroot's containers."""
    pyxis_cluster.use(monkeypatch)
    for name in ("HOME", "XDG_RUNTIME_DIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    with contextlib.closing(Rig(tmp_path / "run", python, zipapp, pyxis_cluster)) as rig:
        yield rig
    pyxis_cluster.drain()


@pytest.mark.slurm
@pytest.mark.engines
class TestTheRealOnes:
    @pytest.mark.parametrize("nodes", [(3,), (2, 1)], ids=["one component", "two"])
    def test_installs_and_ranks_on_several_nodes(self, pyxis, tmp_path, nodes):
        image = small_image(tmp_path / "image")
        file = tmp_path / "image.sqsh"
        (image / "etc/environment").write_text("A=image\nB=image\nC=image\n")
        subprocess.run(["mksquashfs", image, file, "-quiet", "-no-progress"], check=True)
        install, *others = contained_job(pyxis, file, tmp_path)
        not_root = 'cat /opt/installed && bash -c "((EUID))"'
        everywhere = {"nodes": (0, 1, 2), "after": ("install",)}
        steps = [
            replace(install, nodes=(0, 1, 2)),
            *others,
            pyxis.shell("ranks", not_root, mpi="pmi2", tasks_per_node=2, container=install.container, **everywhere),
            pyxis.shell("unnamed", "test ! -e /opt/installed", container=Container(str(file)), **everywhere),
        ]
        pyxis(*steps, container_runtime="pyxis", nodes=nodes)
        check_contained_job(pyxis)
        assert pyxis.log("ranks").splitlines().count("once") == 6
        assert not list(tmp_path.glob("HOME/.local/share/enroot*/*"))

    def test_an_image_is_imported_by_its_digest(self, pyxis, pyxis_cluster, tmp_path):
        image = small_image(tmp_path / "image")
        with Registry(tmp_path / "registry", pyxis_cluster.login_address) as registry:
            digest = registry.push("team/engine", "1", image)
            (image / "opt/newer").touch()
            registry.push("team/engine", "1", image)
            named = f"{registry.host}/team/engine:1"
            names = (named, f"{named}@{digest}")
            steps = [pyxis.shell(f"s{i}", "test ! -e /opt/newer", container=Container(names[i])) for i in range(2)]
            pins = {tokens.pin(named): digest}
            state = pyxis(*steps, container_runtime="pyxis", pins=pins, env={"ENROOT_ALLOW_HTTP": "y"})
        assert [state["provenance"]["images"][name]["digest"] for name in names] == [digest, digest]

    def test_only_a_job_without_gpus_imports_a_sweeps_image(self, pyxis, pyxis_cluster, cli, tmp_path, monkeypatch):
        monkeypatch.setenv("ENROOT_ALLOW_HTTP", "y")
        (tmp_path / "model").mkdir()
        mounts = {folder: f"{folder}:ro" for folder in ("/usr", "/lib", "/lib64", "/bin", str(ROOT), sys.base_prefix)}
        cluster = {"container_runtime": "pyxis", "max_queued_jobs": None, "default_mounts": mounts}
        with Registry(tmp_path / "registry", pyxis_cluster.login_address) as registry:
            digest = registry.push("team/engine", "1", small_image(tmp_path / "image"))
            image = f"{registry.host}/team/engine@{digest}"
            cluster["default_bash_preamble"] = "test -d /srtslurm/cache && test ! -w /srtslurm/cache"
            write_recipe(tmp_path, {}, image, cluster, model={"path": str(tmp_path / "model"), "container": image})
            cli("submit", "r.yaml", "--wait", "--output", "sweep")
        assert "--gpu" not in (tmp_path / "sweep/fetch/1/jobs/fetch/job.sbatch").read_text()
        assert len(list(tmp_path.glob("sweep/fetch/1/points/*/logs/import.log"))) == 1
        states = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/points/*/state.json")]
        assert [state["provenance"]["images"][image]["digest"] for state in states] == [digest, digest]
        assert not list(tmp_path.glob("sweep/points/*/logs/import.log"))

    def test_a_container_that_cannot_start_gives_its_cause(self, pyxis, tmp_path):
        (tmp_path / "cut.sqsh").write_text("hsqs")
        task = pyxis.shell("task", "true", container=Container(str(tmp_path / "cut.sqsh")))
        assert "Invalid image format" in pyxis(task, container_runtime="pyxis", status="failed")["failure"]["error"]

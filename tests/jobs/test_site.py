"""What a real site's limits, blocks, memory default and preemption do to a submission."""

import contextlib
import json
import os
import re

import pytest
import yaml

from srtslurm.jobs import bundle, doctor
from srtslurm.site.cluster import Cluster
from tests.conftest import start_cluster
from tests.jobs.builders import measurements, point, recipe, statuses, until
from tests.stack.conftest import STAND_INS, write_recipe

pytestmark = pytest.mark.slurm

THREE_LOADS = {"zip_override_load": {"benchmark": {"osl": [16, 24, 32]}}}


def site_file(folder, **keys):
    (folder / "srtslurm.yaml").write_text(yaml.safe_dump({"container_runtime": "none"} | keys))


def wide(prefill_nodes, decode_nodes, decode_workers=1):
    """Roles whose workers each take that many whole nodes."""
    return {
        "prefill": {"workers": 1, "gpus": 4 * prefill_nodes, "args": {"tp-size": 4 * prefill_nodes}},
        "decode": {"workers": decode_workers, "gpus": 4 * decode_nodes, "args": {"tp-size": 4 * decode_nodes}},
    }


def script(run):
    return next(run.glob("jobs/*/job.sbatch")).read_text()


def state(run):
    return json.loads(next(run.glob("points/*/state.json")).read_text())


@contextlib.contextmanager
def changed(slurm, what, change, restore):
    slurm.run("scontrol", "update", what, *change.split())
    try:
        yield
    finally:
        slurm.run("scontrol", "update", what, restore)


@pytest.fixture(scope="module")
def small_racks():
    with start_cluster(nodes=6, block=2) as cluster:
        yield cluster


@pytest.fixture
def racks(small_racks, monkeypatch):
    """Six nodes, in blocks of two."""
    if small_racks.version < (24, 5):
        pytest.skip("this Slurm has no segments")
    small_racks.use(monkeypatch)
    yield small_racks
    small_racks.drain()


@pytest.mark.parametrize(("directives", "memory"), [({}, "64G"), ({"mem-per-cpu": "256M"}, "4G")])
def test_an_exclusive_job_has_all_of_the_memory_unless_it_asks(slurm, cli, tmp_path, directives, memory):
    file = recipe(tmp_path / "r.yaml", sbatch_directives=directives, simulation={"load_time_s": 600})
    cli("submit", file, "--simulate", "--output", "run")
    until(lambda: slurm.run("squeue", "-h", "-t", "running"))
    assert f"mem={memory}," in slurm.run("squeue", "-h", "-O", "tres-alloc:200")


def test_a_drained_node_only_delays_a_job(slurm, cli, tmp_path):
    whole = recipe(tmp_path / "whole.yaml", roles=wide(2, 1, 16))
    with changed(slurm, "node=node18", "state=drain reason=test", "state=resume"):
        assert "1 of 18 out of service" in cli("submit", whole, "--simulate", "--output", "run").stderr
        assert slurm.run("squeue", "-h", "-o", "%T") == "PENDING"
        cli("cancel", "run")
        too_many = recipe(tmp_path / "many.yaml", roles=wide(2, 1, 17))
        too_large = recipe(tmp_path / "large.yaml", sbatch_directives={"mem": "100G"})
        for file in (too_many, too_large):
            assert "configuration is not available" in cli("submit", file, "--simulate", status=1).stderr


@pytest.mark.parametrize(
    ("sections", "says"),
    [
        ({"sbatch_directives": {"qos": "short"}}, "the QOS short allows 00:10:00"),
        ({"sbatch_directives": {"qos": "small"}, "roles": wide(1, 2)}, "the QOS small allows 2 nodes"),
        ({"slurm": {"partition": "spare"}}, "the partition spare allows 00:05:00"),
    ],
)
def test_a_job_that_would_stay_queued_for_ever_is_refused(slurm, cli, tmp_path, sections, says):
    with changed(slurm, "partition=spare", "maxtime=5", "maxtime=infinite"):
        assert says in cli("submit", recipe(tmp_path / "r.yaml", **sections), "--simulate", status=1).stderr
    assert not slurm.run("squeue", "-h")


def test_a_packed_job_keeps_within_the_default_qos(slurm, cli, tmp_path):
    file = recipe(tmp_path / "r.yaml", variants=THREE_LOADS, slurm={"time_limit": "00:08:00"})
    slurm.run("sacctmgr", "--immediate", "modify", "user", "tester", "set", "DefaultQOS=short")
    try:
        cli("submit", file, "--simulate", "--pack", "--wait", "--output", "run", timeout=120)
    finally:
        slurm.run("sacctmgr", "--immediate", "modify", "user", "tester", "set", "DefaultQOS=normal")
    assert "--time=00:10:00" in script(tmp_path / "run")
    assert len(measurements(tmp_path / "run")) == 6


def test_doctor_passes_where_the_qos_requires_a_gpu(slurm, cli, tmp_path):
    site_file(tmp_path, default_sbatch_directives={"qos": "gpu"})
    assert re.search(r"^ok .* Slurm would accept it", cli("doctor").stdout, re.MULTILINE)
    assert doctor.accepts({"qos": "gpu", "gpus-per-node": "1"})
    assert not doctor.accepts({"qos": "gpu"})
    client_only = point(directives={"qos": "gpu"})
    assert not doctor.preflight([client_only], Cluster(), local=False, pack=False, skip=False)
    bundle.write(tmp_path / "run", [client_only], Cluster())
    assert "--gpus-per-node=1" in script(tmp_path / "run")


def test_a_job_that_fits_a_block_asks_for_one(slurm, cli, tmp_path):
    cli("dry-run", recipe(tmp_path / "r.yaml", roles=wide(1, 2), resources={"gpu_type": "gb300"}), "--output", "run")
    assert ("--segment=3" in script(tmp_path / "run")) == (slurm.version >= (24, 5))


def submit_trtllm(cli, folder, nodes, *options):
    """Run a worker of several nodes, whose ranks meet through PMIx. Returns the messages."""
    roles = {"agg": {"args": {"tensor_parallel_size": 4 * nodes}}}
    write_recipe(folder, roles, engine="trtllm", frontend={"type": "trtllm_serve"})
    file = folder / "r.yaml"
    file.write_text(file.read_text().replace("localhost", "$SRT_FRONTEND_HOST"))
    site_file(folder)
    env = {"PATH": f"{STAND_INS}:{os.environ['PATH']}"}
    return cli("submit", "r.yaml", "--wait", "--output", "run", *options, env=env).stderr


def test_each_component_has_its_own_segment(racks, cli, tmp_path):
    file = recipe(tmp_path / "r.yaml", roles=wide(1, 1, 4), resources={"gpu_type": "gb300", "het_jobs": True})
    cli("submit", file, "--simulate", "--wait", "--output", "run")
    assert re.findall(r"--segment=(\d)", script(tmp_path / "run")) == ["1", "2"]
    assert state(tmp_path / "run")["provenance"]["blocks"] == ["rack1", "rack2", "rack3"]


def test_nodes_are_renumbered_to_keep_a_worker_in_one_block(racks, cli, tmp_path):
    options = ["--set=benchmark.placement.node=dedicated", "--set=sbatch_directives.exclude=node[04-06]"]
    assert "may span two" in submit_trtllm(cli, tmp_path, 2, *options)
    ranks = re.findall(r"PMIx rank \d on (\w+)", (tmp_path / "run/points/r/logs/agg-0.log").read_text())
    assert set(ranks) == {"node01", "node02"}
    provenance = state(tmp_path / "run")["provenance"]
    assert provenance["nodes"] == ["node03", "node01", "node02"]
    assert provenance["blocks"] == ["rack1", "rack2"]
    assert not provenance["mismatches"]


def test_a_worker_that_is_wider_than_a_block_is_announced(racks, cli, tmp_path):
    assert "4 nodes will span blocks of 2" in submit_trtllm(cli, tmp_path, 4)
    (row,) = json.loads(cli("results", "run", "--format", "json").stdout)
    assert re.fullmatch(r"agg-0 spans the blocks rack\d and rack\d, so .*", row["mismatches"])


def test_a_job_that_is_preempted_with_grace_says_so_and_runs_again(slurm, cli, tmp_path):
    run = tmp_path / "run"
    sections = {"slurm": {"partition": "spare"}, "sbatch_directives": {"nodelist": "node01"}}
    file = recipe(tmp_path / "r.yaml", concurrencies=(2, 64), simulation={"faults": {"decode": "hang:40"}}, **sections)
    cli("submit", file, "--simulate", "--output", run)
    until(lambda: list(run.glob("points/*/fault-decode")))
    first = measurements(run)
    job_id = state(run)["job_id"]

    slurm.run("sbatch", "--nodelist=node01", "--exclusive", "--output=/dev/null", "--wrap=true")
    until(lambda: state(run)["ended"])
    assert state(run)["status"] == "preempted"

    cli("wait", run)
    assert [each["job_id"] for each in statuses(cli, run).values()] == [job_id]
    assert len(first) == 1 and first.items() < measurements(run).items()

"""Which job, cluster and environment a submission means, on real Slurm."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from srtslurm import Run, UserError
from srtslurm.jobs import bundle, control, launch, status
from srtslurm.rundir.ledger import Ledger
from srtslurm.site.cluster import Cluster
from tests.conftest import start_cluster
from tests.jobs.builders import point, track, until

pytestmark = pytest.mark.slurm

SLEEP = ("sleep", "600")


def submit(path, argv=SLEEP, **options):
    folder = bundle.write(path, [point(argv=argv, **options)], Cluster(container_runtime="none"))
    control.submit_due(track(folder))
    return Run(path)


def state(run):
    return run.status()["p"].status


def queue(cluster):
    return cluster.run("squeue", "-h", "-o", "%i").split()


@pytest.fixture
def own_cluster(monkeypatch):
    with start_cluster(nodes=2, settings="PrivateData=jobs") as cluster:
        cluster.use(monkeypatch)
        yield cluster


def test_a_job_with_our_id_and_name_is_not_ours(tmp_path, cli, monkeypatch):
    """The second cluster is the first one after its state was wiped."""
    monkeypatch.setattr(launch.Launcher, "_cluster", None)
    with start_cluster(nodes=1) as cluster:
        cluster.use(monkeypatch)
        old = submit(tmp_path / "old", ["false"])
        until(lambda: state(old) == "failed")
    with start_cluster(nodes=1) as cluster:
        cluster.use(monkeypatch)
        new = submit(tmp_path / "new")
        assert new.status()["p"].job_id == old.status()["p"].job_id
        assert "Nothing was running" in cli("cancel", old.path).stderr
        assert queue(cluster) == [new.status()["p"].job_id]


def test_a_run_that_replaced_another_at_its_path_does_not_take_its_job(slurm, tmp_path):
    first = submit(tmp_path / "run", directives={"begin": "now+600"})
    (job_id,) = queue(slurm)
    shutil.rmtree(first.path)
    second = submit(tmp_path / "run", directives={"begin": "now+600"})
    second.cancel()
    assert queue(slurm) == [job_id]
    slurm.run("scontrol", "update", f"job={job_id}", "StartTime=now")
    until(lambda: not queue(slurm))
    assert not list(second.path.glob("points/*/state.json"))
    with pytest.raises(UserError, match="another run"):
        first.status()


def test_a_live_job_is_unknown_from_another_cluster(slurm, own_cluster, tmp_path, cli):
    run = submit(tmp_path / "run")
    until(lambda: state(run) == "running")
    shown = json.loads(cli("status", run.path, "--json", env=slurm.env, status=1).stdout)
    assert shown["status"] == "unknown"
    for command in ("resume", "cancel", "wait"):
        assert "ask there" in cli(command, run.path, env=slurm.env, status=1).stderr
    assert not queue(slurm)
    assert state(run) == "running"


def test_a_job_that_slurm_hides_from_a_colleague_is_unknown(own_cluster, tmp_path, monkeypatch, command):
    run = submit(tmp_path / "run")
    until(lambda: state(run) == "running")
    colleague = f"{own_cluster.path}/as-admin setpriv --reuid=65534 --regid=65534 --clear-groups"
    command("squeue", f'exec {colleague} /usr/bin/squeue "$@"')
    monkeypatch.setattr(os, "getuid", lambda: 65534)
    assert "only to the user who submitted it" in run.status()["p"].detail
    with pytest.raises(UserError, match="cannot tell"):
        run.resume()


def test_a_job_is_followed_on_the_cluster_that_it_names(slurm, tmp_path, command):
    """Two clusters need one accounting database for --clusters, so here a wrapper hides the jobs without it."""
    name = re.search(r"ClusterName\s*= (\S+)", slurm.run("scontrol", "show", "config"))[1]
    for program in ("squeue", "scancel"):
        command(program, f'case "$*" in *--clusters={name}*) exec {shutil.which(program)} "$@" ;; esac')
    command("scontrol", "echo 'ClusterName = login'")
    run = submit(tmp_path / "run", directives={"clusters": name})
    until(lambda: state(run) == "running")
    assert run.resume() == []
    assert run.cancel() == control.Cancellation(["p"], [])
    assert state(run) == "cancelled"


@pytest.mark.parametrize("then", ["starts", "is cancelled"])
def test_a_job_that_slurm_accepts_late_neither_runs_nor_escapes(slurm, tmp_path, monkeypatch, command, then):
    """A wrapper holds sbatch's request back, as a stalled controller's socket does."""
    sbatch = shutil.which("sbatch")
    late = tmp_path / "late"
    command("sbatch", f"""{{ export -p; echo "{sbatch} --hold $*"; }} >{late}; echo 'Socket timed out' >&2; exit 1""")
    with pytest.raises(UserError, match="timed out"):
        submit(tmp_path / "run", ["sh", "-c", f"echo $$ >>{tmp_path}/ran; exec sleep 600"], segment=False)
    command("sbatch", f'exec {sbatch} "$@"')
    monkeypatch.setattr(status, "CLAIM_S", 0)
    run = Run(tmp_path / "run")
    assert run.resume() == ["p"]
    until(lambda: (tmp_path / "ran").exists())
    stray = subprocess.check_output(["sh", late], text=True).strip()
    if then == "starts":
        slurm.run("scontrol", "release", stray)
        until(lambda: stray not in queue(slurm))
        assert Ledger(track(run).folder.job("p")).submission(1).job_id == stray
        assert state(run) == "running"
    run.cancel()
    until(lambda: not queue(slurm), 30)
    assert len((tmp_path / "ran").read_text().split()) == 1


def test_a_frozen_controller_leaves_one_job(slurm, tmp_path, monkeypatch):
    folder = bundle.write(tmp_path / "run", [point(argv=SLEEP)], Cluster(container_runtime="none"))
    tracker = track(folder)
    launcher = launch.Launcher(tracker)
    assert launcher._cluster
    monkeypatch.setattr(launch, "CLAIM_S", 12)  # sbatch gets 2 seconds
    monkeypatch.setattr(status, "CLAIM_S", 0)
    os.kill(slurm.daemon("ctl"), signal.SIGSTOP)
    try:
        with pytest.raises(UserError, match="no answer"):
            launcher.submit({"p": tracker.ledger("p").latest()})
    finally:
        os.kill(slurm.daemon("ctl"), signal.SIGCONT)
    run = Run(folder.path)
    run.resume()
    until(lambda: state(run) == "running" and len(queue(slurm)) == 1)
    run.cancel()
    until(lambda: not queue(slurm), 30)


@pytest.mark.parametrize("directives", [{}, {"comment": "the site's own", "export": "NONE"}])
def test_a_job_knows_its_submission_whatever_the_directives(slurm, tmp_path, command, directives):
    run = submit(tmp_path / "run", directives=directives)
    until(lambda: state(run) == "running")
    assert json.loads((run.path / "points/p/state.json").read_text())["submission"] == 1
    slurm.run("scancel", run.status()["p"].job_id)
    until(lambda: not queue(slurm))
    (run.path / "points/p/state.json").unlink()
    command("squeue", "true")  # as when the queue has forgotten it
    until(lambda: state(run) == "cancelled", 30)


def test_a_resumed_job_has_the_first_submissions_environment(slurm, tmp_path, monkeypatch):
    report = (
        f"import os, sys; print(os.getenv('CONC_LIST'), os.getenv('LATER'), file=open('{tmp_path}/seen', 'a')); 1/0"
    )
    monkeypatch.setenv("CONC_LIST", "4,8")
    run = submit(tmp_path / "run", [sys.executable, "-c", report])
    assert not run.wait()
    monkeypatch.delenv("CONC_LIST")
    monkeypatch.setenv("LATER", "1")
    run.resume()
    run.wait()
    assert (tmp_path / "seen").read_text().splitlines() == ["4,8 None"] * 2


def test_cancel_works_without_the_submissions_record(slurm, tmp_path, cli):
    run = submit(tmp_path / "run", directives={"begin": "now+600"})
    (run.path / "jobs/p/submissions/1/submission.json").write_text("")
    assert "submission.json" in cli("cancel", run.path).stderr
    assert not queue(slurm)

"""Holding state.json against answers of Slurm's that are hard to bring about on the test cluster."""

import shutil
import time

import pytest

from srtslurm import Run
from srtslurm.errors import UserError
from srtslurm.jobs import bundle, control
from srtslurm.rundir import records
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.ledger import CLAIM_S, Ledger, Submission, new_token
from srtslurm.rundir.state import State
from srtslurm.rundir.status import Status
from srtslurm.site.cluster import Cluster
from tests.jobs.builders import point, point_statuses, track


@pytest.fixture
def run(tmp_path, command):
    command("sacct", "exit 1")
    command("scontrol", "echo 'ClusterName = mini'")
    return bundle.write(tmp_path / "run", [point("p"), point("q")], Cluster(), pack=True)


TOKEN = new_token()


def submitted(run, job_id="7", age_s=0):
    ledger = Ledger(run.job("p"))
    script = ledger.script(1, TOKEN)
    ledger.claim(Submission(1, time.time() - age_s, job_id, script=script, title="p", token=TOKEN))


def reported(run, status, job_id="7"):
    records.write(run.point("p").state, State(Status(status), job_id, started=1))


def queue(run, state, job_id="7"):
    script = Ledger(run.job("p")).latest().script
    return f"echo '{job_id}|{state}|None|{script}\x1fp\x1f(null)'"


def seen(run):
    return " ".join(each.status for each in point_statuses(run).values())


@pytest.mark.parametrize(
    ("supervisor", "slurm", "expected"),
    [
        ("running", "RUNNING", "running queued"),
        ("ok", "RUNNING", "ok queued"),
        ("failed", "RUNNING", "failed queued"),
        ("running", "SUSPENDED", "queued queued"),
        ("preempted", "REQUEUE_HOLD", "queued queued"),
        ("cancelled", "PENDING", "queued queued"),
        ("running", "FAILED", "lost lost"),
        ("running", "COMPLETED", "lost lost"),
        ("running", "NODE_FAIL", "node_fail node_fail"),
        ("failed", "NODE_FAIL", "node_fail node_fail"),
        ("cancelled", "PREEMPTED", "preempted preempted"),
        ("cancelled", "TIMEOUT", "timeout timeout"),
        ("timeout", "FAILED", "timeout timeout"),
        ("failed", "CANCELLED", "failed cancelled"),
    ],
)
def test_both_witnesses_are_heard(run, command, supervisor, slurm, expected):
    submitted(run)
    reported(run, supervisor)
    command("squeue", queue(run, slurm, "7+0"))
    assert seen(run) == expected


def test_an_earlier_attempts_state_is_not_taken_for_this_ones(run, command):
    submitted(run)
    reported(run, "failed", job_id="3")
    command("squeue", queue(run, "RUNNING"))
    assert seen(run) == "queued queued"


def test_a_reused_id_is_not_our_job(run, command):
    submitted(run)
    reported(run, "running")
    command("squeue", "echo '7|RUNNING|None|/elsewhere/job.sh\x1fother\x1f(null)'")
    assert seen(run) == "lost lost"


def test_a_job_is_still_ours_if_the_sites_sbatch_copied_its_script(run, command):
    submitted(run)
    command("squeue", f"echo '7|PENDING|Priority|/tmp/copy\x1fp\x1f{TOKEN}'")
    assert point_statuses(run)["p"].detail == "Priority"


def test_an_ending_comes_from_accounting_and_is_remembered(run, command):
    submitted(run)
    command("squeue", "true")
    command("sacct", f"echo 'JobID|State|SubmitLine'; echo '7|CANCELLED by 1000|sbatch {TOKEN}'; echo '7|TIMEOUT|x'")
    assert seen(run) == "cancelled cancelled"
    assert not Run(run.path).wait()
    command("squeue", f"touch {run.path}/asked")
    assert seen(run) == "cancelled cancelled"
    assert not (run.path / "asked").exists()


def test_a_script_that_fails_before_the_supervisor_starts_is_quoted(run, command):
    submitted(run)
    command("squeue", queue(run, "FAILED"))
    run.job("p").log("7").write_text("node01 has no Python 3.9 or newer\n")
    status = point_statuses(run)["p"]
    assert (status.status, status.failure.error) == ("failed", "node01 has no Python 3.9 or newer")


def test_a_silent_controller_ends_nothing_and_resumes_nothing(run, command):
    submitted(run)
    reported(run, "running")
    command("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert seen(run) == "unknown unknown"
    with pytest.raises(UserError, match="Unable to contact"):
        control.resume(track(run))


def test_a_copy_can_be_read_where_there_is_no_slurm(run, tmp_path, monkeypatch):
    submitted(run)
    reported(run, "ok")
    monkeypatch.setenv("PATH", "")
    assert seen(RunDir(shutil.copytree(run.path, tmp_path / "copy"))) == "ok unknown"


def test_a_job_whose_submitter_died_is_found_rather_than_repeated(run, command):
    submitted(run, job_id="", age_s=CLAIM_S + 1)
    command("squeue", queue(run, "PENDING", "12"))
    assert control.resume(track(run)) == []
    assert point_statuses(run)["p"].job_id == "12"


def test_a_claim_that_came_to_nothing_expires(run, command):
    submitted(run, job_id="", age_s=CLAIM_S - 1)
    command("squeue", "true")
    assert control.resume(track(run)) == ["p"]
    assert seen(run) == "pending pending"


def test_an_sbatch_that_timed_out_but_queued_the_job_is_not_repeated(run, command):
    command("sbatch", "echo 'Socket timed out on send/recv operation' >&2; exit 1")
    with pytest.raises(UserError, match="timed out"):
        control.submit_due(track(run))
    command("squeue", queue(run, "PENDING"))
    assert control.resume(track(run)) == []


def test_many_jobs_cost_one_question(tmp_path, command):
    command("scontrol", "echo 'ClusterName = mini'")
    run = bundle.write(tmp_path / "run", [point(f"p{index}") for index in range(40)], Cluster())
    command("sbatch", "echo 'Welcome to the cluster'; echo \"$$;mini\"")
    command("squeue", f"echo squeue >> {tmp_path}/calls")
    command("sacct", f"echo sacct >> {tmp_path}/calls")
    control.submit_due(track(run))
    assert len({each.job_id for each in point_statuses(run).values()}) == 40
    assert (tmp_path / "calls").read_text().split() == ["squeue", "sacct"]


def test_a_half_submitted_job_does_not_delay_cancelling_the_others(tmp_path, command):
    run = bundle.write(tmp_path / "run", [point("p"), point("q")], Cluster())
    submitted(run)
    Ledger(run.job("q")).claim(Submission(1, time.time(), token=new_token()))
    command("squeue", queue(run, "RUNNING"))
    command("scancel", f'echo "$@" >> {tmp_path}/cancelled')
    assert control.cancel(track(run), patience_s=1) == control.Cancellation(["p"], ["p", "q"])
    assert (tmp_path / "cancelled").read_text() == "7\n"

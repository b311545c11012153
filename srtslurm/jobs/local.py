"""Supervisors on this machine, for `--local`."""

import contextlib
import os
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path

from srtslurm.rundir.layout import JobDir, RunDir
from srtslurm.rundir.ledger import Submission


def search_path(tools: Path, architecture: str) -> str:
    """A job's PATH: what `srtslurm setup` staged comes first."""
    return f"{tools / architecture / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def start(run: RunDir, job: JobDir, job_id: str, cwd: Path, tools: Path) -> list[int]:
    """Start the job's supervisor, detached from our terminal, and return what identifies its process."""
    with job.log(job_id).open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", run.zipapp, "runtime", job.path],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=cwd,
            env=os.environ | {"SRTSLURM_JOB_ID": job_id, "PATH": search_path(tools, platform.machine())},
            start_new_session=True,
        )
    identity = [process.pid, _birth(process.pid) or 0]
    threading.Thread(target=process.wait, daemon=True).start()
    return identity


def look(submission: Submission) -> dict[str, str]:
    """Its state, in Slurm's words."""
    if submission.process and submission.host != platform.node():
        return {"State": "UNKNOWN", "Reason": f"it was started on {submission.host}; ask there"}
    alive = submission.process and _birth(submission.process[0]) == submission.process[1]
    return {"State": "RUNNING" if alive else "GONE"}


def cancel(submission: Submission) -> None:
    if look(submission)["State"] == "RUNNING":
        with contextlib.suppress(ProcessLookupError):
            os.kill(submission.process[0], signal.SIGTERM)


def _birth(pid: int) -> int | None:
    """When a live process started, which tells it from a later one with its id. 0 on systems without /proc."""
    try:
        if sys.platform != "linux":
            os.kill(pid, 0)
            return 0
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])

"""Supervisors on this machine, for `--local`."""

import contextlib
import os
import platform
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from srtslurm.jobs.slurm import GONE
from srtslurm.jobs.tracking import OUT_OF_SIGHT, Sighting
from srtslurm.rundir.ledger import Submission


def search_path(tools: Path, architecture: str, variables: Mapping[str, str] = os.environ) -> str:
    """A job's PATH: what `srtslurm setup` staged comes first."""
    return f"{tools / architecture / 'bin'}{os.pathsep}{variables.get('PATH', os.defpath)}"


def start(argv: Sequence[str | Path], log: Path, cwd: Path, variables: Mapping[str, str]) -> list[int]:
    """Start a process that is detached from our terminal, and return its id and start time."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=cwd, env=variables, start_new_session=True
        )
    identity = [process.pid, _start_time(process.pid) or 0]
    threading.Thread(target=process.wait, daemon=True).start()
    return identity


def look(submission: Submission) -> Sighting:
    if not submission.process:
        return Sighting(GONE)
    if submission.host != platform.node():
        return Sighting(OUT_OF_SIGHT, reason=f"it was started on {submission.host}; ask there")
    return Sighting("RUNNING" if _is_alive(submission) else GONE, submission.job_id)


def cancel(submission: Submission) -> None:
    if look(submission).live:
        with contextlib.suppress(ProcessLookupError):
            os.kill(submission.process[0], signal.SIGTERM)


def _is_alive(submission: Submission) -> bool:
    pid, *started = submission.process
    if started:
        return _start_time(pid) == started[0]
    try:  # its record is damaged, and the supervisor's own note has only the id
        return submission.token.encode() in Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False


def _start_time(pid: int) -> int | None:
    """When a live process started, which tells it from a later one with its id. 0 on systems without /proc."""
    try:
        if sys.platform != "linux":
            os.kill(pid, 0)
            return 0
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])

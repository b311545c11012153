"""What has been asked of a job and what was done about it. Several commands may be at work on a run at once.

jobs/JOB/request                        the number of the submission that is wanted; `cancel` removes it
jobs/JOB/submissions/N/                 whoever makes this folder, and nobody else, submits for the Nth time
jobs/JOB/submissions/N/submission.json  Submission
jobs/JOB/submissions/N/ending           how it ended, kept because Slurm forgets
"""

import contextlib
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from srtslurm.rundir.files import publish, publish_new, read_json, write_json
from srtslurm.rundir.layout import JobDir

TOKEN_VARIABLE = "SRTSLURM_SUBMISSION"
CLAIM_S = 60  # sbatch gets this long. After it, a submission that Slurm does not list never happened.


@dataclass(frozen=True)
class Submission:
    number: int = 0  # 0: never submitted
    time: float = 0
    job_id: str = ""  # empty until it is known
    uid: int = 0
    script: str = ""  # these two as Slurm lists them
    title: str = ""
    host: str = ""
    process: list[int] = field(default_factory=list)  # a local supervisor's id and start time


@dataclass(frozen=True)
class Ledger:
    job: JobDir

    def _folder(self, number: int) -> Path:
        return self.job.path / "submissions" / str(number)

    def begin(self) -> None:
        """Request the first submission. Nobody reads the run yet, so this skips a sync that large sweeps would feel."""
        (self.job.path / "request").write_text("1")

    def request(self, number: int) -> None:
        publish(self.job.path / "request", b"%d" % number)

    def withdraw(self) -> None:
        (self.job.path / "request").unlink(missing_ok=True)

    def requested(self) -> int:
        return int(_text(self.job.path / "request") or 0)

    def latest(self) -> Submission:
        number = 0
        while self._folder(number + 1).exists():
            number += 1
        if number:
            with contextlib.suppress(FileNotFoundError):
                return Submission(**read_json(self._folder(number) / "submission.json"))
            with contextlib.suppress(FileNotFoundError):
                return Submission(number, self._folder(number).stat().st_mtime)
            return self.latest()  # the claim was released meanwhile
        return Submission()

    def claim(self, submission: Submission) -> bool:
        try:
            self._folder(submission.number).mkdir(parents=True)  # atomic on NFS and Lustre too
        except FileExistsError:
            return False
        self.record(submission)
        return True

    def admit(self, job_id: str) -> Optional[int]:
        """The number of the submission that started this supervisor, or 0 if its script was started by hand.

        None means that the supervisor must exit without writing: it was superseded, or belongs to another run.
        """
        token = os.environ.get(TOKEN_VARIABLE)
        if not token:
            return 0
        marker = next(self.job.path.glob(f"submissions/*/{token}.sbatch"), None)
        if marker is None:
            return None
        number = int(marker.parent.name)
        publish_new(marker.with_name("started"), job_id.encode())
        if _text(marker.with_name("started")) != job_id or self._folder(number + 1).exists():
            return None
        return number

    def release(self, submission: Submission) -> None:
        shutil.rmtree(self._folder(submission.number))

    def record(self, submission: Submission) -> None:
        write_json(self._folder(submission.number) / "submission.json", vars(submission))

    def ending(self, submission: Submission) -> str:
        return _text(self._folder(submission.number) / "ending")

    def keep_ending(self, submission: Submission, ending: str) -> None:
        with contextlib.suppress(OSError):  # a reader may have no right to write
            publish(self._folder(submission.number) / "ending", ending.encode())


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""

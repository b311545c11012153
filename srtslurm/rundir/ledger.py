"""What has been asked of a job and what was done about it. Several commands may be at work on a run at once.

jobs/JOB/request                        the number of the submission that is wanted; `cancel` removes it
jobs/JOB/submissions/N/                 whoever makes this folder, and nobody else, submits for the Nth time
jobs/JOB/submissions/N/claim.json       Submission, as it was about to be made
jobs/JOB/submissions/N/submission.json  Submission, with the job's id
jobs/JOB/submissions/N/TOKEN.sbatch     a link to the job's script, whose random name the job is recognised by
jobs/JOB/submissions/N/started.json     Start, from the supervisor
jobs/JOB/submissions/N/ending           how it ended, kept because Slurm forgets

Paths are strings here: over thousands of jobs, pathlib costs more than the system calls.
"""

import contextlib
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Optional

from srtslurm.rundir import records
from srtslurm.rundir.files import publish, publish_new, read_file, write_file
from srtslurm.rundir.layout import JOB_SCRIPT, JobDir
from srtslurm.rundir.reader import PLAIN_READER, FileReader
from srtslurm.rundir.records import DamagedFileError, value_class

TOKEN_VARIABLE = "SRTSLURM_SUBMISSION"
CLAIM_S = 60  # sbatch gets this long. After it, a submission that Slurm does not list may be made again.


@dataclass(frozen=True)
class ClusterIdentity:
    """Tells apart Slurm clusters that share a file system. Sites leave the name at its default, so it is not enough."""

    name: str
    controllers: tuple[str, ...] = ()

    def matches(self, other: "ClusterIdentity") -> bool:
        if self.name != other.name:
            return False
        return self.controllers == other.controllers or not set(self.controllers).isdisjoint(other.controllers)


@value_class
class Submission:
    number: int = 0  # 0: never submitted
    time: float = 0
    job_id: str = ""  # empty until it is known
    uid: int = 0
    script: str = ""  # these two as Slurm lists them
    title: str = ""
    host: str = ""
    process: list[int] = field(default_factory=list)  # a local supervisor's id and, where known, its start time
    token: str = ""  # random; format 1 had none
    cluster: Optional[ClusterIdentity] = None  # the one that sbatch was called on
    sent_to: str = ""  # the name of another, if the job went there


@dataclass(frozen=True)
class Start:
    """A supervisor's note that it has started, which outlives a submitter that never learnt the job's id."""

    job_id: str
    host: str
    pid: int


def new_token() -> str:
    return f"srtslurm-{os.urandom(10).hex()}"


class Ledger:
    def __init__(self, job: JobDir, reader: FileReader = PLAIN_READER) -> None:
        self.job = job
        self._reader = reader
        self._request = f"{job.path}/request"
        self._submissions = f"{job.path}/submissions"
        self.damaged: list[DamagedFileError] = []  # the files that reading had to do without

    def begin(self) -> None:
        """Request the first submission. Nobody reads the job yet, so this skips a sync that large sweeps would feel."""
        write_file(self._request, b"1")

    def request(self, number: int) -> None:
        publish(Path(self._request), b"%d" % number)

    def withdraw(self) -> None:
        Path(self._request).unlink(missing_ok=True)

    def requested(self) -> int:
        text = self._read_text(self._request)
        if text is None:
            return 0
        if not text.isdecimal():
            self.damaged.append(DamagedFileError(Path(self._request), "it does not hold a number"))
            return 0
        return int(text)

    def is_due(self) -> bool:
        """Whether a submission is wanted that has not been made."""
        number = self.requested()
        return bool(number) and not self._is_claimed(number)

    def may_be_live(self) -> bool:
        """Whether the job was submitted, and has not been seen to end."""
        latest = self.latest()
        return bool(latest.number) and not self.ending(latest)

    def latest(self) -> Submission:
        number = 0
        while self._is_claimed(number + 1):
            number += 1
        if not number:
            return Submission()
        try:
            return self.submission(number)
        except FileNotFoundError:  # the claim was released meanwhile
            return self.latest()

    def submission(self, number: int) -> Submission:
        """A submission's record, completed from the files beside it where it is unfinished or damaged."""
        path = f"{self._folder(number)}/submission.json"
        try:
            submission = self._reader.record(Submission, path)
            if submission.number != number:
                raise DamagedFileError(Path(path), "it is not this submission's record")
        except FileNotFoundError:
            submission = self._rebuild(number)
        except DamagedFileError as error:
            self.damaged.append(error)
            submission = self._rebuild(number)
        if submission.job_id:
            return submission
        start = self.start(number)
        if start is None:
            return submission
        return replace(submission, job_id=start.job_id, host=start.host, process=[start.pid])

    def start(self, number: int) -> Optional[Start]:
        try:
            return records.read(Start, Path(self._folder(number), "started.json"))
        except FileNotFoundError:
            return None
        except DamagedFileError as error:
            self.damaged.append(error)
            return None

    def script(self, number: int, token: str) -> str:
        """The path to give sbatch."""
        return f"{self._folder(number)}/{token}.sbatch"

    def claim(self, submission: Submission) -> bool:
        """Take the right to make this submission. Of several commands at once, exactly one gets it."""
        folder = self._folder(submission.number)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._submissions)
        try:
            os.mkdir(folder)  # atomic on NFS and Lustre too
        except FileExistsError:
            return False
        os.symlink(f"../../{JOB_SCRIPT}", self.script(submission.number, submission.token))
        write_file(f"{folder}/claim.json", records.encode(submission))
        return True

    def release(self, submission: Submission) -> None:
        shutil.rmtree(self._folder(submission.number))

    def record(self, submission: Submission) -> None:
        """Write down the job's id. It is not synced, since the token finds the job should this be lost."""
        folder = self._folder(submission.number)
        draft = f"{folder}/.submission.tmp"
        write_file(draft, records.encode(submission))
        os.replace(draft, f"{folder}/submission.json")

    def admit(self, job_id: str) -> Optional[int]:
        """The number of the submission that started this supervisor, or 0 if its script was started by hand.

        None means that the supervisor must exit without writing: it was superseded, or belongs to another run.
        """
        token = os.environ.get(TOKEN_VARIABLE)
        if not token:
            return 0
        link = next((path for path in self.job.path.glob("submissions/*/*.sbatch") if path.stem == token), None)
        if link is None:
            return None
        number = int(link.parent.name)
        unconfirmed = not self.submission(number).job_id
        # Note first, look second. Whoever submits again does the reverse, so at least one sees the other.
        start = Start(job_id, os.uname().nodename, os.getpid())
        publish_new(link.with_name("started.json"), records.encode(start))
        if (self.start(number) or start).job_id != job_id:  # sbatch repeated a request, and Slurm took both
            return None
        if self._is_claimed(number + 1):
            return None
        if unconfirmed and not os.path.exists(self._request):  # `cancel` had no id to stop it by
            return None
        return number

    def ending(self, submission: Submission) -> str:
        return self._read_text(f"{self._folder(submission.number)}/ending") or ""

    def keep_ending(self, submission: Submission, ending: str) -> None:
        with contextlib.suppress(OSError):  # a colleague may wait for a run without the right to write to it
            publish(Path(self._folder(submission.number), "ending"), ending.encode())

    def _folder(self, number: int) -> str:
        return f"{self._submissions}/{number}"

    def _is_claimed(self, number: int) -> bool:
        try:
            os.stat(self._folder(number))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def _rebuild(self, number: int) -> Submission:
        folder = Path(self._folder(number))
        with contextlib.suppress(FileNotFoundError, DamagedFileError):  # it may be half written as yet
            claim = records.read(Submission, folder / "claim.json")
            if claim.number == number:
                return claim
        stat = folder.stat()
        link = next(folder.glob("*.sbatch"), None)
        if link is None:
            return Submission(number, stat.st_mtime, uid=stat.st_uid, script=str(self.job.script))
        return Submission(number, link.lstat().st_mtime, uid=stat.st_uid, script=str(link), token=link.stem)

    def _read_text(self, path: str) -> Optional[str]:
        try:
            return read_file(path).decode(errors="replace").strip()
        except FileNotFoundError:
            return None
        except OSError as error:
            self.damaged.append(DamagedFileError(Path(path), error.strerror or str(error)))
            return None

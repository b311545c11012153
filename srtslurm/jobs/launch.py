"""Starting a run's jobs, on Slurm or on this machine, and writing down that they were started."""

import functools
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import environment, fetch_record, local, slurm
from srtslurm.jobs.status import Tracker
from srtslurm.rundir.files import read_file
from srtslurm.rundir.layout import JOB_SCRIPT, JobDir
from srtslurm.rundir.ledger import CLAIM_S, TOKEN_VARIABLE, ClusterIdentity, Ledger, Submission, new_token
from srtslurm.rundir.manifest import Batch
from srtslurm.rundir.records import revised

OnSubmit = Callable[[str, str], None]  # is given the name and id of each job that is submitted


class Launcher:
    def __init__(
        self, tracker: Tracker, on_submit: OnSubmit | None = None, after: Mapping[int, list[str]] | None = None
    ) -> None:
        """`after` has the ids of the jobs that each batch must wait for."""
        self._after = after or {}
        self._tracker = tracker
        self._folder = tracker.folder
        self._on_submit = on_submit
        self._variables: dict[int, dict[str, str]] = {}  # this and the next are by batch
        self._sbatches: dict[int, slurm.Sbatch] = {}

    def check(self, jobs: Iterable[str]) -> None:
        """Raise if these jobs cannot be submitted from here."""
        manifest = self._tracker.manifest
        for batch in (self._tracker.batches[name] for name in jobs):
            if not self._tracker.local and str(self._folder.path) != manifest.path:
                raise UserError(f"the run's scripts expect it at {manifest.path}; move it back there")
            if batch.number not in self._variables:
                self._variables[batch.number] = environment.restore(self._folder, batch)

    def submit(self, jobs: Mapping[str, Submission]) -> None:
        """Submit each of these jobs, given with its latest submission, unless someone else does so first."""
        self.check(jobs)
        if threading.current_thread() is not threading.main_thread():
            self._submit_each(jobs, threading.Event())
            return
        # Ctrl-C reaches only the main thread, so another can finish writing down the job that it has submitted.
        interrupted = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(self._submit_each, jobs, interrupted).result()
            finally:
                interrupted.set()

    def _submit_each(self, jobs: Mapping[str, Submission], interrupted: threading.Event) -> None:
        for name, previous in jobs.items():
            if interrupted.is_set():
                return
            job_id = self._submit(name, previous)
            if job_id and self._tracker.batches[name].links:
                self._link(name, job_id)
            if job_id and self._on_submit:
                self._on_submit(name, job_id)

    def _submit(self, name: str, previous: Submission) -> str | None:
        ledger = self._tracker.ledger(name)
        batch = self._tracker.batches[name]
        script = "" if self._tracker.local else _read_script(ledger.job)
        claim = self._new_submission(ledger, previous.number + 1, batch, script)
        if not ledger.claim(claim):
            return None
        if previous.number and not previous.job_id and ledger.start(previous.number):
            ledger.release(claim)  # the submission that we had given up on has started after all
            return None
        try:
            if self._tracker.local:
                submission = self._start_here(name, claim, batch)
            else:
                submission = self._send_to_slurm(claim, batch, script)
        except (slurm.SlurmError, OSError) as error:
            if not isinstance(error, slurm.NoAnswerError):  # or else it may be queued, and will be found there
                ledger.release(claim)
            raise UserError(f"{name} was not submitted: {error}") from None
        ledger.record(submission)
        if not ledger.requested():  # it was cancelled in the meantime
            if self._tracker.local:
                local.cancel(submission)
            else:
                slurm.scancel([submission.job_id], submission.sent_to)
        return submission.job_id

    def _new_submission(self, ledger: Ledger, number: int, batch: Batch, script: str) -> Submission:
        token = new_token()
        cluster = None
        sent_to = ""
        if not self._tracker.local:
            cluster = self._cluster
            sent_to = self._sbatch(batch).other_cluster(script)  # known beforehand, in case sbatch does not answer
        return Submission(
            number,
            time.time(),
            uid=os.getuid(),
            script=ledger.script(number, token),
            title=batch.title or ledger.job.path.name,
            host=platform.node(),
            token=token,
            cluster=cluster,
            sent_to=sent_to,
        )

    @functools.cached_property
    def _cluster(self) -> ClusterIdentity | None:
        try:
            return slurm.controller().identity
        except slurm.NoAnswerError as error:
            raise UserError(f"Slurm does not answer: {error}") from None
        except slurm.SlurmError:  # some sites keep scontrol from their users
            return None

    def _working_folder(self, batch: Batch) -> Path:
        if batch.cwd and Path(batch.cwd).is_dir():
            return Path(batch.cwd)
        return self._folder.path

    def _sbatch(self, batch: Batch) -> slurm.Sbatch:
        number = batch.number
        if number not in self._sbatches:
            after = self._after.get(number, ())
            cwd = self._working_folder(batch)
            self._sbatches[number] = slurm.Sbatch(self._variables[number], cwd, after, timeout_s=CLAIM_S - 10)
        return self._sbatches[number]

    def _send_to_slurm(self, claim: Submission, batch: Batch, script: str) -> Submission:
        job_id, cluster = self._sbatch(batch).submit(claim.script, script, claim.token)
        if claim.cluster and cluster == claim.cluster.name:
            cluster = ""
        return revised(claim, job_id=job_id, sent_to=cluster)

    def _start_here(self, name: str, claim: Submission, batch: Batch) -> Submission:
        job = self._folder.job(name)
        job_id = f"local-{os.urandom(4).hex()}"
        variables = self._variables[batch.number]
        variables = variables | {
            "SRTSLURM_JOB_ID": job_id,
            TOKEN_VARIABLE: claim.token,
            "PATH": local.search_path(Path(batch.tools), platform.machine(), variables),
        }
        argv: list[str | Path] = [sys.executable, "-I", "-S", self._folder.path / batch.zipapp, "runtime", job.path]
        process = local.start(argv, job.log(job_id), self._working_folder(batch), variables)
        return revised(claim, job_id=job_id, process=process)

    def _link(self, name: str, job_id: str) -> None:
        """Pipelines written for srtctl read outputs/<job id>/logs/, and follow sweep_<job id>.log there."""
        point = self._folder.point(name)
        log = self._folder.job(name).log(job_id)
        batch = self._tracker.batches[name]
        link = Path(batch.links, job_id)
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():  # Slurm has used this id before
            link.unlink()
        link.symlink_to(os.path.relpath(point.path, link.parent.resolve()))
        _link_log(log, point.logs / log.name)
        # A job whose fetch job fails never starts, and such pipelines keep nothing but logs/.
        for fetch_log in fetch_record.logs(self._folder, batch.number, self._after.get(batch.number, ())):
            _link_log(fetch_log, point.logs / f"fetch-{fetch_log.name}")


def _link_log(log: Path, link: Path) -> None:
    """A hard link, unlike a symbolic one, survives being archived."""
    log.touch()
    link.unlink(missing_ok=True)
    link.hardlink_to(log)


def _read_script(job: JobDir) -> str:
    try:
        return read_file(f"{job.path}/{JOB_SCRIPT}").decode()
    except (OSError, ValueError) as error:
        raise UserError(f"{job.path.name} was not submitted: its script cannot be read: {error}") from None

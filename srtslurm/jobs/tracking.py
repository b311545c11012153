"""Tracking and cancelling Slurm jobs, through submitit. Importing it is slow, so this module is loaded on demand."""

import contextlib
import re
import time
from collections.abc import Sequence

from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from srtslurm.jobs import slurm
from srtslurm.rundir.ledger import Submission

GONE = {"State": "GONE"}


class Watcher(SlurmInfoWatcher):
    """submitit's batching and back-off. It knows only sacct, which lags or is absent, so squeue is asked first."""

    def __init__(self) -> None:
        super().__init__(delay_s=30)
        self._submissions: Sequence[Submission] = ()
        self._news: object = None
        self._error = ""

    def look(self, submissions: Sequence[Submission], news: object) -> list[dict[str, str]]:
        """The JobID, State and Reason of each. A change in `news` brings a fresh answer and restarts the back-off."""
        self._submissions = submissions
        if (submissions, news) != self._news:
            self._news, self._start_time = (submissions, news), time.time()
            self.update()
        self.update_if_long_enough("standard")
        if self._error:
            return [{"State": "UNKNOWN", "Reason": self._error} for _ in submissions]
        return [self._info_dict.get(each.script, GONE) for each in submissions]

    def update(self) -> None:
        try:
            self._info_dict, self._error = self._queue(), ""
        except slurm.SlurmError as error:
            self._error = str(error)
        else:
            self._info_dict |= self._accounts([s for s in self._submissions if s.script not in self._info_dict])
        self._last_status_check = time.time()

    def _queue(self) -> dict[str, dict[str, str]]:
        """Ids are reused, and a site's sbatch may run a copy of the script, so a job is ours by id and either name."""
        by_id = {each.job_id: each for each in self._submissions}
        nameless = {each.script for each in self._submissions if not each.job_id}  # cut short before learning its id
        users = ",".join({str(each.uid) for each in self._submissions})
        options = ("--noheader", "--all", "--states=all", "--sort=i", f"--user={users}", "--format=%i|%T|%r|%o\x1f%j")
        # A heterogeneous job goes by its first component, 7+0.
        rows = re.findall(r"^(\d+)(?:\+0)?\|(\w+)\|(.*?)\|(.*)\x1f(.*)$", slurm.call("squeue", *options), re.MULTILINE)
        found = {}
        for job_id, state, reason, script, title in rows:
            ours = by_id.get(job_id)
            if ours and (script == ours.script or title == ours.title):
                found[ours.script] = {"JobID": job_id, "State": state, "Reason": reason}
            elif script in nameless:
                found[script] = {"JobID": job_id, "State": state, "Reason": reason}
        return found

    def _accounts(self, submissions: Sequence[Submission]) -> dict[str, dict[str, str]]:
        """How jobs ended that have left the queue, where there is accounting."""
        scripts = {each.job_id: each.script for each in submissions if each.job_id}
        rows: dict[str, dict[str, str]] = {}
        with contextlib.suppress(slurm.SlurmError):
            if scripts:
                jobs = "--jobs=" + ",".join(scripts)
                rows = self.read_info(slurm.call("sacct", "--allocations", "--parsable2", "-oJobID,State", jobs))
        states = {job_id.removesuffix("+0"): row["State"].split()[0] for job_id, row in rows.items()}
        return {
            script: {"State": states[job_id]}
            for job_id, script in scripts.items()
            if states.get(job_id) in slurm.ENDINGS
        }


def cancel(job_ids: Sequence[str]) -> None:
    # One call, since scancel takes a list: between two, a queued job could start on the nodes just freed.
    SlurmJob(".", ",".join(job_ids)).cancel(check=False)

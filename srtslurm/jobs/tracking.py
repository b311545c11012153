"""Finding a run's jobs in Slurm's queue and accounts.

Ids are used again and names are shared, so a job is known by its submission's token.
"""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from srtslurm.jobs import slurm
from srtslurm.rundir.ledger import Submission

# Our words, beside Slurm's states.
NO_ANSWER = "NO_ANSWER"  # Slurm did not answer, and may later
OUT_OF_SIGHT = "OUT_OF_SIGHT"  # the job cannot be seen from this machine, or by this user
SUBMITTING = "SUBMITTING"

SHORTEST_DELAY_S = 2
LONGEST_DELAY_S = 30
_TOKEN = re.compile(r"srtslurm-[0-9a-f]{20}")
# A heterogeneous job goes by its first component, 7+0. The last field is free text, and may hold anything.
_QUEUE_FORMAT = "%i|%T|%r|%o\x1f%j\x1f%k"
_QUEUE_ROW = re.compile(r"^(\d+)(?:\+0)?\|(\w+)\|(.*?)\|(.*?)\x1f(.*?)\x1f(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Sighting:
    """What Slurm, or this machine, says of one submission."""

    state: str
    job_id: str = ""
    reason: str = ""
    cluster: str = ""  # empty for this machine's own
    duplicates: tuple[str, ...] = ()  # other live jobs of the same submission: sbatch repeats an unanswered request

    @property
    def live(self) -> bool:
        """Whether the job was seen, and has not ended."""
        return self.state not in ("", NO_ANSWER, OUT_OF_SIGHT, SUBMITTING, *slurm.ENDINGS)


@dataclass(frozen=True)
class QueueRow:
    job_id: str
    state: str
    reason: str
    script: str
    title: str
    comment: str


class SlurmWatcher:
    """Asks about all jobs at once, and less and less often while nothing changes."""

    def __init__(self) -> None:
        self._question: object = None
        self._changed_at = 0.0
        self._asked_at = 0.0
        self._sightings: list[Sighting] = []
        self._controller: slurm.Controller | None = None

    def look(self, submissions: Sequence[Submission], news: object) -> list[Sighting]:
        """A sighting for each submission. A change in `news` brings a fresh answer, and restarts the back-off."""
        now = time.monotonic()
        if (submissions, news) != self._question:
            self._question = (submissions, news)
            self._changed_at = now
        elif now - self._asked_at < min(LONGEST_DELAY_S, max(SHORTEST_DELAY_S, (now - self._changed_at) / 2)):
            return self._sightings
        by_cluster: dict[str, dict[int, Submission]] = {}
        for index, submission in enumerate(submissions):
            by_cluster.setdefault(submission.sent_to, {})[index] = submission
        found: dict[int, Sighting] = {}
        for cluster, group in by_cluster.items():
            found.update(zip(group, self._ask(list(group.values()), cluster), strict=True))
        self._sightings = [found[index] for index in range(len(submissions))]
        self._asked_at = time.monotonic()
        return self._sightings

    def _ask(self, submissions: list[Submission], cluster: str) -> list[Sighting]:
        try:
            queue = Queue(submissions, cluster)
            sightings = [queue.find(each) or self._out_of_sight(each) for each in submissions]
        except slurm.SlurmError as error:
            return [Sighting(NO_ANSWER, reason=str(error))] * len(submissions)
        # sacct lags, and many clusters have none, so it is asked only about jobs that have left the queue.
        gone = [each for each, sighting in zip(submissions, sightings, strict=True) if sighting is None]
        endings = _endings_in_accounts(gone, cluster)
        return [
            sighting or Sighting(endings.get(each.job_id, slurm.GONE))
            for each, sighting in zip(submissions, sightings, strict=True)
        ]

    def _out_of_sight(self, submission: Submission) -> Sighting | None:
        """A job that the queue does not list has ended only if it would have been listed."""
        if submission.cluster is None:
            return None
        self._controller = self._controller or slurm.controller()
        if not submission.cluster.matches(self._controller.identity):
            reason = f"it was submitted to the cluster {submission.cluster.name}, from {submission.host}; ask there"
            return Sighting(OUT_OF_SIGHT, reason=reason)
        if self._controller.hides_jobs and os.getuid() not in (0, submission.uid):
            return Sighting(OUT_OF_SIGHT, reason="this cluster shows a job only to the user who submitted it")
        return None


class Queue:
    """The jobs that one cluster lists for the users who made these submissions."""

    def __init__(self, submissions: Sequence[Submission], cluster: str) -> None:
        options = ["--noheader", "--all", "--states=all", "--sort=i", f"--format={_QUEUE_FORMAT}"]
        users = {each.uid for each in submissions}
        if 0 not in users:  # sites seldom let root's jobs run as root
            options.append("--user=" + ",".join(map(str, users)))
        listing = slurm.call("squeue", *slurm.cluster_option(cluster), *options)
        self._cluster = cluster
        self._index: dict[str, list[QueueRow]] = {}  # by id, by script and by token
        for fields in _QUEUE_ROW.findall(listing):
            row = QueueRow(*fields)
            for key in {row.job_id, row.script, *_TOKEN.findall(f"{row.script} {row.comment}")} - {""}:
                self._index.setdefault(key, []).append(row)

    def find(self, submission: Submission) -> Sighting | None:
        rows = self._index.get(submission.token)
        if not rows:
            candidates = self._index.get(submission.job_id or submission.script, [])
            rows = [row for row in candidates if _matches_without_token(row, submission)]
        if not rows:
            return None
        ours = next((row for row in rows if row.job_id == submission.job_id), rows[0])
        duplicates = tuple(row.job_id for row in rows if row is not ours and row.state not in slurm.ENDINGS)
        return Sighting(ours.state, ours.job_id, ours.reason, self._cluster, duplicates)


def _matches_without_token(row: QueueRow, submission: Submission) -> bool:
    """Format 1 has no tokens. Nor has a job whose recipe sets a comment, at a site whose sbatch runs a copy."""
    if row.script == submission.script:
        return True
    if row.title != submission.title:
        return False
    of_another_run = PurePath(row.script).name == "job.sbatch" or _TOKEN.search(f"{row.script} {row.comment}")
    return not of_another_run and (not submission.token or row.comment not in ("", "(null)"))


def _endings_in_accounts(submissions: Sequence[Submission], cluster: str) -> dict[str, str]:
    """The final state of each job, by id, where there is accounting."""
    scripts = {each.job_id: each.token or each.script for each in submissions if each.job_id}
    if not scripts:
        return {}
    options = [
        "--allocations",
        "--duplicates",
        "--parsable2",
        "-oJobID,State,SubmitLine",
        f"--jobs={','.join(scripts)}",
    ]
    try:
        heading, *lines = slurm.call("sacct", *slurm.cluster_option(cluster), *options).splitlines() or [""]
    except slurm.SlurmError:
        return {}
    ours = []
    for line in lines:
        script = scripts.get(line.partition("|")[0].removesuffix("+0"))
        if script and script in line:
            ours.append(line)
    if not ours:
        return {}

    from submitit import SlurmJob  # slow to import

    rows = SlurmJob.watcher.read_info("\n".join([heading, *ours]))
    states = {job_id.removesuffix("+0"): row["State"].partition(" ")[0] for job_id, row in rows.items()}
    return {job_id: state for job_id, state in states.items() if state in slurm.ENDINGS}

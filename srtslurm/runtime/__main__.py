"""`python3 RUN/srtslurm.pyz runtime RUN/jobs/JOB` runs that job's points in turn."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import sys
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.rundir import records
from srtslurm.rundir.layout import JobDir
from srtslurm.rundir.ledger import Ledger
from srtslurm.rundir.points import StoredPoint, read_point
from srtslurm.rundir.runs import read_run
from srtslurm.rundir.status import Status
from srtslurm.rundir.steps import Job
from srtslurm.runtime.allocation import Allocation
from srtslurm.runtime.attempt import Attempt
from srtslurm.runtime.ending import Ending
from srtslurm.runtime.joblog import log


async def supervise(folder: JobDir) -> bool:
    """Returns whether every point is ok."""
    job = records.read(Job, folder.spec)
    allocation = Allocation(job, folder)
    job_id = allocation.launcher.job_id
    submission = Ledger(folder).admit(job_id)
    if submission is None:
        log(f"job {job_id} does nothing: a later submission has replaced it, or its run has been replaced")
        return False
    ending = Ending(allocation.launcher, allocation.agents, job, folder.log(job_id))
    run = read_run(allocation.run)

    def stored(name: str) -> StoredPoint:
        return run.as_listed(read_point(run.folder.point(name)))

    outcomes = {}
    for plan in job.plans:
        point = stored(plan.name)
        outcomes[plan.name] = Status.OK if run.is_replaced(plan.name) else point.outcome()
        for damaged in point.damaged:
            log(f"warning: {damaged}")
    plans = [plan for plan in job.plans if outcomes[plan.name] is None]
    log(f"job {job_id}: {len(plans)} of {len(job.plans)} points to run")
    kept: set[str] = set()
    try:
        for plan, following in zip(plans, [*plans[1:], None]):
            outcomes[plan.name] = Status.RUNNING
            while outcomes[plan.name] is Status.RUNNING:  # again whenever its client wants fresh servers
                point = stored(plan.name)
                attempt = Attempt(allocation, ending, plan, point, submission, kept)
                kept = await attempt.run(following)
                outcomes[plan.name] = attempt.state.status
            if ending.status() or not allocation.guard.is_intact():
                break
    finally:
        await allocation.close()
    await ending.outlast_grace()
    return all(outcome is Status.OK for outcome in outcomes.values())


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or not JobDir(Path(arguments[0])).spec.is_file():
        print("usage: python3 RUN/srtslurm.pyz runtime RUN/jobs/JOB", file=sys.stderr)
        return 2
    # Steps inherit this, and servers need a descriptor for each of thousands of requests.
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        return 0 if loop.run_until_complete(supervise(JobDir(Path(arguments[0]).resolve()))) else 1
    except (UserError, OSError) as error:
        log(f"error: {error}")
        return 1


if __name__ == "__main__":
    # All is saved and stopped by now. Waiting for leftover tasks and threads to end could only keep the nodes.
    os._exit(main(sys.argv[1:]))

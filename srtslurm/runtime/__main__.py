"""`python3 RUN/srtslurm.pyz runtime RUN/jobs/JOB` runs that job's points in turn."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import sys
from pathlib import Path

from srtslurm.rundir import records
from srtslurm.rundir.layout import JobDir
from srtslurm.rundir.old import OldPoint
from srtslurm.rundir.steps import Job
from srtslurm.runtime.allocation import Allocation
from srtslurm.runtime.ending import Ending
from srtslurm.runtime.failure import say
from srtslurm.runtime.point import Point


async def supervise(folder: JobDir) -> bool:
    """Whether every point is ok."""
    job = records.read(Job, folder.spec)
    allocation = Allocation(job, folder)
    ending = Ending(allocation)
    plans = [
        plan for plan in job.plans if OldPoint(allocation.run.point(plan.name).path).read_state().get("status") != "ok"
    ]
    say(f"job {allocation.launcher.job_id}: {len(plans)} of {len(job.plans)} points to run")
    kept: set[str] = set()
    good = 0
    try:
        for number, plan in enumerate(plans, 1):
            point = Point(allocation, ending, plan, kept)
            kept = await point.run(plans[number] if number < len(plans) else None)
            good += point.state.status == "ok"
            if ending.status():
                break
    finally:
        await allocation.close()
    return good == len(plans)


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or not JobDir(Path(arguments[0])).spec.is_file():
        print("usage: python3 RUN/srtslurm.pyz runtime RUN/jobs/JOB", file=sys.stderr)
        return 2
    # Steps inherit this, and servers need a descriptor for each of thousands of requests.
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    return 0 if asyncio.run(supervise(JobDir(Path(arguments[0]).resolve()))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

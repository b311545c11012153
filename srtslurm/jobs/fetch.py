"""Submitting the job that fills the cache, when the cache lacks something. See fetch_plan.py."""

import time
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs.fetch_record import CacheNeeds, fetch_run, needs_file
from srtslurm.jobs.launch import Launcher
from srtslurm.jobs.status import Tracker
from srtslurm.rundir import records
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Batch


def start(folder: RunDir, batch: Batch) -> list[str]:
    """Keep the batch's entries from being pruned, and return the ids of the fetch jobs that it must wait for."""
    run = fetch_run(folder, batch.number)
    try:
        needs = records.read(CacheNeeds, needs_file(run))
    except (FileNotFoundError, records.DamagedFileError):
        return []  # each job then fetches what it lacks
    lacking = _hold(needs, folder, batch)
    tracker = Tracker.open(run.path)
    jobs = tracker.poll(lacking, thorough=True)
    due = {name: job.submission for name, job in jobs.items() if not job.active}
    for name, previous in due.items():
        run.point(name).state.unlink(missing_ok=True)  # or one that once ended well would have nothing left to do
        tracker.ledger(name).request(previous.number + 1)
    Launcher(tracker).submit(due)
    return [job_id for name in lacking if (job_id := tracker.ledger(name).latest().job_id)]


def _hold(needs: CacheNeeds, folder: RunDir, batch: Batch) -> list[str]:
    """Hold the entries first, and then return the fetch jobs that have some missing."""
    from srtslurm.cache import holds
    from srtslurm.cache.store import Cache  # it loads asyncio, which `status` does without

    cache = Cache(Path(needs.cache_dir))
    prefixes = tuple(name.partition("*")[0] for names in needs.entries.values() for name in names)
    try:
        holds.place(cache.root, holds.Hold(str(folder.path), batch.number, prefixes, batch.members, time.time()))
    except OSError as error:
        raise UserError(f"cannot write in the cache {cache.root}: {error.strerror}; choose another cache_dir") from None

    def is_cached(name: str) -> bool:
        start, star, end = name.partition("*")
        candidates = [each for each in cache.names(start) if each.endswith(end)] if star else [name]
        return any(map(cache.find, candidates))

    return [job for job, names in needs.entries.items() if not all(map(is_cached, names))]

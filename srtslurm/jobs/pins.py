"""Where a run's cache is, and what the names that can move mean as a batch is submitted."""

import contextlib
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from srtslurm.cache import entries
from srtslurm.cache.store import Cache, default_root
from srtslurm.loadgen.download import current_revision
from srtslurm.planning.records import PlannedPoint
from srtslurm.planning.startup import FETCH_MODEL
from srtslurm.rundir import records, tokens
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Manifest
from srtslurm.rundir.runs import StoredRun
from srtslurm.rundir.steps import Job, Step
from srtslurm.site.cluster import Cluster

_HUB_DEADLINE_S = 6


def cache_dir(cluster: Cluster, folder: RunDir) -> Path:
    """By default it lies beside the runs, since home folders are small."""
    if cluster.cache_dir:
        return Path(cluster.cache_dir)
    return default_root(folder.path.parent) or folder.cache


def of_run(run: StoredRun) -> dict[str, str]:
    """The pins of the batches that a run has. All of a batch's jobs have the same."""
    pins: dict[str, str] = {}
    for batch in run.batches:
        for job in list(batch.members)[:1]:
            with contextlib.suppress(FileNotFoundError, records.DamagedFileError):
                pins |= records.read(Job, run.folder.job(job).spec).pins
    return pins


def resolve(
    cache: Path,
    manifest: Manifest,
    points: Sequence[PlannedPoint],
    image_versions: Mapping[str, str],
    earlier: Mapping[str, str],
) -> dict[str, str]:
    """Each tokens.pin of these points, to its value. One that nobody can tell stands for this run alone.

    A hub model keeps its `earlier` revision, so that the rows of a run that grows are all of the same weights.
    """
    fetches = {step.cache_entry: step for point in points for step in point.plan.steps if step.cache_entry}
    unknown = f"run-{manifest.id}"
    pins = {match[0]: unknown for entry in fetches for match in tokens.PATTERN.finditer(entry)}
    for image in {image for point in points for image in point.images}:
        stated = re.search(r"sha256:[0-9a-f]{64}", image)
        pins[tokens.pin(image)] = stated[0] if stated else image_versions.get(image, unknown)
    for step in fetches.values():
        if step.name == FETCH_MODEL:
            repository = step.argv[-2]
            pin = tokens.pin(f"hf:{repository}")
            revision = earlier.get(pin)
            if not revision and not manifest.dry_run:
                revision = _ask_hub(repository, step)
            pins[pin] = revision or _cached_revision(Cache(cache), repository)
    return pins


def _ask_hub(repository: str, step: Step) -> str | None:
    answers = []

    def ask() -> None:
        with contextlib.suppress(Exception):  # the hub's client raises its HTTP library's errors
            endpoint = step.env.get("HF_ENDPOINT") or os.environ.get("HF_ENDPOINT")
            answers.append(current_revision(repository, endpoint, _HUB_DEADLINE_S))

    thread = threading.Thread(target=ask, daemon=True)  # a name look-up can hang for longer than any timeout
    thread.start()
    thread.join(_HUB_DEADLINE_S)
    return answers[0] if answers else None


def _cached_revision(cache: Cache, repository: str) -> str:
    """The revision that was last used, or else `main`, which the node that fetches it then looks up."""
    prefix = entries.model(repository, "")
    names = [entry.name for entry in cache.entries() if entry.name.startswith(prefix)]
    return names[-1].removeprefix(prefix) if names else "main"

"""The small job that fills the cache before any GPU is held, and that a batch's other jobs depend on.

It is a run of its own, in RUN/fetch/BATCH, so that it is submitted, followed and cancelled as any other. It has a job
for each kind of node, whose one point has no load and only fetches.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from srtslurm.cache import entries
from srtslurm.jobs import bundle, doctor, limits
from srtslurm.jobs.fetch_record import CacheNeeds, fetch_run, needs_file
from srtslurm.planning.context import slurm_options
from srtslurm.planning.records import AllocationRequest, PlannedPoint
from srtslurm.rundir import records, tokens
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Batch
from srtslurm.rundir.steps import Container, Job, Plan, Step
from srtslurm.runtime.containers import RUNTIMES, FileRuntime, is_path
from srtslurm.site.cluster import Cluster

TIME_LIMIT_S = 4 * 3600
# Unpacking an image and building Dynamo use many cores and much memory. Smaller nodes get the next of these.
_SIZES: tuple[dict[str, str], ...] = ({"cpus-per-task": "16", "mem": "64G"}, {"cpus-per-task": "4", "mem": "16G"}, {})
_WHERE = ("account", "partition", "qos", "constraint", "reservation", "exclude", "clusters", "export")
_ADDRESS = re.compile(r"<<(ip|host|nic|port):")


def prepare(folder: RunDir, batch: Batch, points: Sequence[PlannedPoint], cluster: Cluster) -> None:
    """Write the fetch run of a batch that has just been written, if it is for Slurm and uses the cache."""
    if not any(point.images or any(step.cache_entry for step in point.plan.steps) for point in points):
        return
    parent = records.read(Job, folder.job(next(iter(batch.members))).spec)
    if parent.launcher == "local":
        return
    groups: dict[str, list[PlannedPoint]] = {}
    for point in points:
        groups.setdefault(repr((point.architecture, _where(point), point.secrets)), []).append(point)
    fetchers: list[PlannedPoint] = []
    wanted = {}
    for group in groups.values():
        needs = _needs(group, parent)
        if needs:
            name = f"fetch-{len(fetchers) + 1}" if fetchers else "fetch"
            fetchers.append(_fetcher(name, group, list(needs.values()), cluster))
            wanted[name] = list(needs)
    if not fetchers:
        return
    folder.fetch.mkdir(exist_ok=True)
    uncapped = cluster.model_copy(update={"max_queued_jobs": None})
    run = bundle.write(fetch_run(folder, batch.number).path, fetchers, uncapped, code=folder.path / batch.zipapp)
    for name in wanted:
        job = records.read(Job, run.job(name).spec)
        job = replace(job, pins=parent.pins, cache_dir=parent.cache_dir, container_runtime=parent.container_runtime)
        records.write(run.job(name).spec, job)
    records.write(needs_file(run), CacheNeeds(parent.cache_dir, wanted))


def _needs(points: Sequence[PlannedPoint], parent: Job) -> dict[str, Step]:
    """Each entry that these points use, to a step that fills it."""
    needs = {}
    runtime = RUNTIMES.get(parent.container_runtime)
    if runtime and issubclass(runtime, FileRuntime):  # Docker and Podman keep images on each node
        for image in dict.fromkeys(image for point in points for image in point.images if not is_path(image)):
            entry = entries.image(image, parent.pins[tokens.pin(image)], points[0].architecture or "*", runtime.suffix)
            # The supervisor imports a step's image, and starting it shows that it runs on these nodes.
            needs[entry] = Step(
                "start-image", "setup", ("sh", "-c", ":"), (0,), service=False, container=Container(image)
            )
    for step in (step for point in points for step in point.plan.steps if step.cache_entry):
        needs.setdefault(tokens.PATTERN.sub(lambda match: parent.pins[match[0]], step.cache_entry), step)
    return needs


def _fetcher(name: str, group: Sequence[PlannedPoint], tasks: Sequence[Step], cluster: Cluster) -> PlannedPoint:
    steps: list[Step] = []
    for number, task in enumerate(tasks, 1):
        after = tuple(step.name for step in steps[-1:])
        steps.append(replace(_without_gpus(task), name=f"{number}-{task.name}", after=after))
    first = group[0]
    values = " ".join(value for step in steps for value in step.env.values())
    directives = _directives(first, cluster)
    time_limit_s = int(min(TIME_LIMIT_S, limits.job_limits(directives).time_s.most))
    return PlannedPoint(
        Facts(name, deployment_id=name, loads=(), nodes=1),
        Plan(name, tuple(steps), url=""),
        AllocationRequest((1,), time_limit_s, directives, segment=False),
        recipe={},
        architecture=first.architecture,
        environment=tuple({variable for kind, variable in tokens.PATTERN.findall(values) if kind == "env"}),
        secrets=first.secrets,
    )


def _without_gpus(step: Step) -> Step:
    env = {name: value for name, value in step.env.items() if not _ADDRESS.search(value)}
    container = step.container
    if container:
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # or enroot's hook looks for GPUs
        container = replace(container, name="", devices=())
    return replace(step, nodes=(0,), gpus=(), env=env, container=container, srun_options={}, load="", go_after=())


def _where(point: PlannedPoint) -> dict[str, str]:
    return {name: value for name, value in point.allocation.directives.items() if name in _WHERE}


def _directives(point: PlannedPoint, cluster: Cluster) -> dict[str, str]:
    """The first of a few requests that Slurm would start. Some sites take no job without a GPU, or only whole nodes."""
    given = slurm_options(cluster.fetch_sbatch_directives)
    for gpus in ({}, {"gpus-per-node": "1"}):
        for size in _SIZES:
            directives = _where(point) | {"ntasks-per-node": "1"} | gpus | size | given
            if doctor.accepts(directives):
                return directives
    whole_node = {name: value for name, value in point.allocation.directives.items() if name != "dependency"}
    return whole_node | given

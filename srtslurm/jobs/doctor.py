"""Will these points run here? Quick checks from the login node, which may differ from the compute nodes."""

import contextlib
import dataclasses
import math
import os
import platform
import re
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.fields import clock
from srtslurm.jobs import bundle, limits, packing, script, segments, slurm, staging
from srtslurm.jobs.local import search_path
from srtslurm.planning.context import slurm_options
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.layout import RunDir
from srtslurm.runtime.joblog import abridge
from srtslurm.site.cluster import Cluster

REGISTRY_DEADLINE_S = 6
ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
SHARED_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "panfs", "cifs")
_NO_SUCH_NODES = re.compile("Requested (node|topology) configuration is not available")
_PASSING_REFUSAL = re.compile("Submit.*Limit|nodes are busy|Required node not available|temporarily")


class Level(str, Enum):
    OK = "ok"
    UNCHECKED = "unchecked"
    WARNING = "warning"
    ERROR = "error"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Diagnosis:
    """The result of one check."""

    level: Level
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.level}: {self.subject}: {self.text}"


class PreflightError(UserError):
    """The checks found something that would keep a job from running. `findings` holds the warnings too."""

    def __init__(self, findings: Sequence[Diagnosis], skippable: bool) -> None:
        lines = [str(finding) for finding in findings]
        if skippable:
            lines.append("Nothing was submitted; --no-preflight skips these checks")
        else:
            lines.append("Nothing was submitted")
        super().__init__("\n".join(lines))
        self.findings = list(findings)


def preflight(
    points: Sequence[PlannedPoint], cluster: Cluster, *, local: bool, pack: bool, skip: bool
) -> list[Diagnosis]:
    """Return the warnings and what could not be checked, or raise PreflightError.

    Even with `skip`, the variables that the recipes take from the environment have to be set.
    """
    unset = list(_variables(points))
    findings = unset if skip else examine(points, cluster, local=local, pack=pack)
    findings = _merged([finding for finding in findings if finding.level is not Level.OK])
    if any(finding.level is Level.ERROR for finding in findings):
        errors_last = sorted(findings, key=lambda finding: finding.level is Level.ERROR)
        raise PreflightError(errors_last, skippable=not unset)
    return findings


def examine(points: Sequence[PlannedPoint], cluster: Cluster, *, local: bool, pack: bool = False) -> list[Diagnosis]:
    """Check everything that these points need."""
    limits.forget()
    findings = list(_variables(points))
    runtime = bundle.container_runtime(points, cluster, local)
    if not local:
        findings += _allocations(points, cluster, pack)
    if runtime != "none":
        findings.append(_runtime(runtime, local))

    images: set[tuple[str, str]] = set()
    for architecture, group in _by_architecture(points, cluster, local).items():
        findings.append(_interpreter(cluster, architecture))
        for name in sorted({name for point in group for name in point.binaries}):
            findings.append(_binary(name, cluster, architecture))
        images.update((image, architecture) for point in group for image in point.images)

    paths = {path: purpose for point in points for path, purpose in point.paths.items()}
    if runtime != "none":
        paths.update({image: "image" for image, _ in images if image.startswith("/")})
        findings += _images({(image, architecture) for image, architecture in images if image not in paths}, runtime)
    findings += [_path(Path(path), purpose, local) for path, purpose in paths.items()]
    return findings


def examine_site(cluster: Cluster) -> list[Diagnosis]:
    """Check what can be without a recipe. Something missing is only a warning if some recipes do without it."""
    limits.forget()
    architecture = cluster.architecture or limits.architecture(cluster.default_partition) or platform.machine()
    findings = [_one_node_job(cluster)]
    if cluster.container_runtime != "none":
        findings.append(_runtime(cluster.container_runtime or "pyxis", local=False))
    findings.append(_interpreter(cluster, architecture))

    optional = [_binary(name, cluster, architecture) for name in staging.PROGRAMS]
    for name, path in cluster.model_paths.items():
        optional.append(_path(Path(os.path.expandvars(path)), f"model {name}", local=False))
    for finding in optional:
        if finding.level is Level.ERROR:
            finding = dataclasses.replace(finding, level=Level.WARNING)
        findings.append(finding)
    return findings


def accepts(directives: dict[str, str]) -> bool:
    """Whether a one-node job with these sbatch options could ever start."""
    if script.with_required_gpus(directives) != directives:
        return False
    return _judge("", 1, directives).level is not Level.ERROR


def _one_node_job(cluster: Cluster) -> Diagnosis:
    """Ask about the smallest job that a recipe would make of the cluster file."""
    options = {"time": str(math.ceil(cluster.default_time_limit / 60))}
    if cluster.default_account:
        options["account"] = cluster.default_account
    if cluster.default_partition:
        options["partition"] = cluster.default_partition
    given = slurm_options(cluster.default_sbatch_directives)
    options.update(given)
    if cluster.use_gpus_per_node_directive and not given.keys() & {"gres", "gpus", "gpus-per-node"}:
        options["gpus-per-node"] = str(cluster.gpus_per_node or max(1, limits.job_limits(options).min_gpus))
    subject = "a one-node job"
    if excess := _excess(options, 1, cluster.default_time_limit):
        return Diagnosis(Level.WARNING, subject, excess)  # a recipe can ask for less
    return _judge(subject, 1, options)


def _merged(findings: Sequence[Diagnosis]) -> list[Diagnosis]:
    """Give one line to a cause that many points share, such as a wrong account."""
    subjects: dict[tuple[Level, str], list[str]] = {}
    for finding in findings:
        subjects.setdefault((finding.level, finding.text), []).append(finding.subject)
    return [Diagnosis(level, abridge(names, 2), text) for (level, text), names in subjects.items()]


def _variables(points: Sequence[PlannedPoint]) -> Iterator[Diagnosis]:
    for name in sorted({name for point in points for name in point.environment} - os.environ.keys()):
        yield Diagnosis(Level.ERROR, name, "the recipe takes it from the environment, where it is not set; export it")


def _allocations(points: Sequence[PlannedPoint], cluster: Cluster, pack: bool) -> Iterator[Diagnosis]:
    """Ask Slurm about one job of each shape."""
    shapes = {}
    for job in packing.group(points, pack):
        shapes[repr((job[0].allocation, packing.time_limit_s(job), segments.sizes(job), segments.risk(job)))] = job
    for job in shapes.values():
        allocation = job[0].allocation
        subject = f"{job[0].facts.name} ({sum(allocation.nodes)} nodes)"
        if excess := _excess(allocation.directives, max(allocation.nodes), packing.time_limit_s(job)):
            if not limits.may_be_lifted(allocation.directives):
                yield Diagnosis(Level.ERROR, subject, excess)
                continue
            yield Diagnosis(Level.WARNING, subject, f"unless the site makes an exception, {excess}")
        text = script.ScriptWriter(RunDir(bundle.outputs(cluster)), cluster).render(job)
        yield _judge(subject, sum(allocation.nodes), allocation.directives, text)
        if risk := segments.risk(job):
            yield Diagnosis(Level.WARNING, subject, risk)


def _excess(directives: dict[str, str], nodes: int, limit_s: int) -> str:
    """Which limit would keep a job in the queue for ever, though sbatch accepts it; or nothing."""
    allowed = limits.job_limits(directives)
    if limit_s > allowed.time_s.most and "time-min" not in directives:
        most = clock(int(allowed.time_s.most))
        return f"{allowed.time_s.source} allows {most}, so a job of {clock(limit_s)} would never start; lower its limit"
    if nodes > allowed.nodes.most:
        return f"{allowed.nodes.source} allows {allowed.nodes.most} nodes, so it would never start; choose another"
    per_node = directives.get("gpus-per-node", directives.get("gres", "")).rpartition(":")[2]
    if per_node.isdecimal() and nodes * int(per_node) > allowed.gpus.most:
        return f"{allowed.gpus.source} allows {allowed.gpus.most} GPUs, so it would never start; choose another"
    return ""


def _judge(subject: str, nodes: int, directives: dict[str, str], text: str = "") -> Diagnosis:
    """Have sbatch test a script, or else one node with those options. Only a refusal that will last is an error."""
    try:
        refusal = _refusal(text) if text else _one_node_refusal(directives)
        outage = _outage(nodes, directives) if _NO_SUCH_NODES.search(refusal) else ""
    except slurm.NoAnswerError as error:
        return Diagnosis(Level.UNCHECKED, subject, str(error))
    if outage:
        return Diagnosis(Level.WARNING, subject, outage)
    if _PASSING_REFUSAL.search(refusal):
        return Diagnosis(Level.WARNING, subject, f"Slurm cannot take it just now: {refusal}")
    if refusal:
        return Diagnosis(Level.ERROR, subject, f"{refusal}; check the account, partition, nodes, GPUs and time limit")
    partitions = limits.partitions(directives.get("partition", ""))
    if partitions and not any(partition.is_up for partition in partitions):
        return Diagnosis(Level.WARNING, subject, f"it will wait until the partition {partitions[0].name} is up again")
    return Diagnosis(Level.OK, subject, "Slurm would accept it")


def _outage(nodes: int, directives: dict[str, str]) -> str:
    """Explain a refusal by nodes that are out of service, if they can be its cause. sbatch itself queues such a job."""
    for partition in limits.partitions(directives.get("partition", "")):
        missing = limits.unavailable_nodes(partition)
        if not missing or nodes > partition.node_count:
            continue
        any_node = {name: value for name, value in directives.items() if name not in ("nodelist", "segment")}
        if missing == partition.node_count or not _one_node_refusal(any_node):
            return f"it will wait for nodes: {partition.name} has {missing} of {partition.node_count} out of service"
    return ""


def _one_node_refusal(directives: dict[str, str]) -> str:
    options = [f"--{name}={value}" if value else f"--{name}" for name, value in directives.items()]
    return _refusal("#!/bin/sh\n", *options, "--nodes=1")


def _refusal(text: str, *options: str) -> str:
    try:
        slurm.call("sbatch", "--test-only", *options, script=text)
    except (slurm.NoSlurmError, slurm.NoAnswerError):
        raise
    except slurm.SlurmError as error:
        return str(error)
    return ""


def _by_architecture(points: Sequence[PlannedPoint], cluster: Cluster, local: bool) -> dict[str, list[PlannedPoint]]:
    if local:
        return {platform.machine(): list(points)}
    groups: dict[str, list[PlannedPoint]] = {}
    for point in points:
        partition = point.allocation.directives.get("partition", "")
        architecture = cluster.architecture or limits.architecture(partition) or point.architecture
        groups.setdefault(architecture or platform.machine(), []).append(point)
    return groups


def _runtime(name: str, local: bool) -> Diagnosis:
    fix = "set `container_runtime` in srtslurm.yaml to what the nodes have"
    if name == "pyxis":
        with contextlib.suppress(slurm.SlurmError):
            if "--container-image" in slurm.call("srun", "--help"):
                return Diagnosis(Level.OK, name, "srun has it")
        return Diagnosis(Level.ERROR, name, f"srun lacks it; {fix}")
    if path := shutil.which(name):
        return Diagnosis(Level.OK, name, path)
    level = Level.ERROR if local else Level.UNCHECKED
    return Diagnosis(level, name, f"not on this machine; {fix}")


def _interpreter(cluster: Cluster, architecture: str) -> Diagnosis:
    subject = f"Python for {architecture}"
    if python := staging.pythons(cluster).get(architecture):
        return Diagnosis(Level.OK, subject, python)
    return Diagnosis(Level.ERROR, subject, f"the load generator has none; run `srtslurm setup --arch {architecture}`")


def _binary(name: str, cluster: Cluster, architecture: str) -> Diagnosis:
    program = cluster.binaries.get(name, name)
    fix = f"run `srtslurm setup --arch {architecture}`, or give its path under `binaries` in srtslurm.yaml"
    path = shutil.which(program, path=search_path(staging.root(cluster), architecture))
    if not path and "/" in program:
        return _path(Path(program), name, local=False)
    if not path:
        return Diagnosis(Level.ERROR, name, f"not found; {fix}")
    built_for = _elf_machine(Path(path))
    if built_for not in (None, architecture):
        return Diagnosis(Level.ERROR, name, f"{path} is for {built_for}, and the nodes are {architecture}; {fix}")
    return Diagnosis(Level.OK, name, path)


def _elf_machine(program: Path) -> str | None:
    try:
        with program.open("rb") as file:
            header = file.read(20)
    except OSError:
        return None
    if not header.startswith(b"\x7fELF"):
        return None
    return ELF_MACHINES.get(int.from_bytes(header[18:], "little"))


def _path(path: Path, purpose: str, local: bool) -> Diagnosis:
    """A path that is missing here may be on the nodes' own disks, unless it would be on a file system that we share."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 - this never raises
    if nearest == path:
        return Diagnosis(Level.OK, purpose, str(path))
    if local or (nearest != nearest.parent and _is_shared(nearest)):
        return Diagnosis(Level.ERROR, purpose, f"{path} does not exist; correct the path")
    return Diagnosis(Level.UNCHECKED, purpose, f"{path} is not on this machine, so it must be on the nodes' own disks")


def _is_shared(folder: Path) -> bool:
    devices = {Path.cwd().stat().st_dev}  # jobs start there
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            fields = line.split()
            file_system = fields[fields.index("-") + 1]
            if file_system in SHARED_FILE_SYSTEMS:
                major, minor = fields[2].split(":")
                devices.add(os.makedev(int(major), int(minor)))
    return folder.stat().st_dev in devices


def _images(wanted: set[tuple[str, str]], runtime: str) -> list[Diagnosis]:
    """Ask about all images at once, under one deadline: a name look-up can hang for longer than a socket's timeout."""
    findings = {
        (image, architecture): Diagnosis(Level.UNCHECKED, image, "the registry did not answer in time")
        for image, architecture in sorted(wanted)
    }

    def ask(image: str, architecture: str) -> None:
        findings[image, architecture] = _image(image, architecture, runtime)

    threads = [threading.Thread(target=ask, args=each, daemon=True) for each in wanted]
    deadline = time.monotonic() + REGISTRY_DEADLINE_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(findings.values())


def _image(reference: str, architecture: str, runtime: str) -> Diagnosis:
    from srtslurm.jobs import registry

    try:
        image = registry.resolve(reference)
    except registry.UncheckedError as error:
        return Diagnosis(Level.UNCHECKED, reference, str(error))
    except registry.MissingError as error:
        # Docker and Podman may have a copy of their own.
        level = Level.WARNING if runtime in ("docker", "podman") else Level.ERROR
        return Diagnosis(level, reference, f"{error}; nightly tags are pruned, so use a release or an imported file")
    if architecture not in image.architectures:
        built_for = ", ".join(sorted(image.architectures))
        text = f"built for {built_for}, and the nodes are {architecture}; use another tag"
        return Diagnosis(Level.ERROR, reference, text)
    return Diagnosis(Level.OK, reference, image.digest)

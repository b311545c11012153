"""Will these points run here? Quick checks from the login node, which may differ from the compute nodes."""

import contextlib
import dataclasses
import os
import platform
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import bundle, packing, script, slurm, staging
from srtslurm.jobs.display import say
from srtslurm.jobs.local import search_path
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.layout import RunDir
from srtslurm.runtime.failure import some
from srtslurm.site.cluster import Cluster

REGISTRY_DEADLINE_S = 6
ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
SHARED_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "panfs", "cifs")


@dataclass(frozen=True)
class Finding:
    level: str  # ok, unchecked, warning or error
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.level}: {self.subject}: {self.text}"


def preflight(points: Sequence[PlannedPoint], cluster: Cluster, *, local: bool, pack: bool, skip: bool) -> None:
    findings = list(_variables(points)) if skip else examine(points, cluster, local=local, pack=pack)
    findings = _merged(findings)
    for finding in findings:
        if finding.level in ("unchecked", "warning"):
            say(str(finding))
    if errors := [str(finding) for finding in findings if finding.level == "error"]:
        hint = "" if any(_variables(points)) else "; --no-preflight skips these checks"
        raise UserError("\n".join([*errors, f"Nothing was submitted{hint}"]))


def examine(points: Sequence[PlannedPoint], cluster: Cluster, *, local: bool, pack: bool = False) -> list[Finding]:
    findings = list(_variables(points))
    runtime = bundle.container_runtime(points, cluster, local)
    if not local:
        findings += _allocations(points, cluster, pack)
    if any(point.images for point in points):
        findings += _runtime(runtime, local)
    images = set()
    for architecture, group in _by_architecture(points, cluster, local).items():
        findings += _interpreter(cluster, architecture)
        for name in sorted({name for point in group for name in point.binaries}):
            findings.append(_binary(name, cluster, architecture))
        images |= {(image, architecture) for point in group for image in point.images}
    paths = {path: purpose for point in points for path, purpose in point.paths.items()}
    if runtime != "none":
        paths |= {image: "image" for image, _ in images if image.startswith("/")}
        findings += _images({each for each in images if each[0] not in paths}, runtime)
    findings += [_path(Path(path), purpose, local) for path, purpose in paths.items()]
    return findings


def examine_site(cluster: Cluster) -> list[Finding]:
    """What can be said without a recipe. Something missing is only a warning if some recipes do without it."""
    directives = {"account": cluster.default_account, "partition": cluster.default_partition}
    options = {name: value for name, value in directives.items() if value} | cluster.default_sbatch_directives
    argv = [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]
    architecture = cluster.architecture or slurm.architecture(cluster.default_partition) or platform.machine()
    optional = [_binary(name, cluster, architecture) for name in staging.PROGRAMS]
    optional += [
        _path(Path(os.path.expandvars(path)), f"model {name}", False) for name, path in cluster.model_paths.items()
    ]
    return [
        _test_only("a one-node job", "#!/bin/sh\n", f"--time={-(-cluster.default_time_limit // 60)}", *argv),
        *_runtime(cluster.container_runtime or "pyxis", local=False),
        *_interpreter(cluster, architecture),
        *(dataclasses.replace(each, level="warning") if each.level == "error" else each for each in optional),
    ]


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    """One line for a cause that many points share, such as a wrong account."""
    subjects: dict[tuple[str, str], list[str]] = {}
    for finding in findings:
        subjects.setdefault((finding.level, finding.text), []).append(finding.subject)
    return [Finding(level, some(names, 2), text) for (level, text), names in subjects.items()]


def _variables(points: Sequence[PlannedPoint]) -> Iterator[Finding]:
    for name in sorted({name for point in points for name in point.environment} - os.environ.keys()):
        yield Finding("error", name, "the recipe takes it from the environment, where it is not set; export it")


def _allocations(points: Sequence[PlannedPoint], cluster: Cluster, pack: bool) -> Iterator[Finding]:
    shapes = {repr((job[0].allocation, packing.time_limit_s(job))): job for job in packing.group(points, pack)}
    for job in shapes.values():
        subject = f"{job[0].facts.name} ({sum(job[0].allocation.nodes)} nodes)"
        yield _test_only(subject, script.render(RunDir(bundle.outputs(cluster)), job, cluster))


def _test_only(subject: str, text: str, *options: str) -> Finding:
    try:
        slurm.call("sbatch", "--test-only", *options, script=text)
    except slurm.NoSlurmError:
        raise
    except slurm.NoAnswerError as error:
        return Finding("unchecked", subject, str(error))
    except slurm.SlurmError as error:
        return Finding("error", subject, f"{error}; check the account, partition, nodes, GPUs and time limit")
    return Finding("ok", subject, "Slurm would accept it")


def _by_architecture(points: Sequence[PlannedPoint], cluster: Cluster, local: bool) -> dict[str, list[PlannedPoint]]:
    groups: dict[str, list[PlannedPoint]] = {}
    for point in points:
        partition = point.allocation.directives.get("partition", "")
        known = "" if local else cluster.architecture or slurm.architecture(partition) or point.architecture
        groups.setdefault(known or platform.machine(), []).append(point)
    return groups


def _runtime(name: str, local: bool) -> Iterator[Finding]:
    fix = "set `container_runtime` in srtslurm.yaml to what the nodes have"
    if name == "pyxis":
        found = False
        with contextlib.suppress(slurm.SlurmError):
            found = "--container-image" in slurm.call("srun", "--help")
        yield Finding("ok", name, "srun has it") if found else Finding("error", name, f"srun lacks it; {fix}")
    elif name != "none" and (path := shutil.which(name)):
        yield Finding("ok", name, path)
    elif name != "none":
        yield Finding("error" if local else "unchecked", name, f"not on this machine; {fix}")


def _interpreter(cluster: Cluster, architecture: str) -> Iterator[Finding]:
    subject = f"Python for {architecture}"
    if python := staging.pythons(cluster).get(architecture):
        yield Finding("ok", subject, python)
    else:
        yield Finding("error", subject, f"the load generator has none; run `srtslurm setup --arch {architecture}`")


def _binary(name: str, cluster: Cluster, architecture: str) -> Finding:
    program = cluster.binaries.get(name, name)
    fix = f"run `srtslurm setup --arch {architecture}`, or give its path under `binaries` in srtslurm.yaml"
    path = shutil.which(program, path=search_path(staging.root(cluster), architecture))
    if not path:
        return _path(Path(program), name, False) if "/" in program else Finding("error", name, f"not found; {fix}")
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        header = file.read(20)
        built_for = ELF_MACHINES.get(int.from_bytes(header[18:], "little")) if header[:4] == b"\x7fELF" else None
        if built_for not in (None, architecture):
            return Finding("error", name, f"{path} is for {built_for}, and the nodes are {architecture}; {fix}")
    return Finding("ok", name, path)


def _path(path: Path, purpose: str, local: bool) -> Finding:
    """What is missing here may be on the nodes' own disks, unless it would be on a file system that we share."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 - this never raises
    if nearest == path:
        return Finding("ok", purpose, str(path))
    if local or (nearest != nearest.parent and _is_shared(nearest)):
        return Finding("error", purpose, f"{path} does not exist; correct the path")
    return Finding("unchecked", purpose, f"{path} is not on this machine, so it must be on the nodes' own disks")


def _is_shared(folder: Path) -> bool:
    devices = {Path.cwd().stat().st_dev}  # jobs start there
    with contextlib.suppress(OSError):
        for fields in map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()):
            if fields[fields.index("-") + 1] in SHARED_FILE_SYSTEMS:
                devices.add(os.makedev(*map(int, fields[2].split(":"))))
    return folder.stat().st_dev in devices


def _images(wanted: set[tuple[str, str]], runtime: str) -> list[Finding]:
    """All at once, under one deadline: a name look-up can hang for longer than any socket's timeout."""
    findings = {each: Finding("unchecked", each[0], "the registry did not answer in time") for each in sorted(wanted)}

    def ask(image: str, architecture: str) -> None:
        findings[image, architecture] = _image(image, architecture, runtime)

    threads = [threading.Thread(target=ask, args=each, daemon=True) for each in wanted]
    deadline = time.monotonic() + REGISTRY_DEADLINE_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(findings.values())


def _image(reference: str, architecture: str, runtime: str) -> Finding:
    from srtslurm.jobs import registry

    try:
        image = registry.resolve(reference)
    except registry.UncheckedError as error:
        return Finding("unchecked", reference, str(error))
    except registry.MissingError as error:
        level = "warning" if runtime in ("docker", "podman") else "error"  # these may have a copy of their own
        return Finding(level, reference, f"{error}; nightly tags are pruned, so use a release or an imported file")
    if architecture not in image.architectures:
        built_for = ", ".join(sorted(image.architectures))
        return Finding("error", reference, f"built for {built_for}, and the nodes are {architecture}; use another tag")
    return Finding("ok", reference, image.digest)

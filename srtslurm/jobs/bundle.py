"""Freezing a run: all that its jobs need is written before the first is submitted, and never changes."""

import dataclasses
import importlib.util
import io
import itertools
import json
import marshal
import platform
import shutil
import sys
import time
import zipfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import yaml

from srtslurm import __version__
from srtslurm.errors import UserError
from srtslurm.jobs import packing, script, staging
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.files import write_json
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.ledger import Ledger
from srtslurm.rundir.old import FORMAT
from srtslurm.rundir.steps import Job
from srtslurm.site.cluster import Cluster

SHIPPED = (
    "__init__.py",
    "errors.py",
    "web.py",
    "runtime/**/*.py",
    "loadgen/**/*.py",
    "simulator/**/*.py",
    "evals/**/*.py",
    "rundir/**/*.py",
)
MAIN = b"""import runpy, sys
runpy.run_module("srtslurm." + sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
LOCAL_RUNTIMES = ("docker", "podman", "apptainer")


def outputs(cluster: Cluster) -> Path:
    return Path(cluster.output_dir or "outputs").absolute()


def default_path(points: Sequence[PlannedPoint], cluster: Cluster) -> Path:
    """A new, empty folder, named after the first file and the time."""
    name = f"{Path(points[0].facts.file).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = outputs(cluster) / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise UserError(f"cannot make {path}: {error.strerror}; choose another --output") from None
    return path


def container_runtime(points: Sequence[PlannedPoint], cluster: Cluster, local: bool) -> str:
    if not any(point.images for point in points):
        return "none"
    if not local:
        return cluster.container_runtime or "pyxis"
    if cluster.container_runtime not in (None, "pyxis"):
        return str(cluster.container_runtime)
    for name in filter(shutil.which, LOCAL_RUNTIMES):
        return name
    raise UserError(
        f"--local needs one of {', '.join(LOCAL_RUNTIMES)}; install one, set `container_runtime: none` "
        "in srtslurm.yaml to use this machine's own engines, or add --simulate"
    )


def write(
    path: Path,
    points: Sequence[PlannedPoint],
    cluster: Cluster,
    *,
    local: bool = False,
    pack: bool = False,
    tags: Sequence[str] = (),
    dry_run: bool = False,
    title: str = "",
    links: bool = False,
) -> RunDir:
    """`title` replaces the jobs' names in Slurm. With `links`, each job also appears as outputs/<job id>."""
    run, title = RunDir(path.resolve()), " ".join(title.split())
    jobs = {job[0].facts.name: job for job in packing.group(points, pack)}
    scripts = {name: script.render(run, job, cluster, title) for name, job in jobs.items()}
    common = Job(
        name="",
        plans=(),
        nodes=(),
        launcher="local" if local else "slurm",
        container_runtime=container_runtime(points, cluster, local),
        container_args=cluster.container_args,
        interface="" if local else cluster.network_interface,
        pythons={platform.machine(): sys.executable} if local else staging.pythons(cluster),
    )
    manifest = {
        "format": FORMAT,
        "version": __version__,
        "created": datetime.now().astimezone().isoformat(timespec="seconds"),
        "launcher": common.launcher,
        "simulated": any(point.facts.simulated for point in points),
        "tags": list(tags),
        "points": [point.facts.name for point in points],
        "jobs": list(jobs),
        "members": {name: [point.facts.name for point in job] for name, job in jobs.items()},
        "dry_run": dry_run,
        "max_queued_jobs": 1 if local else cluster.max_queued_jobs,
        "environment": sorted({name for point in points for name in point.environment}),
        "title": title,
        "path": str(run.path),
        "cwd": str(Path.cwd()),
        "tools": str(staging.root(cluster)),
        "links": str(outputs(cluster)) if links else "",
    }
    _reserve(run)
    try:
        run.zipapp.write_bytes(zipapp())
        for name, job in jobs.items():
            _write_job(run, job, common, scripts[name], dry_run)
        write_json(run.manifest, manifest)  # last: with it, the run exists
    except OSError as error:
        for part in ("jobs", "points"):
            shutil.rmtree(run.path / part, ignore_errors=True)
        run.zipapp.unlink(missing_ok=True)
        raise UserError(f"cannot write {run.path}: {error.strerror}; nothing was submitted") from None
    return run


def _reserve(run: RunDir) -> None:
    taken = f"{run.path} is not empty; choose another --output, or continue that run with `srtslurm resume`"
    try:
        if run.path.exists() and any(run.path.iterdir()):
            raise UserError(taken)
        (run.path / "jobs").mkdir(parents=True)  # of two submissions at once, only one can
    except FileExistsError:
        raise UserError(taken) from None
    except OSError as error:
        raise UserError(f"cannot write {run.path}: {error.strerror}; choose another --output") from None


def _write_job(run: RunDir, points: Sequence[PlannedPoint], common: Job, text: str, dry_run: bool) -> None:
    first = points[0]
    job = run.job(first.facts.name)
    spec = dataclasses.replace(
        common,
        name=first.facts.name,
        plans=tuple(point.plan for point in points),
        nodes=first.allocation.nodes,
        time_limit_s=None if common.launcher == "local" else packing.time_limit_s(points),
    )
    job.path.mkdir()
    job.spec.write_text(json.dumps(spec, default=vars))
    job.script.write_text(text, "utf-8")
    if first.secrets and not dry_run:
        write_json(job.secrets, first.secrets, 0o600)
    Ledger(job).begin()
    for point in points:
        folder = run.point(point.facts.name)
        folder.logs.mkdir(parents=True)
        folder.facts.write_text(json.dumps(dataclasses.asdict(point.facts), indent=1, default=str))
        recipe = yaml.dump(point.recipe, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
        folder.recipe.write_text(recipe, "utf-8")


def zipapp() -> bytes:
    """Our code for compute nodes. Bytecode saves each process compiling it; other Pythons fall back on the source."""
    sources = {"__main__.py": MAIN}
    for pattern in SHIPPED:
        for path in sorted(script.PACKAGE.glob(pattern)):
            sources[str(path.relative_to(script.PACKAGE.parent))] = path.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sources.items():
            # PEP 552's header. Flag 1 ties the bytecode to no time stamp.
            header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
            code = compile(source, f"srtslurm.pyz/{name}", "exec", dont_inherit=True)
            archive.writestr(name, source)
            archive.writestr(name + "c", header + marshal.dumps(code))
    return buffer.getvalue()

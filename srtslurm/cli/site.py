"""Commands about the cluster itself: doctor and setup."""

import platform
import re
from typing import Annotated

import typer

from srtslurm.cli.options import Sets, Unsets
from srtslurm.errors import UserError, did_you_mean
from srtslurm.text import table


def doctor(
    files: Annotated[list[str] | None, typer.Argument(metavar="FILE[:SELECTOR]", help="Recipe files.")] = None,
    sets: Sets = None,
    unsets: Unsets = None,
    local: Annotated[bool, typer.Option("--local", help="Check for a run on this machine.")] = False,
    check_flags: Annotated[
        bool, typer.Option("--check-flags", help="Also run a short job that tries the flags on the image's parser.")
    ] = False,
) -> None:
    """Check Slurm, the container runtime and the programs that jobs need; with a file, its limits, paths and images.

    \b
      srtslurm doctor configs/gb300-fp4-glm5-8k1k.yaml --check-flags
    """
    from srtslurm.jobs import bundle, display, slurm
    from srtslurm.jobs.doctor import Level, examine, examine_site
    from srtslurm.jobs.status import Run
    from srtslurm.planning.checks.loading import as_one_run, load_valid_points
    from srtslurm.planning.flag_check import flag_checks
    from srtslurm.site.site import load_cluster

    if not files and (check_flags or local or sets or unsets):
        raise typer.BadParameter("these options are about a recipe; name its file")
    cluster = load_cluster()
    sound = list(load_valid_points(files or (), cluster, sets=sets or (), unsets=unsets or (), local=local))
    points = as_one_run([each.planned for each in sound])
    if not local:
        slurm.require()
    findings = examine(points, cluster, local=local) if points else examine_site(cluster)
    print(table([(each.level, each.subject, each.text) for each in findings]), flush=True)
    well = all(each.level is not Level.ERROR for each in findings)
    if well and check_flags:
        checks = flag_checks(zip((each.context for each in sound), points, strict=True))
        if not checks:
            raise UserError("the flags are unchecked: this engine has no parser that can be run on its own")
        folder = bundle.write(bundle.default_path(points, cluster), checks, cluster, local=local, pack=True)
        display.say(f"Checking flags in {folder.path}")
        well = display.drive(Run(folder), submit=True, wait=True)
    raise typer.Exit(0 if well else 1)


def setup(
    arch: Annotated[str, typer.Option(help="The nodes' `uname -m`; by default as Slurm reports it.")] = "",
    python_version: Annotated[
        str, typer.Option(metavar="3.N", help="Use the nodes' own Python, of this version, rather than fetch one.")
    ] = "",
) -> None:
    """Stage what compute nodes need: the load generator's Python and libraries, etcd, NATS and nginx.

    \b
      srtslurm setup --arch aarch64
    """
    from srtslurm.jobs import display, slurm, staging
    from srtslurm.site.site import load_cluster

    cluster = load_cluster()
    arch = arch or cluster.architecture or slurm.architecture(cluster.default_partition) or platform.machine()
    arch = {"arm64": "aarch64", "amd64": "x86_64"}.get(arch, arch)
    if arch not in staging.CONDA_PLATFORMS:
        raise typer.BadParameter(did_you_mean(arch, staging.CONDA_PLATFORMS), param_hint="--arch")
    if python_version and not re.fullmatch(r"3\.\d\d", python_version):
        raise typer.BadParameter("the load generator needs 3.10 or newer, written so", param_hint="--python-version")
    display.say(f"Staging for {arch}")
    python = staging.stage_python(cluster, arch, python_version)
    for name, problem in staging.stage_programs(cluster, arch):
        display.say(f"warning: {name} is not staged: {problem}" if problem else f"{name} is ready")
    print(python.parent)


COMMANDS = [doctor, setup]

"""Commands about the cluster itself: doctor and setup."""

import platform
import re
from typing import TYPE_CHECKING, Annotated

import typer

from srtslurm.cli.options import Sets, Unsets, show_findings, typed_edits
from srtslurm.cli.terminal import print_data, print_message
from srtslurm.errors import UserError, did_you_mean
from srtslurm.text import table

if TYPE_CHECKING:  # at run time it would load the planner for every command
    from srtslurm.sweep import Sweep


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
    from srtslurm import sweep
    from srtslurm.jobs import slurm
    from srtslurm.jobs.doctor import Level, examine, examine_site

    if not files and (check_flags or local or sets or unsets):
        raise typer.BadParameter("these options are about a recipe; name its file")
    planned = sweep.plan(files or (), typed_edits(sets, unsets), local=local)
    show_findings(planned.findings)
    if not local:
        slurm.require()
    if files:
        findings = examine(planned.points, planned.site.cluster, local=local)
    else:
        findings = examine_site(planned.site.cluster)
    print_data(table([(str(finding.level), finding.subject, finding.text) for finding in findings]))
    if any(finding.level is Level.ERROR for finding in findings):
        raise typer.Exit(1)
    if check_flags and not _flags_are_accepted(planned, local):
        raise typer.Exit(1)


def _flags_are_accepted(planned: "Sweep", local: bool) -> bool:
    """Run a job that passes each distinct command line through the parser in its image."""
    from srtslurm.api import Run
    from srtslurm.cli.progress import drive
    from srtslurm.jobs import bundle
    from srtslurm.planning.flag_check import flag_checks

    cluster = planned.site.cluster
    checks = flag_checks(zip((each.context for each in planned.valid_points), planned.points, strict=True))
    if not checks:
        raise UserError("the flags are unchecked: this engine has no parser that can be run on its own")
    folder = bundle.write(bundle.default_path(planned.points, cluster), checks, cluster, local=local, pack=True)
    print_message(f"Checking flags in {folder.path}")
    return drive(Run(folder.path), submit=True, wait=True)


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
    from srtslurm.jobs import limits, staging
    from srtslurm.site.site import read_cluster

    cluster, warnings = read_cluster()
    show_findings(warnings)
    arch = arch or cluster.architecture or limits.architecture(cluster.default_partition) or platform.machine()
    arch = {"arm64": "aarch64", "amd64": "x86_64"}.get(arch, arch)
    if arch not in staging.CONDA_PLATFORMS:
        raise typer.BadParameter(did_you_mean(arch, staging.CONDA_PLATFORMS), param_hint="--arch")
    if python_version and not re.fullmatch(r"3\.\d\d", python_version):
        raise typer.BadParameter("the load generator needs 3.10 or newer, written so", param_hint="--python-version")
    print_message(f"Staging for {arch}")
    python = staging.stage_python(cluster, arch, python_version)
    for name, problem in staging.stage_programs(cluster, arch):
        if problem:
            print_message(f"warning: {name} is not staged: {problem}")
        else:
            print_message(f"{name} is ready")
    print_data(str(python.parent))


COMMANDS = [doctor, setup]

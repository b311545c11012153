"""Options that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from srtslurm.recipe.findings import Finding

if TYPE_CHECKING:  # at run time it would load YAML for every command
    from srtslurm.recipe.edits import Edit

Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting in every point.")]
Unsets = Annotated[list[str] | None, Option("--unset", metavar="KEY", help="Remove a setting from every point.")]
Files = Annotated[list[str] | None, Option("--file", "-f", metavar="FILE", help="A recipe file, as srtctl takes it.")]
Local = Annotated[bool, Option("--local", help="Run on this machine, one job after another.")]
Simulate = Annotated[bool, Option("--simulate", help="Put the simulator in place of engines and containers.")]
Pack = Annotated[bool, Option("--pack", help="Let points of one size share a job and a model load.")]
NoPreflight = Annotated[bool, Option("--no-preflight", help="Skip the checks of paths, images and limits.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="RUN", help="A new folder for the run.")]


def typed_edits(sets: list[str] | None, unsets: list[str] | None) -> "list[Edit]":
    from srtslurm.recipe.edits import parse_edits

    return parse_edits(sets or (), unsets or ())


def show_findings(findings: Iterable[Finding]) -> None:
    sys.stderr.write("".join(f"{finding}\n" for finding in findings))

"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting in every point.")]
Unsets = Annotated[list[str] | None, Option("--unset", metavar="KEY", help="Remove a setting from every point.")]
Files = Annotated[list[str] | None, Option("--file", "-f", metavar="FILE", help="A recipe file, as srtctl takes it.")]
Local = Annotated[bool, Option("--local", help="Run on this machine, one job after another.")]
Simulate = Annotated[bool, Option("--simulate", help="Put the simulator in place of engines and containers.")]
Pack = Annotated[bool, Option("--pack", help="Let points of one size share a job and a model load.")]
NoPreflight = Annotated[bool, Option("--no-preflight", help="Skip the checks of paths, images and limits.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="RUN", help="A new folder for the run.")]

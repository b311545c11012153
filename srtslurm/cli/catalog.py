"""The command that lists runs."""

import dataclasses
import json
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.cli.terminal import print_message
from srtslurm.errors import UserError
from srtslurm.jobs import catalog
from srtslurm.text import inert, table


def list_(
    folder: Annotated[Path | None, typer.Argument(help="By default, the folder that new runs go to.")] = None,
    tags: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs that have this tag.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per run.")] = False,
) -> None:
    """Show the runs under a folder, oldest first, with their state, date, tags and GPU-hours.

    \b
      srtslurm list outputs --tag nightly
    """
    if folder is None:
        folder = _default_folder()
    elif not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    runs = [catalog.summarize(each) for each in catalog.find_runs(folder)]
    for run in runs:
        if run.error:
            print_message(inert(f"warning: {run.error}"))
    runs = sorted((run for run in runs if set(tags or ()) <= set(run.tags)), key=_submitted_at)
    if as_json:
        for run in runs:
            print(json.dumps(dataclasses.asdict(run), default=str))
    elif runs:
        print(table([("run", "state", "submitted", "points", "GPU-h", "tags"), *map(_row, runs)], right=(4,)))
    else:
        print_message(f"No runs under {folder}")


def _default_folder() -> Path:
    from srtslurm.site.site import load_cluster

    outputs = Path(load_cluster().output_dir or "outputs")
    return outputs if outputs.is_dir() else Path()


def _submitted_at(run: catalog.RunSummary) -> float:
    try:
        return datetime.fromisoformat(run.created).timestamp()
    except ValueError:
        return 0


def _row(run: catalog.RunSummary) -> tuple[str, ...]:
    state = f"{run.state} (simulated)" if run.simulated else run.state
    points = ", ".join(f"{count} {status}" for status, count in run.points.items())
    submitted = run.created[:16].replace("T", " ")
    return (str(run.path), state, submitted, points, f"{run.gpu_hours:,.2f}", ",".join(run.tags))


COMMANDS = [list_]

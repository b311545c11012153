"""`apply`, the twin of `submit` for pipelines that were written for srtctl."""

import functools
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from srtslurm import api
from srtslurm.benchmarks.pipeline import with_evaluation
from srtslurm.cli import progress
from srtslurm.cli.options import Defaults, NoPreflight, Sets, Simulate, Unsets
from srtslurm.cli.submit import SetupScript, Tags, Wait, all_edits, split_tags
from srtslurm.cli.terminal import print_data, print_message
from srtslurm.errors import UserError
from srtslurm.jobs.bundle import BatchOptions, outputs
from srtslurm.recipe.sources import search_folders
from srtslurm.rundir.secrets import redact
from srtslurm.site.site import load_cluster
from srtslurm.sweep import plan


def apply(
    file: Annotated[
        str, typer.Option("--file", "--config", "-f", metavar="FILE[:SELECTOR]", help="A recipe, or a folder of them.")
    ],
    sets: Sets = None,
    unsets: Unsets = None,
    defaults: Defaults = None,
    simulate: Simulate = False,
    wait: Wait = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", help="In place of outputs/.")] = None,
    tags: Tags = "",
    setup_script: SetupScript = "",
    no_preflight: NoPreflight = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each job, or for an error.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,  # we never ask
    sweep_mode: Annotated[bool, typer.Option("--sweep", hidden=True)] = False,  # a file's `sweep` is always expanded
) -> None:
    """Submit as `srtctl apply` does: print `Job <id>`, and keep the log and results in outputs/<id>/logs/.

    \b
      srtslurm apply -f recipe.yaml --tags gb300,nightly
    """
    try:
        cluster = load_cluster()
        if output:
            cluster = cluster.model_copy(update={"output_dir": str(output)})
        adjust = functools.partial(with_evaluation, environ=os.environ)
        edits = all_edits(sets, unsets, setup_script)
        sweep = plan(
            search_folders([file]), edits, cluster=cluster, simulate=simulate, defaults=defaults or (), adjust=adjust
        )
        title = os.environ.get("RUNNER_NAME", "")  # CI runners cancel their leftovers by this name
        options = BatchOptions(split_tags(tags), title, links=True)
        run = api.freeze(sweep, None, options, pack=False, preflight=not no_preflight)
        progress.show_warnings(run)
        print_message(f"Run: {run.path}")
        files = {facts.name: facts.file for facts in sweep.facts}

        def announce(name: str, job_id: str) -> None:
            if not as_json:
                print_data(f"Job {job_id} submitted: {name}")
                return
            folder = outputs(cluster) / job_id
            line = {
                "status": "submitted",
                "slurm_job_id": job_id,
                "job_name": title or name,
                "output_dir": str(folder),
                "metadata_path": str(folder / "point.json"),
                "config_path": files[name],
                "tags": list(options.tags) or None,
                "run": str(run.path),
            }
            print_data(json.dumps(line))

        ok = progress.drive(run, submit=True, wait=wait, on_submit=announce)
    except UserError as error:
        if as_json:
            print_data(json.dumps({"status": "error", "error": redact(str(error))}))
        raise
    raise typer.Exit(0 if ok else 1)


COMMANDS = [apply]

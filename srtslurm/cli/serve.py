"""The command that leaves a deployment up."""

import shlex
import time
from typing import Annotated

import typer

from srtslurm import api
from srtslurm.cli import progress
from srtslurm.cli.options import Defaults, Local, NoPreflight, Output, Sets, Simulate, Unsets, typed_edits
from srtslurm.cli.terminal import print_data, print_message
from srtslurm.errors import UserError
from srtslurm.jobs import control, keys, serving
from srtslurm.jobs.bundle import BatchOptions
from srtslurm.jobs.status import points_of
from srtslurm.recipe.edits import from_mapping


def serve(
    file: Annotated[str, typer.Argument(metavar="FILE[:SELECTOR]", help="One point.")],
    sets: Sets = None,
    unsets: Unsets = None,
    defaults: Defaults = None,
    local: Local = False,
    simulate: Simulate = False,
    output: Output = None,
    no_preflight: NoPreflight = False,
    no_key: Annotated[bool, typer.Option("--no-key", help="Let anyone on the network use it.")] = False,
) -> None:
    """Start a recipe's deployment, leave it up, and print its URL.

    \b
      url=$(srtslurm serve recipe.yaml)
      srtslurm submit recipe.yaml --server "$url" --wait
    """
    edits = [*typed_edits(sets, unsets), *from_mapping({"benchmark": "manual", "evaluations": []})]
    sweep = api.plan_edited([file], edits, local=local, simulate=simulate, defaults=defaults or ())
    if len({facts.deployment_id for facts in sweep.facts}) > 1:
        first = sweep.facts[0]
        example = f"{first.file}:{first.group}[{first.zip_index}]"
        raise UserError(f"{file} has {len(sweep)} points, and serve starts one; choose it, as in '{example}'")
    point = sweep.points[0]
    key = ""
    if not no_key:
        key = "" if keys.recipe_key(point) else keys.new_key()
        point = keys.behind_gate(point, key)
    run = api.freeze(sweep, output, BatchOptions(), pack=False, preflight=not no_preflight, points=[point])
    if key:
        keys.store(run.path, key)
    progress.show_warnings(run)
    progress.interrupt_on_termination()
    try:
        url = _start(run)
    except KeyboardInterrupt:
        run.cancel()
        raise UserError("Stopped before the server was up") from None
    serving.register(url, run.path, sweep.site.cluster)
    print_data(url)
    kind = "simulated server" if simulate else "server"
    limit = "" if local else ", as does its time limit"
    print_message(f"The {kind} is up. {progress.command(run, 'cancel')} stops it{limit}.")
    if key:
        file = shlex.quote(str(keys.key_file(run.path)))
        print_message(f"`submit --server` finds its key. For other clients: export OPENAI_API_KEY=$(cat {file})")


def _start(run: api.Run) -> str:
    """Submit the run's one point, wait until it serves, and return its URL."""
    tracker = run.tracker()
    control.submit_due(tracker, progress.announce)
    shown = ""
    for jobs in control.follow(tracker, submit=False):
        points = points_of(jobs)
        (point,) = points.values()
        if point.url:
            return point.url
        if progress.describe(point) != shown:
            shown = progress.describe(point)
            print_message(f"{time.strftime('%H:%M:%S')} {shown}")
    raise UserError("\n".join([*progress.describe_problems(points), f"the server did not start: {point.status}"]))


COMMANDS = [serve]

"""The command that leaves a deployment up."""

from typing import Annotated

import typer

from srtslurm.cli.options import Local, NoPreflight, Output, Sets, Simulate, Unsets
from srtslurm.errors import UserError


def serve(
    file: Annotated[str, typer.Argument(metavar="FILE[:SELECTOR]", help="One point.")],
    sets: Sets = None,
    unsets: Unsets = None,
    local: Local = False,
    simulate: Simulate = False,
    output: Output = None,
    no_preflight: NoPreflight = False,
) -> None:
    """Start a recipe's deployment, leave it up, and print its URL.

    \b
      url=$(srtslurm serve recipe.yaml)
      srtslurm submit recipe.yaml --server "$url" --wait
    """
    from srtslurm.jobs import control, display, serving
    from srtslurm.jobs.submission import Request
    from srtslurm.site.site import load_cluster

    cluster = load_cluster()
    sets = [*(sets or ()), "benchmark=manual", "evaluations=[]"]
    request = Request([file], sets, unsets or (), local, simulate, preflight=not no_preflight, output=output)
    points = request.points(cluster)
    if len({repr(point.facts.deployment) for point in points}) > 1:
        example = f"{points[0].facts.file}:{points[0].facts.group}[{points[0].facts.zip_index}]"
        raise UserError(f"{file} has {len(points)} points, and serve starts one; choose it, as in '{example}'")
    run = request.freeze(points[:1], cluster)
    try:
        print(serving.start(run, cluster), flush=True)
    except KeyboardInterrupt:
        control.cancel(run)
        raise UserError("Stopped before the server was up") from None
    until = "" if local else ", as does its time limit"
    display.say(f"The {'simulated ' * simulate}server is up. {display.command(run, 'cancel')} stops it{until}.")


COMMANDS = [serve]

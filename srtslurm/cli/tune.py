"""`tune`, and the answers that it prints."""

from pathlib import Path
from typing import Annotated

import typer

from srtslurm import api
from srtslurm.cli import progress
from srtslurm.cli.options import Local, NoPreflight, Output, Sets, Simulate, Unsets, typed_edits
from srtslurm.cli.terminal import print_data, print_message
from srtslurm.text import inert, table

_HEADINGS = ("target", "prefill", "decode", "GPUs", "concurrency", "tok/s/user", "TTFT ms", "tok/s/GPU")


def tune(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A recipe with a `tune` section.")],
    sets: Sets = None,
    unsets: Unsets = None,
    local: Local = False,
    simulate: Simulate = False,
    wait: Annotated[bool, typer.Option("--wait", help="Run every round, and print the best deployments.")] = False,
    output: Output = None,
    no_preflight: NoPreflight = False,
) -> None:
    """Find the best deployment for each speed per user, within a budget of GPU-hours.

    It prints the run's folder and submits the first round. `--wait`, or a later `srtslurm wait`, submits the others.
    Exits 1 if a target is left without an answer.

    \b
      srtslurm tune configs/gb300-fp4-glm5-8k1k-tune.yaml --local --simulate
      srtslurm tune search.yaml --set tune.budget_gpu_hours=300 --wait
    """
    from srtslurm import tuner
    from srtslurm.jobs.bundle import BatchOptions

    sweep = api.plan_edited([file], typed_edits(sets, unsets), local=local, simulate=simulate)
    frozen = tuner.start(sweep, output and output.expanduser(), BatchOptions(), not no_preflight)
    for warning in (*sweep.findings, *frozen.diagnoses):
        print_message(str(warning))
    run = api.Run(frozen.folder.path)
    print_data(str(run.path))
    ok = progress.drive(run, submit=True, wait=wait)
    if not (wait or local):
        print_message(f"That is the first round; {progress.command(run, 'wait')} submits the others")
    raise typer.Exit(0 if ok else 1)


def show_answers(path: Path) -> None:
    """Print the best deployment for each target, what was ruled out, and what it all cost."""
    from srtslurm.report.words import SIMULATED, count, figure
    from srtslurm.results.tuning import read_tuning_run

    run = read_tuning_run(path)
    if not run.is_between_rounds:
        print_message(f"The search was stopped; `srtslurm resume {path} --wait` carries it on")
        return
    lines = []
    for target in run.forecast.targets:
        winner = run.winner(target)
        if winner is None:
            lines.append((f"{target:g}", "none found", *["-"] * 6))
            continue
        trial = winner.trial
        row = winner.row
        workers = f"{trial.prefill_workers} x {trial.prefill}", f"{trial.decode_workers} x {trial.decode}"
        figures = [figure(row[name]) for name in ("interactivity", "median_ttft_ms", "tput_per_gpu")]
        lines.append((f"{target:g}", *workers, count(row["total_gpus"]), count(row["concurrency"]), *figures))
    if lines:
        print_data(table([_HEADINGS, *lines], right=(0, 3, 4, 5, 6, 7)))
    if any(row["simulated"] for each in run.trials for row in each.rows):
        print_data(SIMULATED)
    for shape in run.dropped_shapes():
        print_message(inert(f"Ruled out {shape.role} {shape.name}: {shape.reason}"))
    spent = f"Spent {figure(run.gpu_hours)} of {run.goal.budget.gpu_hours:g} GPU-hours on {len(run.trials)} trials"
    print_message(f"{spent}; the budget ended the search" if run.wants_more else spent)
    if run.folder.winners.exists():
        print_message(f"The winners, as a sweep: {run.folder.winners}")


COMMANDS = [tune]

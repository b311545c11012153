"""What `submit --extend` and `dry-run --extend` print."""

import json
from collections.abc import Sequence
from pathlib import Path

from srtslurm import api
from srtslurm.cli.options import show_findings
from srtslurm.jobs import packing, submission
from srtslurm.jobs.growth import Growth, PointGrowth
from srtslurm.recipe.edits import Edit
from srtslurm.sweep import Sweep
from srtslurm.text import counted, table


def summarize(growth: Growth) -> str:
    finished = sum(point.finished for point in growth.points)
    under_way = sum(point.under_way for point in growth.points)
    new = sum(point.new for point in growth.points)
    parts = [f"{counted(finished, 'measurement')} kept"]
    if under_way:
        parts.append(f"{under_way:,} under way")
    if new:
        parts.append(f"{new:,} new in {counted(sum(bool(point.new) for point in growth.points), 'point')}")
    else:
        parts.append("nothing new")
    if growth.replaced:
        parts.append(f"{growth.replaced:,} replaced (they stay on disk)")
    return ", ".join(parts)


def preview(
    sources: Sequence[str],
    edits: Sequence[Edit],
    path: Path,
    *,
    local: bool,
    simulate: bool,
    pack: bool,
    as_json: bool,
    defaults: Sequence[str] = (),
    max_gpus: int | None = None,
) -> None:
    """Show what a run has of a sweep, and what the rest would cost."""
    run = api.Run(path).tracker().run
    local = local or run.manifest.launcher == "local"
    simulate = simulate or run.manifest.simulate
    sweep = api.plan_edited(sources, edits, local=local, simulate=simulate, defaults=defaults, max_gpus=max_gpus)
    show_findings(sweep.findings)
    growth = submission.preview(sweep, run, submission.current_images(sweep, run))
    if as_json:
        _print_json(sweep, growth)
        return
    rows: list[tuple[str, ...]] = [("point", "topology", "nodes", "kept", "under way", "new", "to measure")]
    for point in growth.points:
        counts = map(str, (point.facts.nodes, point.finished, point.under_way, point.new))
        rows.append((point.facts.name, point.facts.topology, *counts, ", ".join(_to_measure(point))))
    print(table(rows, right=(2, 3, 4, 5)))
    print(f"\n{summarize(growth)}.")
    jobs = packing.group(submission.new_points(sweep, growth), pack)
    if jobs:
        gpu_s = sum(job[0].facts.nodes * job[0].facts.gpus_per_node * packing.time_limit_s(job) for job in jobs)
        label = " (simulated)" if simulate else ""
        print(f"{counted(len(jobs), 'job')}, at most {gpu_s / 3600:,.0f} GPU-hours at the time limit{label}.")


def _print_json(sweep: Sweep, growth: Growth) -> None:
    from srtslurm.cli.preview import as_json

    for valid, point in zip(sweep.valid_points, growth.points, strict=True):
        counts = {"kept": point.finished, "under_way": point.under_way, "new": point.new}
        print(json.dumps(json.loads(as_json(valid)) | counts | {"to_measure": _to_measure(point)}))


def _to_measure(point: PointGrowth) -> list[str]:
    if point.lacking is None:
        return []
    descriptions = []
    for load in point.lacking.loads:
        if load.concurrencies:
            descriptions.append(f"{load.benchmark} at {','.join(map(str, load.concurrencies))}")
        else:
            descriptions.append(load.benchmark)
    return descriptions

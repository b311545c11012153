"""Commands that read recipes and run nothing."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.cli.options import (
    Defaults,
    Files,
    Local,
    MaxGpus,
    Pack,
    Sets,
    Simulate,
    Unsets,
    show_findings,
    typed_edits,
)
from srtslurm.text import counted


def _skip_plugin_search() -> None:
    """pydantic would read every installed package's metadata. Commands that submit leave it: jobs inherit variables."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def check(
    paths: Annotated[list[str], typer.Argument(help="Recipe files, FILE:SELECTOR, or folders to search.")],
    strict: Annotated[bool, typer.Option("--strict", help="Count warnings as errors.")] = False,
    sets: Sets = None,
    unsets: Unsets = None,
    defaults: Defaults = None,
) -> None:
    """Find mistakes in recipes before they reach the queue.

    \b
      srtslurm check configs/ --strict
    """
    from srtslurm import sweep
    from srtslurm.recipe.sources import is_cluster_file, search_folders
    from srtslurm.site.site import read_cluster

    _skip_plugin_search()
    review = sweep.start_review(typed_edits(sets, unsets))
    files = search_folders(paths)
    for file in filter(is_cluster_file, files):
        _, warnings = read_cluster(file)
        review.add(warnings)
    for _ in sweep.stream(review, [file for file in files if not is_cluster_file(file)], defaults or ()):
        pass
    show_findings(review.findings)
    checked = f"{counted(len(files), 'file')}, {counted(review.valid, 'point')}"
    if review.skipped:
        checked += f", {review.skipped:,} skipped"
    found = f"{counted(review.count('error'), 'error')}, {counted(review.count('warning'), 'warning')}"
    print(f"{checked}: {found}", file=sys.stderr)
    if review.count("error") or (strict and review.count("warning")):
        raise typer.Exit(1)


def dry_run(
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="FILE[:SELECTOR]", help="Recipe files, or folders.")
    ] = None,
    files: Files = None,
    sets: Sets = None,
    unsets: Unsets = None,
    defaults: Defaults = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each point.")] = False,
    commands: Annotated[bool, typer.Option("--commands", help="Show each step as a person would type it.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the jobs' scripts here.")] = None,
    local: Local = False,
    simulate: Simulate = False,
    pack: Pack = False,
    max_gpus: MaxGpus = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", "--sweep", hidden=True)] = False,  # srtctl's; they change nothing
    extend: Annotated[
        Path | None,
        typer.Option("--extend", metavar="RUN", help="Show what a run has already, and what would be added."),
    ] = None,
) -> None:
    """Show what would be submitted.

    \b
      srtslurm dry-run configs/gb300-fp4-glm5-8k1k.yaml
      srtslurm dry-run 'sweep.yaml:zip_override_lowlat[0]' --set benchmark.isl=4096 --json
    """
    from srtslurm import sweep
    from srtslurm.cli import preview
    from srtslurm.recipe.sources import search_folders

    _skip_plugin_search()
    sources = search_folders([*(targets or ()), *(files or ())])
    if not sources:
        raise typer.BadParameter("name a recipe file")
    if as_json and commands:
        raise typer.BadParameter("--json and --commands are two forms of one thing; choose one")
    if extend:
        if output or commands:
            raise typer.BadParameter("--extend shows what a run lacks; drop --output and --commands")
        from srtslurm.cli.extend import preview as preview_growth

        preview_growth(
            sources,
            typed_edits(sets, unsets),
            extend,
            local=local,
            simulate=simulate,
            pack=pack,
            as_json=as_json,
            defaults=defaults or (),
            max_gpus=max_gpus,
        )
        return
    review = sweep.start_review(typed_edits(sets, unsets), simulate=simulate, local=local, max_gpus=max_gpus)
    table = preview.SweepTable(pack)
    kept = []
    agentic = []
    if commands:
        from srtslurm.cli.commands_text import CommandsText

        commands_text = CommandsText(review.site)
    for point in sweep.stream(review, sources, defaults or ()):
        if as_json:
            print(preview.as_json(point))
        elif commands:
            print(commands_text.of(point.planned))
        else:
            table.add(point)
        if output:
            kept.append(point)
        if any(benchmark.sessions for benchmark in point.context.recipe.benchmarks):
            agentic.append(point)
    if agentic and not review.count("error"):
        review.add(preview.cache_warnings(sweep.collect(review, agentic)))
    show_findings(review.findings)
    table.show()
    if review.count("error"):
        raise typer.Exit(1)
    if output:
        from srtslurm.jobs import bundle

        points = sweep.collect(review, kept).points
        bundle.write(output, points, review.site.cluster, local=local, pack=pack, dry_run=True)
        print(f"The scripts are in {output}/jobs", file=sys.stderr)


def migrate(
    file: Annotated[str, typer.Argument(help="A schema 1 recipe.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write here, not to standard output.")] = None,
) -> None:
    """Rewrite a schema 1 recipe in schema 2, having proved that both give the same plans.

    \b
      srtslurm migrate old.yaml > new.yaml
    """
    from srtslurm.convert.migrate import migrate as rewrite
    from srtslurm.site.site import inspect_site, load_cluster

    text, points = rewrite(file, inspect_site(load_cluster()))
    if output:
        output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
    print(f"{file}: the plans are equal ({counted(points, 'point')}). Comments are not carried over.", file=sys.stderr)


def resolve_override(
    file: Annotated[str, typer.Option("--file", "-f", metavar="FILE[:SELECTOR]", help="A recipe with variants.")],
    stdout: Annotated[bool, typer.Option("--stdout", help="Print the recipes, and write no file.")] = False,
    sets: Sets = None,
    unsets: Unsets = None,
    defaults: Defaults = None,
) -> None:
    """Write each point of a sweep as a recipe of its own, beside the file.

    \b
      srtslurm resolve-override -f 'sweep.yaml:lowlat[0]' --stdout
    """
    from srtslurm import sweep
    from srtslurm.convert.resolve import resolve, write_beside
    from srtslurm.recipe.findings import InvalidRecipeError

    review = sweep.start_review(typed_edits(sets, unsets))
    selections = sweep.read_sources(review, [file], defaults or ())
    if not selections:
        raise InvalidRecipeError(review.findings)
    points = resolve(selections[0], review.edits)
    if not stdout:
        for path in write_beside(selections[0].document.file, points):
            print(f"Wrote: {path}")
    elif len(points) == 1:
        print(points[0].text, end="")
    else:
        print("\n".join(f"# --- {point.suffix} ---\n{point.text}" for point in points), end="")


def schema(cluster: Annotated[bool, typer.Option("--cluster", help="Describe srtslurm.yaml instead.")] = False) -> None:
    """Print the JSON Schema of a recipe file, for editors.

    \b
      srtslurm schema > recipe.schema.json
    """
    from srtslurm.convert.json_schema import cluster_schema, recipe_schema

    print(json.dumps(cluster_schema() if cluster else recipe_schema(), indent=1))


COMMANDS = [check, dry_run, migrate, resolve_override, schema]

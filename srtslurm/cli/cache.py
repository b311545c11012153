"""`srtslurm cache`: what the site's cache holds."""

import time
from pathlib import Path
from typing import Annotated

import typer

from srtslurm.cli.terminal import print_message
from srtslurm.errors import UserError
from srtslurm.text import counted, table


def cache(
    folder: Annotated[Path | None, typer.Argument(help="[default: cache_dir, or the one beside the runs]")] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove the least recently used, down to the limit.")] = False,
    limit_gb: Annotated[
        float | None, typer.Option(min=0, help="For --prune; 0 removes all it may. [default: cache_limit_gb]")
    ] = None,
) -> None:
    """List or prune the cache of images, models, wheels and kernels. What queued and running jobs need is spared.

    \b
      srtslurm cache
      srtslurm cache --prune --limit-gb 500
    """
    from srtslurm.cache.store import DEFAULT_FOLDER, Cache, default_root
    from srtslurm.site.site import load_cluster

    if limit_gb is not None and not (prune and limit_gb < 1e12):
        raise typer.BadParameter("--limit-gb takes a size, and goes with --prune")
    if folder and not folder.is_dir():
        raise UserError(f"{folder} is not a folder; give the cache's")
    cluster = load_cluster()
    if folder:
        beside = default_root(folder)
        store = Cache(beside if beside and beside.is_dir() else folder)
    elif cluster.cache_dir:
        store = Cache(Path(cluster.cache_dir))
    else:
        outputs = Path(cluster.output_dir or "outputs")
        store = Cache(default_root(outputs) or outputs / DEFAULT_FOLDER)
    if prune:
        removed = store.prune(int((cluster.cache_limit_gb if limit_gb is None else limit_gb) * 1e9))
        print_message(f"Removed {counted(len(removed), 'item')}, {_size(sum(entry.size for entry in removed))}")
    entries = store.entries()
    rows = [("kind", "what", "size", "last used", "needed by")]
    for entry in reversed(entries):
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        runs = ", ".join(Path(run).name for run in entry.needed_by)
        rows.append((entry.name.partition("/")[0], entry.label, _size(entry.size), last_used, runs))
    if entries:
        print(table(rows, right={2}))
    total = _size(sum(entry.size for entry in entries))
    print_message(f"{store.root} holds {total}; its limit is {cluster.cache_limit_gb:,g} GB")


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


COMMANDS = [cache]

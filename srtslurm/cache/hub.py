"""Offers a cached model to a node's engines: `cache.hub REPOSITORY ENTRY SEEN_AT FOLDER` makes FOLDER a hub cache.

Engines are still given the model's name. Whatever else they download goes to the node, and never into the entry.
"""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

FILES = "files"  # the model's folder within an entry
REVISION = "revision"


def link(repository: str, entry: Path, seen_at: Path, folder: Path) -> None:
    """`seen_at` is the entry's path where the links are followed, as in a container."""
    revision = (entry / REVISION).read_text()
    home = folder / f"models--{repository.replace('/', '--')}"
    for file in (entry / FILES).rglob("*"):
        if file.is_file():
            path = home / "snapshots" / revision / file.relative_to(entry / FILES)
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # from an earlier point of the job
                path.symlink_to(seen_at / file.relative_to(entry))
    (home / "refs").mkdir(parents=True, exist_ok=True)
    (home / "refs/main").write_text(revision)
    print(f"{repository} is at revision {revision}")


if __name__ == "__main__":
    link(sys.argv[1], *map(Path, sys.argv[2:]))

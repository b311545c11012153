"""Where recipes come from: files, each with an optional selector, and Python mappings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from srtslurm.recipe import document
from srtslurm.recipe.defaults import over_defaults
from srtslurm.recipe.document import Document
from srtslurm.recipe.findings import refusal


@dataclass(frozen=True)
class Selection:
    """A source that has been read, and which of its points are wanted."""

    document: Document
    selector: str = ""
    identity: str = ""  # the same however a file's path is spelt


RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Selection


def read(source: RecipeSource, number: int = 0, defaults: Iterable[Document] = ()) -> Selection:
    """Reads a source, over defaults that come strongest first. `number` tells the mappings of one call apart."""
    if isinstance(source, Selection):
        return source
    selector = ""
    if isinstance(source, Mapping):
        identity = f"dict{number + 1}" if number else "dict"
        recipe = document.from_python(source, identity)
    elif isinstance(source, str | os.PathLike):
        file, selector = _split(os.fspath(source))
        identity = os.path.abspath(file)  # noqa: PTH100 - pathlib is slow here
        recipe = document.read(file)
    else:
        raise refusal("recipe", f"a {type(source).__name__} is not a recipe", "give a path or a dict")
    for beneath in defaults:
        recipe = over_defaults(recipe, beneath)
    return Selection(recipe, selector, identity)


def _split(target: str) -> tuple[str, str]:
    """FILE and SELECTOR. A file's own name may hold a colon."""
    file, colon, selector = target.rpartition(":")
    if colon and "/" not in selector and not os.path.isfile(target):  # noqa: PTH113 - Path fails on a long name
        return file, selector
    return target, ""


def is_cluster_file(file: str) -> bool:
    return file.rpartition("/")[2].startswith("srtslurm.")


def search_folders(paths: Iterable[str]) -> list[str]:
    """The paths, with each folder replaced by the recipes in it."""
    files = []
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 - Path fails on a long name
            files.append(path)
            continue
        found = sorted(map(str, Path(path).rglob("*.y*ml")))
        if not found:
            raise refusal(path, "the folder has no YAML files", "name one that has recipes")
        files += [file for file in found if not is_cluster_file(file)]
    return files

"""Crosses the parameters of a `sweep`, and a list of topologies, into points."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from srtslurm.fields import as_text
from srtslurm.recipe import secrets
from srtslurm.recipe.document import MAX_CHARACTERS, Key
from srtslurm.recipe.edits import apply
from srtslurm.recipe.findings import refusal
from srtslurm.recipe.placeholders import as_label, fill, slots
from srtslurm.recipe.points import RawPoint, written_size
from srtslurm.recipe.scalars import Spelt, holds_text, switch_slip
from srtslurm.rundir.secrets import is_secret


def grid_of(point: RawPoint) -> dict[str, list[Any]]:
    """The parameters to cross. A list of topologies outside a zip group is one more."""
    sweep = point.data.get("sweep") or {}
    grid = {}
    if isinstance(point.data.get("topology"), list):
        grid["topology"] = point.data["topology"]
    if isinstance(sweep, dict):
        for name, values in sweep.items():
            grid[name] = values if isinstance(values, list) else [values]
    if not isinstance(sweep, dict) or not all(grid.values()):
        where = point.where(("sweep",), ("topology",))
        raise refusal(where, "a sweep maps names to lists of values", "give each at least one")
    return grid


def crossed(seed: RawPoint, grid: dict[str, list[Any]], indices: Iterator[int]) -> Iterator[RawPoint]:
    """The points of one grid, which are numbered on through their group."""
    data = {name: value for name, value in seed.data.items() if name != "sweep"}
    if isinstance(data.get("topology"), list):
        data["topology"] = "{topology}"
    places = list(slots(data, grid))
    _refuse_secrets(seed, grid, places)
    _refuse_misreadings(seed, grid, places)
    used = " ".join(text for _, text in places)
    seed = replace(seed, unused=tuple(name for name in grid if f"{{{name}}}" not in used))
    choices = [[(value, as_label(name, value, places)) for value in values] for name, values in grid.items()]
    for combination in itertools.product(*choices):
        values = {name: value for name, (value, _) in zip(grid, combination, strict=True)}
        labels = {name: label for name, (_, label) in zip(grid, combination, strict=True)}
        filled = data
        for key, text in places:
            filled = apply(filled, key, fill(text, values, key))
        suffix = "_".join(f"{name}{label}".removeprefix("topology") for name, label in labels.items())
        name = f"{fill(seed.name, values, ('name',))}_{suffix}"
        yield replace(seed, data={**filled, "name": name}, zip_index=next(indices), parameters=labels)


def _refuse_misreadings(seed: RawPoint, grid: dict[str, list[Any]], places: list[tuple[Key, str]]) -> None:
    for name, values in grid.items():
        where = seed.where(("sweep", name))
        placeholder = f"{{{name}}}"
        uses = sum(text.count(placeholder) for _, text in places)
        if uses * max(map(written_size, values)) > MAX_CHARACTERS:
            raise refusal(where, f"{name} fills a point past the limit of {MAX_CHARACTERS:,} characters", "shorten it")
        for key in (key for key, text in places if text == placeholder):
            for value in values:
                if isinstance(value, Spelt) and (slip := switch_slip(value, key)):
                    raise refusal(where, slip.cause, slip.fix)


def _refuse_secrets(seed: RawPoint, grid: dict[str, list[Any]], places: list[tuple[Key, str]]) -> None:
    """A parameter's value goes into the point's name, its folder and its rows."""
    for name, values in grid.items():
        keys = [key for key, text in places if f"{{{name}}}" in text]
        labels = [name, *(str(key[-1]) for key in keys)]
        variables = [str(key[-1]) for key in keys if any(holds_text(str(part)) for part in key[:-1])]
        for text in map(as_text, values):
            exposed = any(secrets.exposes(label, text) for label in labels)
            if exposed or any(is_secret(variable, text) for variable in variables):
                cause = f"{name} is a secret, and would be part of each point's name"
                fix = "write it in `environment`, in a zip group if it varies"
                raise refusal(seed.where(("sweep", name)), cause, fix)

"""Expands a file into points: `override_*` and `zip_override_*` over a `base`, a grid `sweep`, and topology lists."""

import fnmatch
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from srtslurm.errors import did_you_mean, nearest
from srtslurm.fields import as_text
from srtslurm.recipe import secrets
from srtslurm.recipe.document import Document, Key, dotted, holds_text
from srtslurm.recipe.edits import ABSENT, Edit, apply, leaves, merge
from srtslurm.recipe.findings import Finding, InvalidRecipeError, error, refusal
from srtslurm.recipe.placeholders import Stray, fill, slots, strays
from srtslurm.rundir.secrets import is_secret

MAX_POINTS = 20_000

_VARIANT = re.compile(r"(zip_)?override_(.+)")
_TOO_MANY = f"points are over the limit of {MAX_POINTS:,}"


@dataclass(frozen=True)
class RawPoint:
    """One recipe, not yet validated. Points share the parts of `data` that they have in common: never alter it."""

    document: Document
    data: dict[str, Any]
    group: str
    zip_index: int = 0
    sections: tuple[Key, ...] = ((),)  # where in the file its keys are, strongest first
    axes: tuple[Key, ...] = ()  # the keys that its section varies
    parameters: dict[str, Any] = field(default_factory=dict)  # its place in a grid
    unused: tuple[str, ...] = ()  # the parameters that have no placeholder
    strays: tuple[Stray, ...] = ()

    @property
    def name(self) -> str:
        return str(self.data.get("name") or "unnamed")

    def where(self, *keys: Key) -> str:
        """The place in the file that comes closest to any of these spellings of a key."""
        candidates = [(section, key) for key in keys for section in self.sections]
        section, key = max(candidates, key=lambda each: len(self.document.nearest(each[0] + each[1])) - len(each[0]))
        return self.document.where(section + key)


@dataclass(frozen=True)
class Expansion:
    """The points of one file. A grid is crossed only as it is iterated."""

    seeds: list[RawPoint]  # the points before their grids
    may_have_placeholders: bool
    errors: list[Finding]  # about zip groups that were left out; raised after the last point

    @property
    def groups(self) -> set[str]:
        return {seed.group for seed in self.seeds}

    def __iter__(self) -> Iterator[RawPoint]:
        counters: dict[str, Iterator[int]] = {}
        for seed in self.seeds:
            grid = _grid(seed)
            if self.may_have_placeholders:
                seed = replace(seed, strays=tuple(strays(seed.data, grid)))
            if grid:
                yield from _crossed(seed, grid, counters.setdefault(seed.group, itertools.count()))
            else:
                yield seed
        if self.errors:
            raise InvalidRecipeError(self.errors)


def expand(document: Document, selector: str = "", edits: Sequence[Edit] = ()) -> Expansion:
    """Raises InvalidRecipeError for a fault in the file's structure."""
    if not document.data:
        raise refusal(document.where(), "the file is empty", "write a recipe in it")
    errors: list[Finding] = []
    if "base" in document.data or any(map(is_variant, document.data)):
        seeds = _variants(document, selector, edits, errors)
    elif selector:
        raise refusal(document.where(), f"the file has no variants to select {selector} from", "drop the selector")
    else:
        data = _edited(document.data, edits)
        seeds = [RawPoint(document, data, str(data.get("name") or "unnamed"))]
    count = sum(math.prod(map(len, _grid(seed).values())) for seed in seeds)
    if count > MAX_POINTS:
        raise refusal(document.where(("sweep",)), f"{count:,} {_TOO_MANY}", "split the sweep")
    return Expansion(seeds, document.has_placeholders or bool(edits), errors)


def is_variant(name: str) -> bool:
    return bool(_VARIANT.fullmatch(name))


def is_scratch(document: Document, name: str) -> bool:
    """Whether an unknown top-level key is only there to hold anchors."""
    return name.startswith("x-") or (name,) in document.shared


def _edited(data: dict[str, Any], edits: Sequence[Edit]) -> dict[str, Any]:
    for edit in edits:
        try:
            data = apply(data, edit.key, edit.value)
        except LookupError as cause:
            raise refusal(f"--set {dotted(edit.key)}", str(cause), "count items from 0") from None
    return data


def _variant_names(document: Document) -> list[str]:
    """Plain overrides first, then zip groups, each sorted."""
    data = document.data
    names = sorted(filter(is_variant, data))
    if "base" not in data:
        misspelt = [name for name in data if nearest(name, ["base"])]
        culprit = (misspelt or names)[0]
        raise refusal(document.where((culprit,)), "there is no base", "indent the recipe beneath `base:`")
    errors = [found for name in data for found in _section_errors(document, name)]
    if not data["base"] and not errors:
        errors.append(error(document.where(("base",)), "base is empty", "indent the recipe beneath it"))
    if errors:
        raise InvalidRecipeError(errors)
    return names


def _section_errors(document: Document, name: str) -> Iterator[Finding]:
    where = document.where((name,))
    if name == "base" or is_variant(name):
        if not isinstance(document.data[name], dict | None):
            yield error(where, f"{name} is not a mapping", "indent its keys beneath it")
        return
    # A misspelt variant, such as overide_fast, may hold an anchor too.
    _, is_misspelt, label = name.partition("ide_")
    if name == "schema" or (is_scratch(document, name) and not is_misspelt):
        return
    fix = "indent it beneath `base:` or a variant, or name it override_NAME"
    if meant := nearest(name, [f"override_{label or 'NAME'}", f"zip_override_{label or 'NAME'}"]):
        fix = f"did you mean {meant}?"
    yield error(where, f"{name} is not a section of a file with variants", fix)


def _variants(document: Document, selector: str, edits: Sequence[Edit], errors: list[Finding]) -> list[RawPoint]:
    names = _variant_names(document)
    for edit in edits:
        if edit.key[0] in ("base", *names):
            cause = "an edit acts on every selected point"
            raise refusal(f"--set {dotted(edit.key)}", cause, f"leave out {edit.key[0]}.")
    base = document.data["base"]
    if "schema" in document.data:
        base = {"schema": document.data["schema"], **base}
    # A new name goes beneath the variants' suffixes; every other edit wins over the variants.
    base = _edited(base, [edit for edit in edits if edit.key == ("name",)])
    edits = [edit for edit in edits if edit.key != ("name",)]
    if selector == "base" or not (names or selector):
        return [RawPoint(document, _edited(base, edits), "base", sections=(("base",),))]
    chosen, index = _select(document, names, selector)
    points: list[RawPoint] = []
    for name in chosen:
        faults = list(_zip_errors(document, name)) if name.startswith("zip_") else []
        errors += faults
        if not faults:
            points += _variant_points(document, base, name, edits)
    if index is None or errors:
        return points
    points = [point for point in points if point.zip_index == index]
    if not points:
        raise refusal(document.where((chosen[0],)), f"{chosen[0]} has no point {index}", "count from 0")
    return points


def _select(document: Document, names: list[str], selector: str) -> tuple[list[str], int | None]:
    """The variants that a selector matches, and the index that it ends with."""
    pattern = selector or "*"
    index = None
    if indexed := re.fullmatch(r"(.+)\[(\d+)\]", selector):
        pattern = indexed[1]
        index = int(indexed[2])
    chosen = [name for name in names if any(fnmatch.fnmatchcase(word, pattern) for word in (name, _group(name)))]
    if chosen:
        return chosen, index
    fix = did_you_mean(pattern, ["base", *names, *map(_group, names)])
    if re.search(r"[\[,]", pattern):
        fix = "name one group, or one point as GROUP[0], and repeat the file for more"
    raise refusal(document.where(), f"no variant matches {selector}", fix)


def _group(variant: str) -> str:
    return variant.partition("override_")[2]


def _variant_points(
    document: Document, base: dict[str, Any], variant: str, edits: Sequence[Edit]
) -> Iterator[RawPoint]:
    changes = document.data[variant] or {}
    group = _group(variant)
    name = f"{base.get('name') or 'unnamed'}_{group}"
    sections = ((variant,), ("base",))
    if not variant.startswith("zip_"):
        data = _edited(merge(base, {"name": name, **changes}), edits)
        yield RawPoint(document, data, group, 0, sections, tuple(key for key, _ in leaves(changes)))
        return
    lengths = _lengths(changes)
    axes = tuple(key for key, length in lengths.items() if length > 1)
    for index in range(max(lengths.values())):
        sliced = _slice(changes, index)
        if ("name",) not in lengths:
            sliced["name"] = f"{name}_{index}"
        yield RawPoint(document, _edited(merge(base, sliced), edits), group, index, sections, axes)


def _lengths(changes: dict[str, Any]) -> dict[Key, int]:
    return {key: len(value) for key, value in leaves(changes) if isinstance(value, list)}


def _zip_errors(document: Document, variant: str) -> Iterator[Finding]:
    where = document.where((variant,))
    lengths = _lengths(document.data[variant] or {})
    if not lengths:
        yield error(where, f"{variant} has no list to zip", f"add one, or name it {variant.removeprefix('zip_')}")
    sizes = [length for length in lengths.values() if length > 1] or [1]
    size = max(dict.fromkeys(sizes), key=sizes.count)  # the commonest is taken to be the one meant
    if size > MAX_POINTS:
        yield error(where, f"{size:,} {_TOO_MANY}", "split the sweep")
    example = next((key[-1] for key, length in lengths.items() if length == size), "a point")
    fix = f"give it {size} or 1; a list that is one value needs outer brackets, [[...]]"
    for key, length in lengths.items():
        if length not in (1, size):
            cause = f"{variant}: {key[-1]} has {length} values but {example} has {size}"
            yield error(document.where((variant, *key)), cause, fix)


def _slice(changes: dict[str, Any], index: int) -> dict[str, Any]:
    sliced = {}
    for name, value in changes.items():
        if isinstance(value, list):
            item = value[index % len(value)]
            sliced[name] = ABSENT if item is None else item
        elif isinstance(value, dict):
            sliced[name] = _slice(value, index)
        else:
            sliced[name] = value
    return sliced


def _grid(point: RawPoint) -> dict[str, list[Any]]:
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


def _crossed(seed: RawPoint, grid: dict[str, list[Any]], indices: Iterator[int]) -> Iterator[RawPoint]:
    """The points of one grid, which are numbered on through their group."""
    data = {name: value for name, value in seed.data.items() if name != "sweep"}
    if isinstance(data.get("topology"), list):
        data["topology"] = "{topology}"
    places = list(slots(data, grid))
    _refuse_secrets(seed, grid, places)
    used = " ".join(text for _, text in places)
    seed = replace(seed, unused=tuple(name for name in grid if f"{{{name}}}" not in used))
    for values in itertools.product(*grid.values()):
        parameters = dict(zip(grid, values, strict=True))
        filled = data
        for key, text in places:
            filled = apply(filled, key, fill(text, parameters))
        suffix = "_".join(f"{name}{value}".removeprefix("topology") for name, value in parameters.items())
        name = f"{fill(seed.name, parameters)}_{suffix}"
        yield replace(seed, data={**filled, "name": name}, zip_index=next(indices), parameters=parameters)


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

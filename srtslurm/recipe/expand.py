"""Expands a file into points: `override_*` and `zip_override_*` over a `base`, a grid `sweep`, and topology lists."""

import fnmatch
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from srtslurm.errors import UserError, did_you_mean
from srtslurm.fields import as_text
from srtslurm.recipe import secrets
from srtslurm.recipe.document import Document, Key, dotted, holds_text
from srtslurm.recipe.edits import ABSENT, Edit, apply, leaves, merge
from srtslurm.recipe.placeholders import Stray, fill, slots, strays

MAX_POINTS = 20_000

_SECTION = re.compile(r"(zip_)?override_(.+)")


@dataclass(frozen=True)
class Point:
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

    def line(self, *keys: Key) -> int:
        """The line that comes closest to any of these spellings of a key."""
        found = [(self.document.find(section + key), len(section)) for key in keys for section in self.sections]
        return max(found, key=lambda item: item[0][0] - item[1])[0][1]


class ZipError(UserError):
    """Some groups cannot be zipped. `others` are the points of the rest, whose mistakes can be shown with these."""

    def __init__(self, faults: list[str], others: Iterator[Point]) -> None:
        super().__init__("\n".join(faults))
        self.others = others


def expand(document: Document, selector: str = "", edits: Sequence[Edit] = ()) -> Iterator[Point]:
    """Raises UserError for a fault in the file's structure, before it yields any point."""
    if not document.data:
        raise _refuse(document, (), "the file is empty", "write a recipe in it")
    if "base" in document.data or any(map(_SECTION.fullmatch, document.data)):
        seeds = _variants(document, selector, edits)
    elif selector:
        raise _refuse(document, (), f"the file has no variants to select {selector} from", "drop the selector")
    else:
        data = _edited(document.data, edits)
        seeds = [Point(document, data, str(data.get("name") or "unnamed"))]
    if (count := sum(math.prod(map(len, _grid(seed).values())) for seed in seeds)) > MAX_POINTS:
        raise _refuse(document, ("sweep",), f"{count:,} points are over the limit of {MAX_POINTS:,}", "split the sweep")
    return _numbered(seeds, document.has_placeholders or bool(edits))


def _refuse(document: Document, key: Key, cause: str, fix: str) -> UserError:
    return UserError(f"{document.file}:{document.find(key)[1]}: error: {cause}; {fix}")


def _edited(data: dict[str, Any], edits: Sequence[Edit]) -> dict[str, Any]:
    for key, value in edits:
        try:
            data = apply(data, key, value)
        except LookupError as error:
            raise UserError(f"--set {dotted(key)}: error: {error}; count items from 0") from None
    return data


def _sections(document: Document) -> list[str]:
    """The variants' names: plain overrides first, then zip groups, each sorted."""
    data = document.data
    sections = sorted(filter(_SECTION.fullmatch, data))
    if "base" not in data:
        misspelt = [name for name in data if did_you_mean(name, ["base"]).startswith("did")]
        raise _refuse(document, ((misspelt or sections)[0],), "there is no base", "indent the recipe beneath `base:`")
    faults = []
    for name in data:
        if name in ("base", *sections):
            if not isinstance(data[name], dict | None):
                faults.append(_refuse(document, (name,), f"{name} is not a mapping", "indent its keys beneath it"))
        elif name != "schema" and ("ide_" in name or not is_scratch(document, name)):
            label = name.partition("ide_")[2] or "NAME"
            fix = did_you_mean(name, [f"override_{label}", f"zip_override_{label}"])
            fix = fix if fix.startswith("did") else "indent it beneath `base:` or a variant, or name it override_NAME"
            faults.append(_refuse(document, (name,), f"{name} is not a section of a file with variants", fix))
    if not data["base"] and not faults:
        faults.append(_refuse(document, ("base",), "base is empty", "indent the recipe beneath it"))
    if faults:
        raise UserError("\n".join(map(str, faults)))
    return sections


def is_scratch(document: Document, name: str) -> bool:
    """Whether an unknown top-level key is only there to hold anchors."""
    return name.startswith("x-") or (name,) in document.shared


def _variants(document: Document, selector: str, edits: Sequence[Edit]) -> list[Point]:
    sections = _sections(document)
    if inside := next((key for key, _ in edits if key[0] in ("base", *sections)), None):
        raise UserError(f"--set {dotted(inside)}: error: an edit acts on every selected point; leave out {inside[0]}.")
    base = document.data["base"]
    if "schema" in document.data:
        base = {"schema": document.data["schema"], **base}
    # A new name goes beneath the variants' suffixes; every other edit wins over the variants.
    base = _edited(base, [edit for edit in edits if edit[0] == ("name",)])
    edits = [edit for edit in edits if edit[0] != ("name",)]
    if selector == "base" or not (sections or selector):
        return [Point(document, _edited(base, edits), "base", sections=(("base",),))]
    indexed = re.fullmatch(r"(.+)\[(\d+)\]", selector)
    pattern = indexed[1] if indexed else selector or "*"
    chosen = [name for name in sections if any(fnmatch.fnmatchcase(word, pattern) for word in (name, _group(name)))]
    if not chosen:
        fix = "name one group, or one point as GROUP[0], and repeat the file for more"
        fix = (
            fix if re.search(r"[\[,]", pattern) else did_you_mean(pattern, ["base", *sections, *map(_group, sections)])
        )
        raise _refuse(document, (), f"no variant matches {selector}", fix)
    faults = {name: list(map(str, _zip_faults(document, name))) for name in chosen if name.startswith("zip_")}
    points = [
        point for name in chosen if not faults.get(name) for point in _section_points(document, base, name, edits)
    ]
    if any(faults.values()):
        raise ZipError(list(itertools.chain(*faults.values())), itertools.islice(_numbered(points, True), MAX_POINTS))
    if indexed and not (points := [point for point in points if point.zip_index == int(indexed[2])]):
        raise _refuse(document, (chosen[0],), f"{chosen[0]} has no point {indexed[2]}", "count from 0")
    return points


def _group(section: str) -> str:
    return section.partition("override_")[2]


def _section_points(document: Document, base: dict[str, Any], section: str, edits: Sequence[Edit]) -> Iterator[Point]:
    changes, group = document.data[section] or {}, _group(section)
    name, places = f"{base.get('name') or 'unnamed'}_{group}", ((section,), ("base",))
    if not section.startswith("zip_"):
        data = _edited(merge(base, {"name": name, **changes}), edits)
        yield Point(document, data, group, 0, places, tuple(key for key, _ in leaves(changes)))
        return
    lengths = _lengths(changes)
    axes = tuple(key for key, length in lengths.items() if length > 1)
    for index in range(max(lengths.values())):
        sliced = _slice(changes, index)
        if ("name",) not in lengths:
            sliced["name"] = f"{name}_{index}"
        yield Point(document, _edited(merge(base, sliced), edits), group, index, places, axes)


def _lengths(changes: dict[str, Any]) -> dict[Key, int]:
    return {key: len(value) for key, value in leaves(changes) if isinstance(value, list)}


def _zip_faults(document: Document, section: str) -> Iterator[UserError]:
    if not (lengths := _lengths(document.data[section] or {})):
        yield _refuse(document, (section,), f"{section} has no list to zip", f"add one, or name it {section[4:]}")
    sizes = [length for length in lengths.values() if length > 1] or [1]
    size = max(dict.fromkeys(sizes), key=sizes.count)
    if size > MAX_POINTS:
        yield _refuse(document, (section,), f"{size:,} points are over the limit of {MAX_POINTS:,}", "split the sweep")
    model = next((key[-1] for key, length in lengths.items() if length == size), "a point")
    fix = f"give it {size} or 1; a list that is one value needs outer brackets, [[...]]"
    for key, length in lengths.items():
        if length not in (1, size):
            cause = f"{section}: {key[-1]} has {length} values but {model} has {size}"
            yield _refuse(document, (section, *key), cause, fix)


def _slice(changes: dict[str, Any], index: int) -> dict[str, Any]:
    sliced = {}
    for name, value in changes.items():
        if isinstance(value, list):
            item = value[index % len(value)]
            sliced[name] = ABSENT if item is None else item
        else:
            sliced[name] = _slice(value, index) if isinstance(value, dict) else value
    return sliced


def _grid(point: Point) -> dict[str, list[Any]]:
    """The parameters to cross. A list of topologies outside a zip group is one more."""
    sweep = point.data.get("sweep") or {}
    given: dict[str, Any] = sweep if isinstance(sweep, dict) else {"sweep": []}
    grid = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    if isinstance(point.data.get("topology"), list):
        grid = {"topology": point.data["topology"], **grid}
    if not all(grid.values()):
        where = f"{point.document.file}:{point.line(('sweep',), ('topology',))}"
        raise UserError(f"{where}: error: a sweep maps names to lists of values; give each at least one")
    return grid


def _numbered(seeds: list[Point], may_have_strays: bool) -> Iterator[Point]:
    """Crosses each seed with its grid. The points of a grid are numbered on through their group."""
    counters: dict[str, Iterator[int]] = {}
    for seed in seeds:
        grid = _grid(seed)
        if may_have_strays:
            seed = replace(seed, strays=tuple(strays(seed.data, grid)))
        if not grid:
            yield seed
            continue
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
            index = next(counters.setdefault(seed.group, itertools.count()))
            name = f"{fill(seed.name, parameters)}_{suffix}"
            yield replace(seed, data={**filled, "name": name}, zip_index=index, parameters=parameters)


def _refuse_secrets(seed: Point, grid: dict[str, list[Any]], places: list[tuple[Key, str]]) -> None:
    """A parameter's value goes into the point's name, its folder and its rows."""
    for name, values in grid.items():
        keys = [key for key, text in places if f"{{{name}}}" in text]
        variables = [str(key[-1]) for key in keys if any(map(holds_text, map(str, key[:-1])))]
        for text in map(as_text, values):
            named = (secrets.exposes(str(word), text) for word in (name, *(key[-1] for key in keys)))
            if any(named) or any(secrets.is_secret(variable, text) for variable in variables):
                where = f"{seed.document.file}:{seed.line(('sweep', name))}"
                fix = "write it in `environment`, in a zip group if it varies"
                raise UserError(f"{where}: error: {name} is a secret, and would be part of each point's name; {fix}")

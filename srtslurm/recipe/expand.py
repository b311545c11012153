"""Expands a file into points: `override_*` and `zip_override_*` over a `base`, a grid `sweep`, and topology lists."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from srtslurm.errors import nearest
from srtslurm.fields import as_text
from srtslurm.recipe import secrets
from srtslurm.recipe.document import MAX_CHARACTERS, Document, Key, dotted, entries
from srtslurm.recipe.edits import ABSENT, Edit, apply, leaves, merge
from srtslurm.recipe.findings import Finding, InvalidRecipeError, error, refusal
from srtslurm.recipe.placeholders import Stray, as_label, fill, slots, strays
from srtslurm.recipe.scalars import Spelt, holds_text, switch_slip
from srtslurm.recipe.selector import Term, parse_selector
from srtslurm.rundir.secrets import is_secret

MAX_POINTS = 20_000
MAX_SWEEP_CHARACTERS = 400_000_000  # of all its points together

_VARIANT = re.compile(r"(zip_)?override_(.+)")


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
    has_foreign_marks: bool = False  # it may hold another tool's placeholders
    strays: tuple[Stray, ...] = ()
    tuning: "RawPoint | None" = None  # the recipe with a `tune` section, if this is one of its trials

    @property
    def name(self) -> str:
        return str(self.data.get("name") or "unnamed")

    def find(self, *keys: Key) -> tuple[Document, Key, Key]:
        """What comes closest to any of these spellings of a key: a file, a section of it, and the key in that."""
        places = [(self.document, section) for section in self.sections]
        places += [(defaults, ()) for defaults in self.document.defaults]
        found = [
            (document, section, document.nearest(section + key)[len(section) :])
            for key in keys
            for document, section in places
        ]
        return max(found, key=lambda each: len(each[2]))

    def where(self, *keys: Key) -> str:
        document, section, key = self.find(*keys)
        return document.where(section + key)


@dataclass(frozen=True)
class Expansion:
    """The selected points of one file. A grid is crossed only as it is iterated."""

    document: Document
    seeds: list[RawPoint]  # the points before their grids
    terms: list[Term]  # of the selector
    is_edited: bool
    errors: list[Finding]  # about values, and zip groups that were left out; raised after the last point

    @property
    def groups(self) -> set[str]:
        return {seed.group for seed in self.seeds}

    def __iter__(self) -> Iterator[RawPoint]:
        found: dict[Term, set[int]] = {term: set() for term in self.terms}
        names = []
        for point in self._all():
            wanting = [term for term in self.terms if _selects(term, point)]
            for term in wanting:
                found[term].add(point.zip_index)
            if wanting or not self.terms:
                yield point
            else:
                names.append(point.name)
        if self.errors:
            raise InvalidRecipeError(self.errors)
        for term, indices in found.items():
            self._require_match(term, indices, names)

    def _all(self) -> Iterator[RawPoint]:
        counters: dict[str, Iterator[int]] = {}
        for seed in self.seeds:
            grid = _grid(seed)
            if self.is_edited or self.document.has_placeholders:
                seed = replace(seed, strays=tuple(strays(seed.data, grid)))
            if self.is_edited or self.document.has_foreign_marks:
                seed = replace(seed, has_foreign_marks=True)
            if grid:
                yield from _crossed(seed, grid, counters.setdefault(seed.group, itertools.count()))
            else:
                yield seed

    def _require_match(self, term: Term, indices: set[int], names: list[str]) -> None:
        where = self.document.where()
        is_known = indices or any(_matches_group(term, seed) for seed in self.seeds)
        for span in term.spans if is_known else ():
            for index in (span[0], span[-1]):
                if index not in indices:
                    raise refusal(where, f"{term.pattern} has no point {index}", "count from 0")
        if indices:
            return
        variants = [name for name in self.document.data if name == "base" or is_variant(name)]
        groups = [_group(name) for name in variants if name != "base"]
        meant = nearest(term.pattern, [*variants, *groups, *names[:100]])
        fix = f"did you mean {meant}?" if meant else "give GROUP, GROUP[0,2] or a name, as dry-run shows them"
        raise refusal(where, f"no variant or point matches {term.text}", fix)


def _matches_group(term: Term, point: RawPoint) -> bool:
    if point.sections == (("base",),) and any(map(is_variant, point.document.data)):
        return term.pattern == "base"  # a glob is for the variants
    return any(term.matches(str(name)) for name in (point.group, *point.sections[0]))


def _selects(term: Term, point: RawPoint) -> bool:
    if point.name == term.text:
        return True
    if not term.has_index(point.zip_index):
        return False
    if _matches_group(term, point):
        return True
    return not _names_a_variant(term, point.document) and term.names(point.name)


def _names_a_variant(term: Term, document: Document) -> bool:
    variants = filter(is_variant, document.data)
    return term.pattern == "base" or any(term.matches(name) or term.matches(_group(name)) for name in variants)


def expand(document: Document, selector: str = "", edits: Sequence[Edit] = ()) -> Expansion:
    """Raises InvalidRecipeError for a fault in the file's structure."""
    if not document.data:
        raise refusal(document.where(), "the file is empty", "write a recipe in it")
    errors = document.errors()
    terms = parse_selector(selector)
    if "base" in document.data or any(map(is_variant, document.data)):
        seeds = _variants(document, terms, edits, errors)
    else:
        data = _edited(document.data, edits)
        seeds = [RawPoint(document, data, str(data.get("name") or "unnamed"))]
    if seeds:
        count = sum(math.prod(map(len, _grid(seed).values())) for seed in seeds)
        _require_small(document.where(("sweep",)), count, {**seeds[0].data, "sweep": None})
    return Expansion(document, seeds, terms, bool(edits), errors)


def _require_small(where: str, points: int, recipe: dict[str, Any]) -> None:
    if points > MAX_POINTS:
        raise refusal(where, f"{points:,} points are over the limit of {MAX_POINTS:,}", "split the sweep")
    if points > 1 and points * _size(recipe) > MAX_SWEEP_CHARACTERS:
        cause = f"{points:,} points of this size are over the limit of {MAX_SWEEP_CHARACTERS:,} characters in all"
        raise refusal(where, cause, "split the sweep")


def _size(value: Any) -> int:
    """About how many characters a value takes to write."""
    if isinstance(value, dict | list):
        return sum(len(str(name)) + _size(item) + 4 for name, item in entries(value))
    return len(str(value))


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


def _variants(document: Document, terms: list[Term], edits: Sequence[Edit], errors: list[Finding]) -> list[RawPoint]:
    """The seeds of each variant that may hold a selected point."""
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
    seeds = []
    if not names or any(term.pattern == "base" for term in terms):
        seeds.append(RawPoint(document, _edited(base, edits), "base", sections=(("base",),)))
    if terms and all(_names_a_variant(term, document) for term in terms):
        names = [name for name in names if any(term.matches(name) or term.matches(_group(name)) for term in terms)]
    for name in names:
        faults = list(_zip_errors(document, name)) if name.startswith("zip_") else []
        errors += faults
        if not faults:
            seeds += _variant_points(document, base, name, edits)
        _require_small(document.where((name,)), len(seeds), {})
    return seeds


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
    _require_small(document.where((variant,)), max(lengths.values()), _slice(changes, 0))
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
        if uses * max(map(_size, values)) > MAX_CHARACTERS:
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

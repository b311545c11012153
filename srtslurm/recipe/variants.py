"""Lays a file's `override_*` and `zip_override_*` sections over its `base`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from srtslurm.errors import nearest
from srtslurm.recipe.document import Document, Key, dotted
from srtslurm.recipe.edits import ABSENT, Edit, apply, leaves, merge
from srtslurm.recipe.findings import Finding, InvalidRecipeError, error, refusal
from srtslurm.recipe.points import RawPoint, require_small
from srtslurm.recipe.selector import Term

_VARIANT = re.compile(r"(zip_)?override_(.+)")


def names_a_variant(term: Term, document: Document) -> bool:
    variants = filter(is_variant, document.data)
    return term.pattern == "base" or any(term.matches(name) or term.matches(group_of(name)) for name in variants)


def is_variant(name: str) -> bool:
    return bool(_VARIANT.fullmatch(name))


def is_scratch(document: Document, name: str) -> bool:
    """Whether an unknown top-level key is only there to hold anchors."""
    return name.startswith("x-") or (name,) in document.shared


def edited(data: dict[str, Any], edits: Sequence[Edit]) -> dict[str, Any]:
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


def variant_seeds(
    document: Document, terms: list[Term], edits: Sequence[Edit], errors: list[Finding]
) -> list[RawPoint]:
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
    base = edited(base, [edit for edit in edits if edit.key == ("name",)])
    edits = [edit for edit in edits if edit.key != ("name",)]
    seeds = []
    if not names or any(term.pattern == "base" for term in terms):
        seeds.append(RawPoint(document, edited(base, edits), "base", sections=(("base",),)))
    if terms and all(names_a_variant(term, document) for term in terms):
        names = [name for name in names if any(term.matches(name) or term.matches(group_of(name)) for term in terms)]
    for name in names:
        faults = list(_zip_errors(document, name)) if name.startswith("zip_") else []
        errors += faults
        if not faults:
            seeds += _variant_points(document, base, name, edits)
        require_small(document.where((name,)), len(seeds), {})
    return seeds


def group_of(variant: str) -> str:
    return variant.partition("override_")[2]


def _variant_points(
    document: Document, base: dict[str, Any], variant: str, edits: Sequence[Edit]
) -> Iterator[RawPoint]:
    changes = document.data[variant] or {}
    group = group_of(variant)
    name = f"{base.get('name') or 'unnamed'}_{group}"
    sections = ((variant,), ("base",))
    if not variant.startswith("zip_"):
        data = edited(merge(base, {"name": name, **changes}), edits)
        yield RawPoint(document, data, group, 0, sections, tuple(key for key, _ in leaves(changes)))
        return
    lengths = _lengths(changes)
    axes = tuple(key for key, length in lengths.items() if length > 1)
    require_small(document.where((variant,)), max(lengths.values()), _slice(changes, 0))
    for index in range(max(lengths.values())):
        sliced = _slice(changes, index)
        if ("name",) not in lengths:
            sliced["name"] = f"{name}_{index}"
        yield RawPoint(document, edited(merge(base, sliced), edits), group, index, sections, axes)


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

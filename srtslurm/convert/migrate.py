"""Rewrites a schema 1 file in schema 2, keeping its variants, and proves that nothing changed."""

import itertools
from typing import Any

from srtslurm import sweep
from srtslurm.errors import UserError
from srtslurm.planning.checks.examine import ValidPoint, to_schema_2
from srtslurm.planning.checks.review import Review
from srtslurm.recipe import document, secrets
from srtslurm.recipe.document import Document
from srtslurm.recipe.expand import expand
from srtslurm.recipe.model import Recipe
from srtslurm.recipe.points import RawPoint
from srtslurm.recipe.sources import Selection
from srtslurm.recipe.variants import is_variant
from srtslurm.site.site import Site

Data = dict[str, Any]


def migrate(file: str, site: Site) -> tuple[str, int]:
    """Gives the new text, and how many points it was proved on."""
    source = document.read(file)
    review = Review(site)
    before = sweep.collect(review, list(review.run([Selection(source)]))).valid_points
    secrets.refuse_to_print(source.data, file)
    text = document.dump(_rewritten(source))
    after = Review(site).run([Selection(document.parse(text, file))])
    if any(old != new for old, new in itertools.zip_longest(map(_outcome, before), map(_outcome, after))):
        raise UserError(
            f"{file}: error: no schema 2 form with the same plans was found; keep the file, which still works"
        )
    return text, len(before)


def _outcome(point: ValidPoint) -> tuple[object, ...]:
    planned = point.planned
    return planned.plan, planned.allocation, planned.secrets


def _translated(point: RawPoint) -> Data:
    data = to_schema_2(point, [])
    order = ["schema", "name", "sweep", *Recipe.model_fields]
    return {name: data[name] for name in order if data.get(name) not in (None, {})}


def _rewritten(source: Document) -> Data:
    if "base" not in source.data:
        return _translated(RawPoint(source, source.data, ""))
    base = _translated(next(iter(expand(source, "base"))))
    new = {"schema": base.pop("schema"), "base": base}
    for section, changes in source.data.items():
        if is_variant(section):
            new[section] = _rewritten_variant(source, section, base, has_own_names="name" in (changes or {}))
    return new


def _rewritten_variant(source: Document, section: str, base: Data, has_own_names: bool) -> Any:
    variants = [_translated(point) for point in expand(source, section)]
    for data in variants:
        del data["schema"]
        if not has_own_names:  # expanding the new file derives them again
            data["name"] = base.get("name")
    if section.startswith("zip_"):
        return _zipped(base, variants)
    return _difference(base, variants[0])


def _difference(base: Any, variant: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(variant, dict)):
        return variant
    names = (name for name in {**variant, **base} if base.get(name) != variant.get(name))
    return {name: _difference(base.get(name), variant.get(name)) for name in names}


def _zipped(base: Data, variants: list[Data]) -> Data:
    changes: Data = {}
    for name in dict.fromkeys(name for data in (*variants, base) for name in data):
        old = base.get(name)
        values = [data.get(name) for data in variants]
        if all(value == old for value in values):
            continue
        if isinstance(old, dict | None) and all(isinstance(value, dict) for value in values):
            changes[name] = _zipped(old or {}, values)  # type: ignore[arg-type]
        else:
            changes[name] = _zip_list(old, values)
    return changes


def _zip_list(old: Any, values: list[Any]) -> Any:
    """What a zip group says for one key: its values in turn, or just the one that all of them are."""
    first = values[0]
    if len(values) > 1 and not isinstance(first, list | dict) and all(value == first for value in values):
        return first
    return [_difference(old, value) for value in values]

"""Merges a file of defaults beneath a recipe, so that the recipe may be a fragment."""

from dataclasses import replace
from typing import Any

from srtslurm.recipe import schema1
from srtslurm.recipe.document import Document, dotted
from srtslurm.recipe.edits import as_mapping, in_full, leaves, merge
from srtslurm.recipe.findings import refusal
from srtslurm.recipe.variants import is_scratch, is_variant


def over_defaults(recipe: Document, defaults: Document) -> Document:
    """The recipe with what it does not say taken from the defaults. Those of a file with variants go beneath `base`."""
    given = {name: value for name, value in as_mapping(defaults.data).items() if not is_scratch(defaults, name)}
    given.pop("schema", None)
    for name in given:
        if name == "base" or is_variant(name):
            raise refusal(defaults.where((name,)), "a file of defaults has no variants", "write it as one recipe")
    if not recipe.data:
        return recipe
    _refuse_other_schema(recipe, defaults, given)
    if isinstance(recipe.data.get("base"), dict):
        data = {**recipe.data, "base": _merged(given, recipe.data["base"])}
    elif "base" in recipe.data or any(map(is_variant, recipe.data)):
        return recipe  # it has no proper base, and will be refused for that
    else:
        data = _merged(given, recipe.data)
    return replace(
        recipe,
        data=data,
        has_placeholders=recipe.has_placeholders or defaults.has_placeholders,
        has_foreign_marks=recipe.has_foreign_marks or defaults.has_foreign_marks,
        defaults=(*recipe.defaults, defaults),
    )


def _merged(defaults: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(defaults)
    recipe = dict(recipe)
    for name in defaults.keys() & recipe.keys():
        recipe[name] = in_full(name, recipe[name])
        own_type = as_mapping(recipe[name]).get("type")
        usual_type = as_mapping(in_full(name, defaults[name])).get("type")
        if own_type and usual_type and own_type != usual_type:
            del defaults[name]  # its keys are another type's
    return merge(defaults, recipe)


def _refuse_other_schema(recipe: Document, defaults: Document, given: dict[str, Any]) -> None:
    """One setting under two keys would not merge, and the default could win."""
    sections = [(), *((name,) for name in recipe.data if name == "base" or is_variant(name))]
    for key, _ in leaves(given):
        for other in schema1.spellings(key)[1:]:
            if any(section + other in recipe.lines for section in sections):
                cause = f"{dotted(key)} is {dotted(other)} in {recipe.file}, which has the other schema"
                raise refusal(defaults.where(key), cause, "write both in schema 2, as `srtslurm migrate` does")

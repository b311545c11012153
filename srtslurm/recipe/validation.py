"""Validates raw data against a model, and words pydantic's complaints as causes and fixes."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from srtslurm.errors import Problem, RecipeError, did_you_mean, nearest
from srtslurm.fields import M
from srtslurm.recipe.document import Key, dotted
from srtslurm.registry import models_in

_SHAPES = {
    "dict": "a mapping; write `key: value` lines beneath it",
    "model": "a mapping; write `key: value` lines beneath it",
    "tuple": "a list; write [a, b]",
    "string": "text; write one value, in quotes if it has brackets",
    "int": "a whole number; write digits alone",
    "float": "a number; write digits alone",
    "bool": "true or false; write one of them",
}


def validate(model: type[M], data: Any, more_names: Callable[[Key], Iterable[str]] = lambda section: ()) -> M:
    """The data as a model, or else a RecipeError. `more_names` gives further keys to suggest for a section."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems: dict[str, Problem] = {}
        for details in error.errors(include_url=False):
            problem = _explain(model, details, more_names)
            if not any(f"{problem.key}.".startswith(f"{key}.") for key in problems):  # as each member of a union does
                problems[problem.key] = problem
        raise RecipeError(*problems.values()) from None


def _follow(model: type[BaseModel], location: Key) -> tuple[Key, list[type[BaseModel]]]:
    """The location as the file has it, without pydantic's union tags, and the models that may stand there."""
    key: Key = ()
    models = [model]
    for name in location:
        if len(models) > 1:
            models = [model for model in models if name in get_args(model.model_fields["type"].annotation)]
            continue
        if name != "[key]":
            key = (*key, name)
        if models and name in models[0].model_fields:
            models = models_in(models[0].model_fields[str(name)].annotation)
    return key, models


def _explain(model: type[BaseModel], details: ErrorDetails, more_names: Callable[[Key], Iterable[str]]) -> Problem:
    kind = details["type"]
    value = details["input"]
    context = details.get("ctx", {})
    key, _ = _follow(model, details["loc"])
    path = dotted(key)
    if kind == "extra_forbidden":
        return Problem(path, f"unknown key {path}", _place_for(model, details["loc"], more_names))
    if kind == "missing":
        settable = "model.path" if path == "model" else path
        return Problem(path, f"{path} is missing", f"add it, or pass --set {settable}=...")
    if kind == "union_tag_invalid":
        fix = did_you_mean(context["tag"], context["expected_tags"].replace("'", "").split(", "))
        return Problem(f"{path}.type", f"no {key[-1]} type is named {context['tag']}", fix)
    if kind == "literal_error":
        options = context["expected"].replace("'", "").replace(" or ", ", ").split(", ")
        cause = f"unknown key {path}" if details["loc"][-1] == "[key]" else f"{path} cannot be {_shown(value)}"
        return Problem(path, cause, did_you_mean(value, options))
    if kind == "value_error":
        cause, _, fix = str(context["error"]).rpartition("; ")
        return Problem(path, f"{path}: {cause}" if path else cause, fix)
    shape = _SHAPES.get(kind.partition("_")[0])
    if shape and kind.endswith(("_type", "_parsing", "_float")):
        wanted, _, fix = shape.partition("; ")
        is_list = isinstance(value, list) and not kind.startswith(("dict", "model"))
        return Problem(path, f"{path} is {_shown(value)}, not {wanted}", fix, is_list=is_list)
    fix = details["msg"].replace("Input", "it").replace("String", "it")
    return Problem(path, f"{path} cannot be {_shown(value)}", fix)


def _place_for(model: type[BaseModel], location: Key, more_names: Callable[[Key], Iterable[str]]) -> str:
    """The fix for an unknown key, which may be misspelt, at the wrong depth, or for another `type`."""
    name = str(location[-1])
    section, models = _follow(model, location[:-1])
    names = [field.alias or name for model in models for name, field in model.model_fields.items()]
    names += more_names(section)
    fix = did_you_mean(name, names)
    if difflib.get_close_matches(name, names, cutoff=0.8) or any(known.startswith(name) for known in names):
        return fix
    homes = [home for home in dict.fromkeys(_keys(model)) if home[-1] == name]
    if (*section, name) in homes:
        return "remove it: it belongs to another type"
    if shallowest := [dotted(home) for home in homes if len(home) == min(map(len, homes))]:
        return f"did you mean {' or '.join(shallowest)}?"
    if name.isupper() and "env" in names:
        return "indent variables beneath env"
    if "args" in names and "-" in name and not nearest(name, names):
        return "indent flags beneath args"
    return fix


def _keys(model: type[BaseModel], section: Key = ()) -> Iterator[Key]:
    """Every key that the model knows, outside lists."""
    for name, field in model.model_fields.items():
        places = [(*section, name)]
        yield from places
        origin = get_origin(field.annotation)
        if origin is tuple:
            continue
        if origin is dict:
            places = [(*section, name, key) for key in get_args(get_args(field.annotation)[0])]
            yield from places
        for inner in models_in(field.annotation):
            for place in places:
                yield from _keys(inner, place)


def _shown(value: Any) -> str:
    """A value for a message: never the inside of a mapping, a list or an assignment, which could hold a secret."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return re.sub(r"(?<=[A-Za-z])[=:].*", "...'", repr(value)[:60])

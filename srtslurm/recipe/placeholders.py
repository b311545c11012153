"""A grid's `{name}` placeholders: where they are, and filling them in."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from srtslurm.fields import as_text
from srtslurm.recipe.document import PLACEHOLDER, Key, entries
from srtslurm.recipe.scalars import Spelt, meaning, read


class Stray(NamedTuple):
    """A placeholder that nothing fills."""

    key: Key
    name: str
    form: str  # whole (it is the value), part (of a value), or key


def slots(data: Any, names: dict[str, Any], key: Key = ()) -> Iterator[tuple[Key, str]]:
    """The texts that hold a parameter's placeholder."""
    if isinstance(data, dict) and len(data) == 1 and next(iter(data)) in names and None in data.values():
        yield key, f"{{{next(iter(data))}}}"  # an unquoted {name}, which YAML reads as a mapping
    elif isinstance(data, dict):
        for name, value in data.items():
            yield from slots(value, names, (*key, name))
    elif isinstance(data, list):
        # Last item first, so that deleting one does not move those still to be filled.
        for index in reversed(range(len(data))):
            yield from slots(data[index], names, (*key, index))
    elif isinstance(data, str) and any(name in names for name in PLACEHOLDER.findall(data)):
        yield key, data


def fill(text: str, parameters: dict[str, Any], key: Key) -> Any:
    """The value at a key. A placeholder that is the whole text is as if its value had been typed there."""
    if (whole := PLACEHOLDER.fullmatch(text)) and whole[1] in parameters:
        return _as_typed_at(parameters[whole[1]], key)

    def spell(match: re.Match[str]) -> str:
        value = parameters.get(match[1], match[0])
        if isinstance(value, list):
            return ",".join(map(as_text, value))
        return as_text(_as_typed_at(value, ()) if isinstance(value, dict) else value)

    return PLACEHOLDER.sub(spell, text)


def as_label(name: str, value: Any, places: list[tuple[Key, str]]) -> Any:
    """A parameter's value as names and rows show it: as typed if any of its places has it so."""
    if not isinstance(value, Spelt):
        return _as_typed_at(value, ())
    placeholder = f"{{{name}}}"
    if any(isinstance(fill(text, {name: value}, key), str) for key, text in places if placeholder in text):
        return str(value)
    return meaning(value)


def _as_typed_at(value: Any, key: Key) -> Any:
    if isinstance(value, Spelt):
        return read(str(value), key)
    if isinstance(value, list):
        return [_as_typed_at(item, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _as_typed_at(item, (*key, name)) for name, item in value.items()}
    return value


def strays(data: Any, names: dict[str, Any], key: Key = ()) -> Iterator[Stray]:
    for name, value in entries(data):
        if isinstance(name, str) and "{" in name:
            yield from (Stray((*key, name), found, "key") for found in PLACEHOLDER.findall(name))
        if isinstance(value, dict | list):
            yield from strays(value, names, (*key, name))
        elif isinstance(value, str) and "{" in value:
            for match in PLACEHOLDER.finditer(value):
                if match[1] not in names:
                    yield Stray((*key, name), match[1], "whole" if match[0] == value else "part")

"""Writes whole recipes as one file: what they share in `base`, and the rest in zip groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from srtslurm.recipe.document import Dumper, Key

_ABSENT = object()


def zip_sweep(groups: Mapping[str, Sequence[dict[str, Any]]]) -> dict[str, Any]:
    """The file whose group NAME expands to these recipes of schema 2, but for their names."""
    flat = {name: [_flatten(recipe) for recipe in recipes] for name, recipes in groups.items()}
    everyone = [recipe for recipes in flat.values() for recipe in recipes]
    # A group needs a list to be one, and these two are what a reader looks for there.
    own = [("topology",), ("benchmark", "concurrencies")]
    shared = {
        key: value
        for key, value in everyone[0].items()
        if key not in own and all(recipe.get(key, _ABSENT) == value for recipe in everyone)
    }
    sweep = {"schema": 2, "base": _nest({key: value for key, value in shared.items() if key != ("schema",)})}
    for name, recipes in flat.items():
        keys = dict.fromkeys([*own, *(key for recipe in recipes for key in recipe if key not in shared)])
        zipped = {key: _zipped([recipe.get(key) for recipe in recipes], key in own) for key in keys}
        sweep[f"zip_override_{name}"] = _nest(zipped)
    return sweep


def to_yaml(sweep: dict[str, Any], comments: Sequence[str]) -> str:
    parts = ["".join(f"# {line}\n" for line in comments)]
    for name, section in sweep.items():
        parts.append(yaml.dump({name: section}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120))
    return "\n".join(parts)


class _Dumper(Dumper):
    """Writes a list of plain values on one line."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        on_one_line = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=on_one_line)


_Dumper.add_representer(list, _Dumper.represent_list)


def _zipped(values: list[Any], always_list: bool) -> Any:
    if always_list or any(value != values[0] for value in values):
        return values
    return [values[0]] if isinstance(values[0], list) else values[0]


def _flatten(data: dict[str, Any], section: Key = ()) -> dict[Key, Any]:
    flat: dict[Key, Any] = {}
    for name, value in data.items():
        if value and isinstance(value, dict):
            flat |= _flatten(value, (*section, name))
        else:
            flat[(*section, name)] = value
    return flat


def _nest(flat: dict[Key, Any]) -> dict[Any, Any]:
    nested: dict[Any, Any] = {}
    for key, value in flat.items():
        section = nested
        for name in key[:-1]:
            section = section.setdefault(name, {})
        section.setdefault(key[-1], value)
    return nested

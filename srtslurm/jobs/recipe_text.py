"""Resolved recipes as YAML. A sweep's points share nearly all their lines, so each is worked out once."""

import textwrap
from typing import Any

import yaml

_MOST_REMEMBERED = 4096


class RecipeWriter:
    def __init__(self) -> None:
        self._known: dict[tuple[int, str, str], str] = {}

    def text(self, recipe: dict[str, Any]) -> str:
        if len(self._known) > _MOST_REMEMBERED:
            self._known.clear()
        return self._entries(recipe, 0)

    def _entries(self, mapping: dict[str, Any], depth: int) -> str:
        return "".join([self._entry(key, value, depth) for key, value in mapping.items()])

    def _entry(self, key: str, value: Any, depth: int) -> str:
        known_as = (depth, key, repr(value))  # 1, 1.0 and true are equal as values
        if known_as not in self._known:
            self._known[known_as] = self._written(key, value, depth)
        return self._known[known_as]

    def _written(self, key: str, value: Any, depth: int) -> str:
        if isinstance(value, dict) and value:
            heading = self._entry(key, {}, depth)
            if heading.count("\n") == 1:  # a very long key takes a form of its own
                return heading.removesuffix(" {}\n") + "\n" + self._entries(value, depth + 1)
        text = yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        return textwrap.indent(text.removesuffix("...\n"), "  " * depth)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # entries are written apart, and their anchors would clash

"""Resolved recipes as YAML. A sweep's points share nearly all their lines, so each line is worked out once."""

import textwrap
from collections.abc import Iterator
from typing import Any

import yaml


class RecipeWriter:
    def __init__(self) -> None:
        self._known: dict[tuple[int, str], str] = {}

    def text(self, recipe: dict[str, Any]) -> str:
        return "".join(self._entries(recipe, 0))

    def _entries(self, mapping: dict[str, Any], depth: int) -> Iterator[str]:
        for key, value in mapping.items():
            heading = self._entry(key, {}, depth) if isinstance(value, dict) and value else ""
            if heading.count("\n") == 1:  # a very long key takes a form of its own
                yield heading.removesuffix(" {}\n") + "\n"
                yield from self._entries(value, depth + 1)
            else:
                yield self._entry(key, value, depth)

    def _entry(self, key: str, value: Any, depth: int) -> str:
        known_as = (depth, repr((key, value)))
        if known_as not in self._known:
            text = yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
            self._known[known_as] = textwrap.indent(text.removesuffix("...\n"), "  " * depth)
        return self._known[known_as]


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # entries are written apart, and their anchors would clash

"""Resolved recipes as YAML. A sweep's points share nearly all their lines, so each is worked out once."""

import re
import textwrap
from typing import Any

import yaml

_MOST_REMEMBERED = 4096
_NUMBERED_NAME = re.compile(r"[A-Za-z][\w.-]*\d", re.ASCII)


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
        is_section = isinstance(value, dict) and bool(value)
        if is_section or _needs_no_quotes(value):
            heading = self._entry(key, {}, depth).removesuffix(" {}\n")
            if "\n" not in heading:  # a very long key takes a form of its own
                return f"{heading}\n{self._entries(value, depth + 1)}" if is_section else f"{heading} {value}\n"
        text = yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        return textwrap.indent(text.removesuffix("...\n"), "  " * depth)


def _needs_no_quotes(value: Any) -> bool:
    """Whether it is a whole number or a numbered name, which is what differs between most points."""
    return type(value) is int or (isinstance(value, str) and bool(_NUMBERED_NAME.fullmatch(value)))


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # entries are written apart, and their anchors would clash

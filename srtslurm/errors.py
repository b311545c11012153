"""Expected failures. The command line prints these without a traceback; anything else is a bug and keeps its own."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable
from dataclasses import dataclass


class UserError(Exception):
    """Something the user can put right. The message says where, what, and how to fix it."""


@dataclass(frozen=True)
class Problem:
    """Something about a recipe, found by code that does not know which file or line it came from."""

    key: str  # dotted path in schema 2
    cause: str
    fix: str
    level: str = "error"  # or warning, note, or unfit: an error that a grid sweep may skip
    is_list: bool = False  # a list stands where one value belongs, as if to try each


class RecipeError(UserError):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(f"{problem.key}: {problem.cause}; {problem.fix}" for problem in problems))
        self.problems = problems


def nearest(word: object, known: Iterable[str]) -> str | None:
    """The known name that a misspelt one is most like, if it is like any."""
    names = sorted(known)
    typed = str(word).lower()
    near = difflib.get_close_matches(typed, names)
    if len(typed) > 2:
        near += [name for name in names if name.startswith(typed) or typed.startswith(name)]
    near.sort(key=lambda name: name[:3] != typed[:3])  # people seldom get the start wrong
    return near[0] if near else None


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest known one, or else all of them."""
    names = sorted(known)
    if meant := nearest(word, names):
        return f"did you mean {meant}?"
    return f"use one of: {', '.join(names)}"


def why_unreadable(error: Exception) -> str:
    """In words, what an error from reading a file of JSON and using its values says about that file."""
    if isinstance(error, json.JSONDecodeError):
        return f"cut short or not JSON (line {error.lineno}, column {error.colno})"
    if isinstance(error, UnicodeDecodeError):
        return "not text, or not saved as UTF-8"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, ValueError):
        return str(error)
    if isinstance(error, KeyError):
        return f"it has no {error}"
    if isinstance(error, (TypeError, AttributeError)):
        return "a value is of the wrong kind, such as text or null where a number belongs"
    return f"not in the expected form ({error})"

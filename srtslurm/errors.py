"""Expected failures. The command line prints these without a traceback; anything else is a bug and keeps its own."""

from __future__ import annotations

import difflib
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


class RecipeError(UserError):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(f"{problem.key}: {problem.cause}; {problem.fix}" for problem in problems))
        self.problems = problems


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest known one, or else all of them."""
    names = sorted(known)
    typed = str(word).lower()
    near = difflib.get_close_matches(typed, names)
    near += [name for name in names if len(typed) > 2 and (name.startswith(typed) or typed.startswith(name))]
    near.sort(key=lambda name: name[:3] != typed[:3])  # people seldom get the start wrong
    return f"did you mean {near[0]}?" if near else f"use one of: {', '.join(names)}"

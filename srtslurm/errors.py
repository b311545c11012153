"""Expected failures. The command line prints these without a traceback; anything else is a bug and keeps its own."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message says where, what, and how to fix it."""


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest known one, or else all of them."""
    names = sorted(known)
    near = difflib.get_close_matches(str(word), names, n=1)
    return f"did you mean {near[0]}?" if near else f"use one of: {', '.join(names)}"

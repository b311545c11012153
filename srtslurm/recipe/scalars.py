"""What a YAML scalar means, when it must keep its spelling, and the slips that typing and pasting leave in it."""

import functools
import re
from typing import Any, NamedTuple

import yaml

from srtslurm.text import as_text, is_one_number

Key = tuple[str | int, ...]

# YAML would turn `off` into false and `1.10` into 1.1. Under and at these keys a value is the text as typed.
_TEXT_KEYS = frozenset(
    {
        *("env", "environment", "frameworks", "sbatch_directives", "srun_options", "containers", "model_paths"),
        *("version", "pypi", "wheel", "hash", "rev", "sha", "revision", "container", "account", "command", "fabric"),
        *("commands", "teardown", "partition", "precision"),
    }
)
# A number at one of these is a label, so 1.10 and 007 must not be respelt.
_LABEL = re.compile(r"(^|[-_.])(name|path|dir|file|version|revision|tag|id|image|model|script|type|prefix|repo)$")
_SWITCH = re.compile(r"(^|[-_])(enabled?|disabled?|no|use|skip|trust|allow|enforce|force|is)([-_]|$)")
_SWITCH_WORDS = ("yes", "no", "on", "off")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_LONG_DASH = re.compile(r"(^|\s)-?[\u2013\u2014]-?[A-Za-z]|^[\u2013\u2212]\d")

_RESOLVER = yaml.resolver.Resolver()
_CONSTRUCTOR = yaml.constructor.SafeConstructor()


class Slip(NamedTuple):
    cause: str
    fix: str
    level: str = "error"


class Spelt(str):
    """A grid's value that YAML would respell, such as 0.10. Where it is put decides if it is text or what it means."""

    __slots__ = ()


@functools.lru_cache(maxsize=4096)
def meaning(text: str) -> Any:
    """An unquoted scalar by YAML 1.1, less its surprises: 4:00:00 and dates stay text, and 010 is ten."""
    if ":" in text or len(text) > 100:
        return text
    tag = _RESOLVER.resolve(yaml.ScalarNode, text, (True, False))
    if not tag.endswith(("null", "bool", "int", "float")):
        return text
    if text.isdecimal():
        return int(text)
    try:
        return _CONSTRUCTOR.yaml_constructors[tag](_CONSTRUCTOR, yaml.ScalarNode(tag, text))
    except ValueError:
        return text


def read(text: str, key: Key) -> Any:
    """The value of an unquoted scalar at a key."""
    value = meaning(text)
    if value is None or isinstance(value, str):
        return value
    is_respelt = text != as_text(value)
    if _is_in_grid(key):
        return Spelt(text) if is_respelt else value
    if is_text(key):
        return text
    if is_respelt and not isinstance(value, bool) and _LABEL.search(_name(key)):
        return text
    return value


@functools.lru_cache(maxsize=4096)
def holds_text(name: str) -> bool:
    return name in _TEXT_KEYS or name.endswith(("_environment", "extra_args", "nsys_args"))


def is_text(key: Key) -> bool:
    """Whether the value at a key goes to a program as text: a variable, an option of Slurm, a word of a command."""
    if key and isinstance(key[-1], int) and _name(key) == "args":
        return True
    return any(isinstance(name, str) and holds_text(name) for name in key)


def _name(key: Key) -> str:
    """The last name in a key, past the indices of lists."""
    return next((name for name in reversed(key) if isinstance(name, str)), "")


def _is_in_grid(key: Key) -> bool:
    if key[:1] == ("sweep",):
        return True
    return key[1:2] == ("sweep",) and (key[0] == "base" or "override_" in str(key[0]))


def switch_slip(text: str, key: Key) -> Slip | None:
    """YAML reads `off` as false, which would drop a flag that takes the word."""
    if text.lower() not in _SWITCH_WORDS or not isinstance(read(text, key), bool) or _SWITCH.search(_name(key)):
        return None
    if not any(str(name).endswith(("args", "_config")) for name in key[:-1]):
        return None
    switch = str(meaning(text)).lower()
    return Slip(f"{_name(key)}: {text} could be a switch or a word", f'write {switch}, or "{text}" in quotes')


def pasted_slip(text: str, is_quoted: bool) -> Slip | None:
    """What word processors and web pages put in place of plain characters."""
    if not is_quoted and text[0] in _CURLY_QUOTES:
        return Slip("curly quotes, as pasted text has, would be part of the value", "retype them as straight ones")
    if _INVISIBLE.search(text):
        return Slip("the text holds an invisible character, as pasted text may", "retype the line")
    if "\xa0" in text:
        return Slip("the text holds a no-break space, as pasted text may", "retype the line")
    if _LONG_DASH.search(text):
        return Slip("a long dash stands where a flag or a number has hyphens", "retype it", "warning")
    if "\u201c" in text or "\u201d" in text:
        return Slip("neither a shell nor JSON takes curly quotes for quotes", "retype them as straight ones", "warning")
    return None


def comma_slip(first: str, second: str) -> Slip | None:
    """Two items of a list with only a comma between them may be one number, as in [1,024]."""
    if not is_one_number(first, second):
        return None
    return Slip(f"{first},{second} could be one number or two", f"write {first}{second}, or {first}, {int(second)}")

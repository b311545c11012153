"""An engine's flags: what they are called, how they are read, and how they are written on a command line."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags, as_text

Names = tuple[str, ...]

_MOST_DIGITS = 9
_NEGATIONS = ("no-", "disable-")


@dataclass(frozen=True)
class FlagNames:
    """Every name that one engine has for each setting that plans and figures depend on, the usual one first.

    A long flag is written without its dashes, and a short one with its dash: ("tensor-parallel-size", "-tp").
    """

    model: Names = ()
    tp: Names = ()
    pp: Names = ()
    dp: Names = ()
    ep: Names = ()
    cp: Names = ()  # context parallelism, where it takes GPUs of its own
    attention_dp: Names = ()  # data-parallel ranks within the tensor-parallel group
    dp_attention: Names = ()  # a switch: `dp` counts such ranks
    expert_parallel: Names = ()  # a switch
    max_batch: Names = ()
    graph_max: Names = ()
    graph_sizes: Names = ()
    no_graphs: Names = ()  # a switch
    context: Names = ()
    memory: Names = ()  # the share of a GPU's memory to use
    chunk: Names = ()  # tokens in one prefill step
    stream_interval: Names = ()
    kv_tokens: Names = ()
    kv_blocks: Names = ()
    block_size: Names = ()
    spec_config: Names = ()  # a mapping that holds the next three
    spec_method: Names = ()
    spec_model: Names = ()
    spec_tokens: Names = ()
    config_file: Names = ()  # further settings, which planning cannot see
    # Flags with meanings of their own, which would otherwise pass for abbreviations of those above.
    unrelated: Names = ()

    @cached_property
    def _settings(self) -> dict[str, Names]:
        """Each name, to all the names of its setting."""
        groups = [getattr(self, field.name) for field in fields(self) if field.name != "unrelated"]
        return {name: group for group in groups for name in group}

    @cached_property
    def _prefixes(self) -> dict[str, set[Names]]:
        prefixes: dict[str, set[Names]] = {}
        for name, group in self._settings.items():
            for length in range(2, len(name)):
                prefixes.setdefault(name[:length], set()).add(group)
        return prefixes

    def resolve(self, name: str) -> str | None:
        """The listed name that a flag stands for. Python's argparse takes any abbreviation that is not ambiguous."""
        if name in self._settings:
            return name
        groups = self._prefixes.get(name, set())
        if len(groups) != 1 or name in self.unrelated:
            return None  # the engine either refuses it, or means something else by it
        (group,) = groups
        return next(full for full in group if full.startswith(name))

    def spellings(self, name: str) -> Names:
        return self._settings[name]

    @property
    def parallelism(self) -> Names:
        return (*self.tp, *self.pp, *self.dp, *self.ep, *self.cp, *self.attention_dp)

    @property
    def tuned(self) -> dict[str, str]:
        """The usual name of each setting that people tune, by what it means. Each takes one value."""
        settings = {
            "tp": self.tp,
            "batch": self.max_batch,
            "context": self.context,
            "memory": self.memory,
            "chunk": self.chunk,
        }
        return {meaning: names[0] for meaning, names in settings.items() if names}


def kebab(args: Flags) -> Flags:
    """Respells flag names with no dashes in front, and dashes inside. What follows a dot is a field, and is kept."""
    return {_kebab(name): value for name, value in args.items()}


def _kebab(name: str) -> str:
    if "_" not in name and not name.startswith("--"):
        return name
    head, dot, field = name.removeprefix("--").partition(".")
    return head.replace("_", "-") + dot + field


def flags(args: Flags, skip: Collection[str] = ()) -> list[str]:
    """Writes settings as arguments: true is a bare flag, false and null nothing, a list several values, a map JSON."""
    words: list[str] = []
    for name, value in sorted(args.items()):
        if value is False or value is None or name in skip:
            continue
        words.append(name if name.startswith("-") else f"--{name}")
        if isinstance(value, list):
            words += map(as_text, value)
        elif value is not True:
            words.append(as_text(value))
    return words


def number(args: Flags, *names: str) -> int | None:
    """Reads a whole-number setting that goes by any of these names. Zero and less leave it to the engine."""
    found_name = ""
    found = 0
    for name in names:
        value = args.get(name)
        if value is None:
            continue
        if type(value) is not int and not str(value).removeprefix("-").isdecimal():
            shown = "a list" if isinstance(value, list) else repr(as_text(value))
            raise RecipeError(Problem(name, f"{name} is {shown}, not a whole number", "write one"))
        if len(str(value).removeprefix("-")) > _MOST_DIGITS:
            raise RecipeError(Problem(name, f"{name} is over the limit of 999,999,999", "check it"))
        if found_name and int(value) != found:
            raise RecipeError(Problem(name, f"{found_name} and {name} are one setting, with two values", "keep one"))
        found_name = name
        found = int(value)
    return found if found > 0 else None


def switch(args: Flags, *names: str) -> bool:
    """Reads a switch that goes by any of these names, of which some may be its negations."""
    on = False
    for name in sorted(args.keys() & names):  # as they stand on the command line, where the last one wins
        if args[name]:
            on = names[0].startswith(_NEGATIONS) or not name.startswith(_NEGATIONS)
    return on


def first(args: Flags, *names: str) -> object:
    """The value of a setting that goes by any of these names, or None."""
    return next((args[name] for name in names if args.get(name) is not None), None)


def mapping(args: Flags, names: Names) -> dict[str, Any]:
    """Reads a flag that takes a mapping: given as one, as JSON text, or field by field as `name.field`."""
    found: dict[str, Any] = {}
    for key, value in args.items():
        if not key.startswith(names):
            continue
        name, dot, field = key.partition(".")
        if name not in names:
            continue
        if dot:
            found[field] = value
            continue
        try:
            whole = json.loads(value) if value and isinstance(value, str) else value
        except ValueError as error:
            problem = Problem(name, f"{name} is not valid JSON ({error})", "check its quotes and braces")
            raise RecipeError(problem) from None
        if isinstance(whole, dict):
            found = whole | found
    return found


def sets_mapping(name: str, names: Names) -> bool:
    """Whether a key of `args` gives the mapping that has these names, or one of its fields."""
    return name.removeprefix("--").partition(".")[0].replace("_", "-") in names


def parse_words(words: Sequence[str]) -> list[tuple[str, object]]:
    """Splits command-line arguments into flags and their values, as `args` would hold them."""
    parsed: list[tuple[str, list[str]]] = []
    for word in words:
        if _is_flag(word):
            name, equals, value = word.partition("=")
            parsed.append((_kebab(name), [value] if equals else []))
        elif parsed:
            parsed[-1][1].append(word)
    return [(name, _value(values)) for name, values in parsed]


def as_parsed(names: FlagNames, args: Flags, extra_args: Sequence[str]) -> Flags:
    """The settings that an argparse parser finds in `args` followed by `extra_args`, with no name abbreviated."""
    parsed: Flags = {}
    for name, value in args.items():
        _refuse_hidden_flags(names, name, value)
        full = _unabbreviated(names, name)
        if full != name and as_text(parsed.get(full, args.get(full, value))) != as_text(value):
            raise RecipeError(Problem(name, f"{name} and {full} are one setting, with two values", "keep one"))
        parsed[full] = value
    for name, value in parse_words(extra_args):
        full = _unabbreviated(names, name)
        if names.resolve(full):
            for spelling in names.spellings(full):
                parsed.pop(spelling, None)
        parsed[full] = value
    return parsed


def without(names: FlagNames, args: Flags, *settings: Names) -> Flags:
    """Drops these settings from a role's `args`, however they are spelt."""
    dropped = {name for setting in settings for name in setting}
    return {name: value for name, value in args.items() if names.resolve(_kebab(name)) not in dropped}


def _unabbreviated(names: FlagNames, name: str) -> str:
    head, dot, field = name.partition(".")
    return (names.resolve(head) or head) + dot + field


def _refuse_hidden_flags(names: FlagNames, name: str, value: object) -> None:
    if "=" in name and names.resolve(name.partition("=")[0]):
        raise RecipeError(
            Problem(name, f"{name.partition('=')[0]} is run together with its value", "write flag: value")
        )
    if not isinstance(value, str | list):
        return
    values = value if isinstance(value, list) else [value]
    words = [word for word in values if isinstance(word, str) and word.startswith("-")]
    for hidden, _ in parse_words(words):
        if names.resolve(hidden):
            raise RecipeError(Problem(name, f"the value of {name} holds the flag {hidden}", "give that its own key"))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _value(words: list[str]) -> object:
    if not words:
        return True
    return words[0] if len(words) == 1 else words

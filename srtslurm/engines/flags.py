"""An engine's flags: what they are called, how they are read, and how they are written on a command line."""

from collections.abc import Collection
from dataclasses import dataclass

from srtslurm.errors import Problem, RecipeError
from srtslurm.fields import Flags, as_text

Names = tuple[str, ...]


@dataclass(frozen=True)
class FlagNames:
    """What one engine calls each setting that plans and figures depend on. The usual spelling comes first."""

    tp: Names = ()
    pp: Names = ()
    dp: Names = ()
    ep: Names = ()
    cp: Names = ()  # context parallelism, where it takes GPUs of its own
    max_batch: Names = ()
    graph_max: Names = ()
    context: Names = ()
    memory: Names = ()  # the share of a GPU's memory to use
    chunk: Names = ()  # tokens in one prefill step
    stream_interval: Names = ()
    config_file: Names = ()  # a file of further settings

    @property
    def parallelism(self) -> Names:
        return (*self.tp, *self.pp, *self.dp, *self.ep, *self.cp)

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
    named = {}
    for name, value in args.items():
        if "_" in name or name.startswith("-"):
            head, dot, field = name.removeprefix("--").partition(".")
            name = head.replace("_", "-") + dot + field
        named[name] = value
    return named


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
        if found_name and int(value) != found:
            raise RecipeError(Problem(name, f"{found_name} and {name} are one setting, with two values", "keep one"))
        found_name = name
        found = int(value)
    return found if found > 0 else None

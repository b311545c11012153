"""Reads YAML into plain data, keeping the line of every key."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, MappingStartEvent, ScalarEvent

from srtslurm.recipe.findings import Finding, InvalidRecipeError, refusal
from srtslurm.rundir import tokens

MAX_BYTES = 2_000_000
MAX_VALUES = 500_000  # with aliases expanded
MAX_DEPTH = 40

Key = tuple[str | int, ...]
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")

# YAML would turn `off` into false and `1.10` into 1.1. Under and at these keys a value is the text as typed.
_TEXT_MAPS = ("env", "environment", "frameworks", "sbatch_directives", "srun_options", "containers", "model_paths")
_TEXT_KEYS = frozenset(
    {"version", "pypi", "wheel", "hash", "rev", "sha", "revision", "container", "account", "command"}
)
# By the parser's words: what to do, and whether the mistake is where the construct began rather than where it failed.
_SYNTAX = {
    "tab character": ("indent with spaces, not tabs", False),
    "cannot start any token": ("indent with spaces, not tabs, and quote text that starts with @, ` or %", False),
    "expected ':'": ("write `key: value`, with a space after the colon", True),
    "expected ',' or": ("close the bracket, and quote text that starts with one", True),
    "quoted scalar": ("close the quote, or use single quotes around backslashes", True),
    "mapping values": ("check the indentation of this line and the one above, and quote text that holds `: `", False),
    "": ("line it up with the other keys of its section, and quote text that starts with a brace", False),
}
_RESOLVER, _CONSTRUCTOR = yaml.resolver.Resolver(), yaml.constructor.SafeConstructor()


@dataclass
class Document:
    file: str
    data: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    repeats: list[tuple[Key, int, int]] = field(default_factory=list)  # a key given twice, and its two lines
    shared: set[Key] = field(default_factory=set)  # top-level keys that hold an anchor in use
    has_placeholders: bool = False
    is_file: bool = True  # or else it was made from Python values, and its lines mean nothing to the user

    def warnings(self) -> Iterator[Finding]:
        for key, first, last in self.repeats:
            if self.is_file:
                cause = f"{key[-1]} is given twice, on lines {first} and {last}, and the last wins"
                yield Finding("warning", f"{self.file}:{last}", f"{cause}; remove one")
            else:
                yield Finding("warning", self.where(key), f"{key[-1]} is spelt in two ways; remove one")

    def nearest(self, key: Key) -> Key:
        """As much of the key as the file has."""
        while key and key not in self.lines:
            key = key[:-1]
        return key

    def line(self, key: Key) -> int:
        return self.lines.get(self.nearest(key), 1)

    def where(self, key: Key = ()) -> str:
        if self.is_file:
            return f"{self.file}:{self.line(key)}"
        return self.file + "".join(f"[{name!r}]" for name in self.nearest(key))


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def undotted(path: str) -> Key:
    return tuple(int(name) if name.isdecimal() else name for name in path.split("."))


def entries(container: dict[str, Any] | list[Any] | tuple[Any, ...]) -> Iterable[tuple[str | int, Any]]:
    """A mapping's values by name, or a list's by index."""
    return container.items() if isinstance(container, dict) else enumerate(container)


def read(file: str) -> Document:
    try:
        with Path(file).open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise refusal(file, str(error.strerror), "give the path of a YAML file") from None
    if len(raw) > MAX_BYTES:
        raise refusal(file, f"the file is over the limit of {MAX_BYTES:,} bytes", "split it")
    document = parse(raw, file)
    if not isinstance(document.data, dict | None):
        raise refusal(f"{file}:1", "the file is not a mapping", "write `key: value` lines")
    return document


def from_python(value: Any, name: str) -> Document:
    """Python values are written as YAML and read back, so that they meet the same rules and limits as a file."""
    plain = _PlainCopier(name).copy(value, ())
    try:
        text = yaml.dump(plain, Dumper=yaml.CSafeDumper, sort_keys=False)
    except UnicodeError:
        raise refusal(name, "a value is not valid Unicode", "change it") from None
    return _build(text, Document(name, is_file=False))


class _PlainCopier:
    """Copies Python values into those that YAML has: paths become text, and tuples, ranges and arrays lists."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0

    def copy(self, value: Any, key: Key) -> Any:
        self.count += 1
        if len(key) > MAX_DEPTH or self.count > MAX_VALUES:
            cause = f"it is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values"
            raise refusal(self.name, cause, "make it smaller")
        if hasattr(value, "tolist"):  # numpy's and pandas' numbers and arrays
            value = value.tolist()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, str):
            return str.__str__(value)  # the text of a member of an enumeration, and not its name
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, Mapping):
            return {str(name): self.copy(item, (*key, str(name))) for name, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [self.copy(item, (*key, index)) for index, item in enumerate(value)]
        cause = f"{dotted(key) or 'the value'} is a {type(value).__name__}"
        raise refusal(self.name, cause, "give text, a number, a list or a dict")


def parse(raw: bytes | str, file: str) -> Document:
    return _build(raw, Document(file))


def _build(raw: bytes | str, document: Document) -> Document:
    file = document.file
    builder = _Builder(document)
    try:
        return builder.build(iter(yaml.CSafeLoader(raw).get_event, None))
    except yaml.MarkedYAMLError as error:
        cause = " ".join(filter(None, [error.problem, error.context]))
        fix, at_start = next(advice for words, advice in _SYNTAX.items() if words in cause)
        mark = error.context_mark if at_start else error.problem_mark
        if "\xa0" in (raw if isinstance(raw, str) else raw.decode(errors="ignore")):
            fix += "; or retype the file's no-break spaces, which come with pasted text"
        raise refusal(f"{file}:{mark.line + 1 if mark else 1}", f"not valid YAML: {cause}", fix) from None
    except yaml.reader.ReaderError as error:
        line = str(raw[: error.position]).count("\\n") + 1
        raise refusal(f"{file}:{line}", error.reason, "save the file as plain UTF-8 text") from None


@functools.lru_cache(maxsize=4096)
def _scalar(text: str) -> Any:
    """YAML 1.1, less its surprises: 4:00:00 and dates stay text, and 010 is ten."""
    tag = _RESOLVER.resolve(yaml.ScalarNode, text, (True, False))
    if ":" in text or len(text) > 100 or not tag.endswith(("null", "bool", "int", "float")):
        return text
    if text.isdecimal():
        return int(text)
    try:
        return _CONSTRUCTOR.yaml_constructors[tag](_CONSTRUCTOR, yaml.ScalarNode(tag, text))
    except ValueError:
        return text


@functools.lru_cache(maxsize=4096)
def holds_text(name: str) -> bool:
    return name in _TEXT_KEYS or name in _TEXT_MAPS or name.endswith("_environment")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Builds from the parser's events, which is several times faster than its loader and lets limits act early."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.anchors: dict[str, Key] = {}

    def refuse(self, event: Any, cause: str, fix: str) -> InvalidRecipeError:
        if self.document.is_file:
            return refusal(f"{self.document.file}:{_line(event)}", cause, fix)
        return refusal(self.document.file, cause, fix)

    def build(self, source: Iterator[Any]) -> Document:
        events = self.expand_aliases(source)
        for event in events:
            if isinstance(event, ScalarEvent | CollectionStartEvent):
                value = self.value(event, events, (), False)
                if value is not None and self.document.data is not None:
                    raise self.refuse(event, "a second YAML document starts here", "keep one to a file")
                self.document.data = self.document.data if value is None else value
        return self.document

    def expand_aliases(self, source: Iterator[Any]) -> Iterator[Any]:
        seen: list[Any] = []
        starts: list[tuple[str | None, int]] = []
        spans: dict[str, slice] = {}
        for event in source:
            if isinstance(event, AliasEvent):
                if event.anchor not in spans:
                    raise self.refuse(event, f"*{event.anchor} has no anchor above it", "define it first, with &")
                replay = seen[spans[event.anchor]]
                seen += replay
                if len(seen) > MAX_VALUES:
                    raise self.refuse(event, f"aliases expand past the limit of {MAX_VALUES:,} values", "nest fewer")
                self.document.shared.add(self.anchors[event.anchor])
                yield from replay
                continue
            seen.append(event)
            if isinstance(event, ScalarEvent):
                if event.anchor:
                    spans[event.anchor] = slice(len(seen) - 1, len(seen))
            elif isinstance(event, CollectionStartEvent):
                starts.append((event.anchor, len(seen) - 1))
            elif isinstance(event, CollectionEndEvent):
                anchor, start = starts.pop()
                if anchor:
                    spans[anchor] = slice(start, len(seen))
            yield event

    def value(self, event: Any, events: Iterator[Any], key: Key, as_typed: bool) -> Any:
        if event.anchor:
            self.anchors.setdefault(event.anchor, key[:1])
        if isinstance(event, ScalarEvent):
            return self.scalar(event, as_typed)
        if len(key) > MAX_DEPTH:
            raise self.refuse(event, f"nesting is past the limit of {MAX_DEPTH} levels", "flatten it")
        if isinstance(event, MappingStartEvent):
            return self.mapping(events, key, as_typed)
        items: list[Any] = []
        while not isinstance(event := next(events), CollectionEndEvent):
            here = (*key, len(items))
            self.document.lines[here] = _line(event)
            items.append(self.value(event, events, here, as_typed))
        return items

    def scalar(self, event: Any, as_typed: bool) -> Any:
        text = event.value
        if "{" in text and PLACEHOLDER.search(text):
            self.document.has_placeholders = True
        if "\0" in text or ("<<" in text and tokens.PATTERN.search(text)):
            raise self.refuse(event, "a value holds a NUL or a reserved <<name:...>> token", "write it another way")
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null)", event.tag):
            raise self.refuse(event, f"the tag {event.tag} is not read", "quote the value")
        if event.tag.endswith("str") if event.tag else event.style:
            return text
        value = _scalar(text)
        return text if as_typed and value is not None else value

    def mapping(self, events: Iterator[Any], key: Key, as_typed: bool) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        lines: dict[str, int] = {}
        while not isinstance(event := next(events), CollectionEndEvent):
            if not isinstance(event, ScalarEvent):
                raise self.refuse(event, "a key is not plain text", "quote any value that starts with a brace")
            name, line = event.value, _line(event)
            if "\xa0" in name:
                raise self.refuse(event, "a key holds a no-break space, as pasted text may", "retype the line")
            if name == "<<":
                merged = self.value(next(events), events, key, as_typed)
                for source in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(source, dict):
                        raise self.refuse(event, "<< merges only mappings", "point the alias at one")
                    inherited = {**source, **inherited}
                continue
            here = (*key, name)
            plain = name if as_typed else name.replace("-", "_").lstrip("_")  # a flag has several spellings
            if plain in lines:
                self.document.repeats.append((here, lines[plain], line))
            lines[plain] = self.document.lines[here] = line
            self.document.has_placeholders |= "{" in name
            own[name] = self.value(next(events), events, here, as_typed or holds_text(name))
        return {**inherited, **own} if inherited else own

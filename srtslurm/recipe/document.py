"""Reads YAML into plain data, keeping the line of every key."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, MappingStartEvent, ScalarEvent

from srtslurm.recipe import scalars
from srtslurm.recipe.findings import Finding, InvalidRecipeError, refusal
from srtslurm.recipe.scalars import Key as Key
from srtslurm.recipe.scalars import Slip
from srtslurm.rundir import tokens

MAX_BYTES = 2_000_000
MAX_VALUES = 500_000  # with aliases expanded
MAX_CHARACTERS = 10_000_000  # likewise
MAX_DEPTH = 40

PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")

_FOREIGN_MARK = re.compile(r"[@$<]|\{\{")  # how the placeholders of other tools begin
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


@dataclass
class Document:
    file: str
    data: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    repeats: list[tuple[Key, int, int]] = field(default_factory=list)  # a key given twice, and its two lines
    slips: list[tuple[Key, Slip]] = field(default_factory=list)  # values that would not be what was meant
    shared: set[Key] = field(default_factory=set)  # top-level keys that hold an anchor in use
    # Without these, nothing need look for placeholders in each point.
    has_placeholders: bool = False
    has_foreign_marks: bool = False
    is_file: bool = True  # or else it was made from Python values or an edit, and its lines mean nothing to the user
    defaults: tuple["Document", ...] = ()  # those that were merged beneath it, strongest first

    def findings(self) -> Iterator[Finding]:
        """What was noticed while reading it."""
        for key, first, last in self.repeats:
            if self.is_file:
                cause = f"{key[-1]} is given twice, on lines {first} and {last}, and the last wins"
                yield Finding("warning", f"{self.file}:{last}", f"{cause}; remove one")
            else:
                yield Finding("warning", self.where(key), f"{key[-1]} is spelt in two ways; remove one")
        for key, slip in self.slips:
            yield Finding(slip.level, self.where(key), f"{slip.cause}; {slip.fix}")
        for beneath in self.defaults:
            yield from beneath.findings()

    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings() if finding.level == "error"]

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


def parse(raw: bytes | str, file: str, key: Key = ()) -> Document:
    """With `key`, the text is read as it would be at that key of a file."""
    return _build(raw, Document(file), key)


def from_python(value: Any, name: str, key: Key = ()) -> Document:
    """Python values are written as YAML and read back, so that they meet the same rules and limits as a file."""
    plain = _PlainCopier(name).copy(value, ())
    try:
        text = yaml.dump(plain, Dumper=yaml.CSafeDumper, sort_keys=False)
    except UnicodeError:
        raise refusal(name, "a value is not valid Unicode", "change it") from None
    return _build(text, Document(name, is_file=False), key)


def dump(data: Any) -> str:
    """YAML that reads back as the same data."""
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=120)


class Dumper(yaml.SafeDumper):
    """Writes values so that `parse` reads the same ones back, and no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_spelt(self, text: scalars.Spelt) -> yaml.ScalarNode:
        return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), str(text))


Dumper.add_representer(scalars.Spelt, Dumper.represent_spelt)


class _PlainCopier:
    """Copies Python values into those that YAML has: paths become text, and tuples, ranges and arrays lists."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.values = 0
        self.characters = 0

    def copy(self, value: Any, key: Key) -> Any:
        self.values += 1
        if len(key) > MAX_DEPTH or self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limits = f"{MAX_DEPTH} levels, {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise refusal(self.name, f"it is past the limit of {limits}", "make it smaller")
        if hasattr(value, "tolist"):  # numpy's and pandas' numbers and arrays
            value = value.tolist()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, str):
            self.characters += len(value)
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


def _build(raw: bytes | str, document: Document, key: Key) -> Document:
    try:
        return _Builder(document).build(iter(yaml.CSafeLoader(raw).get_event, None), key)
    except yaml.MarkedYAMLError as error:
        cause = " ".join(filter(None, [error.problem, error.context]))
        fix, at_start = next(advice for words, advice in _SYNTAX.items() if words in cause)
        mark = error.context_mark if at_start else error.problem_mark
        text = raw if isinstance(raw, str) else raw.decode(errors="ignore")
        if "\xa0" in text:
            fix += "; or retype the file's no-break spaces, which come with pasted text"
        if re.search("[\u2018\u201c\u201d]", text):
            fix += "; or retype the file's curly quotes as straight ones"
        line = mark.line + 1 if mark else 1
        raise refusal(f"{document.file}:{line}", f"not valid YAML: {cause}", fix) from None
    except yaml.reader.ReaderError as error:
        line = str(raw[: error.position]).count("\\n") + 1
        raise refusal(f"{document.file}:{line}", error.reason, "save the file as plain UTF-8 text") from None


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _only_a_comma_between(first: Any, second: Any) -> bool:
    if not (isinstance(first, ScalarEvent) and isinstance(second, ScalarEvent)):
        return False
    return bool(first.end_mark and second.start_mark and second.start_mark.index == first.end_mark.index + 1)


class _Builder:
    """Builds from the parser's events, which is several times faster than its loader and lets limits act early."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.anchors: dict[str, Key] = {}
        self.characters = 0

    def refuse(self, event: Any, cause: str, fix: str) -> InvalidRecipeError:
        if self.document.is_file:
            return refusal(f"{self.document.file}:{_line(event)}", cause, fix)
        return refusal(self.document.file, cause, fix)

    def note(self, key: Key, slip: Slip | None) -> None:
        if slip:
            self.document.slips.append((key, slip))

    def build(self, source: Iterator[Any], key: Key) -> Document:
        events = self.expand_aliases(source)
        for event in events:
            if not isinstance(event, ScalarEvent | CollectionStartEvent):
                continue
            value = self.value(event, events, key)
            if value is None:
                continue
            if self.document.data is not None:
                raise self.refuse(event, "a second YAML document starts here", "keep one to a file")
            self.document.data = value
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
                self.count_alias(event, len(seen), replay)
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

    def count_alias(self, alias: Any, values: int, replay: list[Any]) -> None:
        self.characters += sum(len(event.value) for event in replay if isinstance(event, ScalarEvent))
        if values > MAX_VALUES:
            raise self.refuse(alias, f"aliases expand past the limit of {MAX_VALUES:,} values", "nest fewer")
        if self.characters > MAX_CHARACTERS:
            raise self.refuse(alias, f"aliases expand past the limit of {MAX_CHARACTERS:,} characters", "use fewer")
        self.document.shared.add(self.anchors.get(alias.anchor, ()))

    def value(self, event: Any, events: Iterator[Any], key: Key) -> Any:
        if event.anchor:
            self.anchors.setdefault(event.anchor, key[:1])
        if isinstance(event, ScalarEvent):
            return self.scalar(event, key)
        if len(key) > MAX_DEPTH:
            raise self.refuse(event, f"nesting is past the limit of {MAX_DEPTH} levels", "flatten it")
        if isinstance(event, MappingStartEvent):
            return self.mapping(events, key)
        return self.sequence(events, key)

    def scalar(self, event: Any, key: Key) -> Any:
        text = event.value
        if "{" in text and PLACEHOLDER.search(text):
            self.document.has_placeholders = True
        if _FOREIGN_MARK.search(text):
            self.document.has_foreign_marks = True
        if "\0" in text or ("<<" in text and tokens.PATTERN.search(text)):
            raise self.refuse(event, "a value holds a NUL or a reserved <<name:...>> token", "write it another way")
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null)", event.tag):
            raise self.refuse(event, f"the tag {event.tag} is not read", "quote the value")
        is_quoted = event.tag.endswith("str") if event.tag else bool(event.style)
        if not text.isascii():
            self.note(key, scalars.pasted_slip(text, is_quoted))
        if is_quoted:
            return text
        if len(text) < 4:
            self.note(key, scalars.switch_slip(text, key))
        return scalars.read(text, key)

    def sequence(self, events: Iterator[Any], key: Key) -> list[Any]:
        items: list[Any] = []
        previous: Any = None
        while not isinstance(event := next(events), CollectionEndEvent):
            here = (*key, len(items))
            self.document.lines[here] = _line(event)
            items.append(self.value(event, events, here))
            if _only_a_comma_between(previous, event) and not event.style:
                self.note(here, scalars.comma_slip(previous.value, event.value))
            previous = event
        return items

    def mapping(self, events: Iterator[Any], key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        lines: dict[str, int] = {}
        holds_variables = scalars.is_text(key)
        while not isinstance(event := next(events), CollectionEndEvent):
            if not isinstance(event, ScalarEvent):
                raise self.refuse(event, "a key is not plain text", "quote any value that starts with a brace")
            name = event.value
            if name == "<<":
                inherited = self.merged(event, events, key) | inherited
                continue
            here = (*key, name)
            plain = name if holds_variables else name.replace("-", "_").lstrip("_")  # a flag has several spellings
            if plain in lines:
                self.document.repeats.append((here, lines[plain], _line(event)))
            lines[plain] = self.document.lines[here] = _line(event)
            own[name] = self.value(next(events), events, here)
            if not (name.isascii() and name[:1].isalpha() and "{" not in name):
                self.review_key(event, here, own[name])
        return inherited | own if inherited else own

    def merged(self, event: Any, events: Iterator[Any], key: Key) -> dict[str, Any]:
        """What `<<` brings in. Of several mappings the first wins."""
        sources = self.value(next(events), events, key)
        merged: dict[str, Any] = {}
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise self.refuse(event, "<< merges only mappings", "point the alias at one")
            merged = source | merged
        return merged

    def review_key(self, event: Any, key: Key, value: Any) -> None:
        name = event.value
        if "{" in name:
            self.document.has_placeholders = True
        if "\xa0" in name:
            raise self.refuse(event, "a key holds a no-break space, as pasted text may", "retype the line")
        if not name.isascii() and (slip := scalars.pasted_slip(name, bool(event.style))):
            self.note(key, slip._replace(level="error"))
        if name.isdecimal() and value is None:  # as in {isl: 1,024} and {share: 0,85}
            self.note(key, Slip(f"a comma cuts a number short before {name}", "write digits, with a point if any"))

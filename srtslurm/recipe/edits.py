"""Changes to raw recipes: merging a variant over its base, `--set` and `--unset`. None alters its input."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from srtslurm.recipe.document import Document, Key, dotted, from_python, parse
from srtslurm.recipe.findings import InvalidRecipeError, refusal
from srtslurm.recipe.scalars import holds_text, pasted_slip
from srtslurm.rundir import tokens

T = TypeVar("T")

ABSENT = object()  # a null in a zip list: the point has no such key, wherever it is

TYPED_SECTIONS = ("engine", "frontend", "benchmark")  # `engine: vllm` is short for `engine: {type: vllm}`
_SEGMENT = re.compile(r"""\[(\d+)\]|\.?(?:"([^"]*)"|'([^']*)'|([^.\[\]"']+))""")


class Edit(NamedTuple):
    key: Key
    value: Any  # None removes the key


def spelling(mapping: dict[str, Any], name: str) -> str:
    """The mapping's own spelling of a key, so that `tp_size` replaces `tp-size` rather than joining it."""
    if name in mapping:
        return name
    kebab = name.replace("_", "-")
    for other in (kebab, name.replace("-", "_"), f"--{kebab}"):
        if other in mapping:
            return other
    return name


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge, lists and scalars replace, and null deletes."""
    merged = dict(base)
    for given, value in changes.items():
        name = spelling(base, given)
        if value is None or value is ABSENT:
            merged.pop(name, None)
        elif isinstance(value, dict):
            old = in_full(name, base.get(name))
            merged[name] = merge(old, value) if isinstance(old, dict) else _present(value)
        else:
            merged[name] = value
    return merged


def in_full(name: str, section: Any) -> Any:
    return {"type": section} if name in TYPED_SECTIONS and isinstance(section, str) else section


def _present(data: dict[str, Any]) -> dict[str, Any]:
    """A mapping that is new to the base keeps its nulls, which mean something to TensorRT-LLM."""
    return {name: _present(v) if isinstance(v, dict) else v for name, v in data.items() if v is not ABSENT}


def get(data: Any, key: Key, default: Any = None) -> Any:
    for name in key:
        if isinstance(data, dict):
            data = data.get(name, default)
        elif isinstance(data, list) and isinstance(name, int) and name < len(data):
            data = data[name]
        else:
            return default
    return data


def as_mapping(value: Any) -> dict[str, Any]:
    """Raw data may hold anything where a mapping belongs. Validation refuses that later; until then it is empty."""
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def leaves(data: dict[str, Any], key: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in data.items():
        if isinstance(value, dict):
            yield from leaves(value, (*key, name))
        else:
            yield (*key, name), value


def parse_set(argument: str) -> Edit:
    """The edit of `--set KEY=VALUE`."""
    path, equals, text = argument.partition("=")
    if not equals or ":" in path:  # what follows the key is not shown, since it may be a secret
        raise refusal(f"--set {re.split('[ :]', path)[0]}", "no `=` follows the key", "write KEY=VALUE")
    if tokens.PATTERN.search(argument) or re.search("[\ud800-\udfff]", argument):
        raise refusal(f"--set {path}", "the value is not UTF-8 or holds a reserved <<name:...>>", "change it")
    if not path.isascii() and (slip := pasted_slip(path, is_quoted=False)):
        raise refusal(f"--set {path}", slip.cause, slip.fix)
    key = _parse_key(path)
    return Edit(key, _parse_value(key, text))


def parse_unset(path: str) -> Edit:
    """The edit of `--unset KEY`."""
    return Edit(_parse_key(path), None)


def from_mapping(values: Mapping[str, Any]) -> list[Edit]:
    """The edits that set dotted keys to Python values, in the mapping's order. None removes a key."""
    if not isinstance(values, Mapping):
        raise refusal("set", f"a {type(values).__name__} is not a mapping", 'write {"benchmark.isl": 1024}')
    edits = []
    for path, value in values.items():
        key = _parse_key(str(path))
        edits.append(Edit(key, _without_slips(from_python(value, f"--set {path}", key))))
    return edits


def _parse_key(path: str) -> Key:
    matches = list(_SEGMENT.finditer(path.strip()))
    starts_with_index = bool(matches and matches[0][1])
    if not matches or starts_with_index or "".join(match[0] for match in matches) != path.strip():
        raise refusal(f"--set {path}", "not a key", "write dotted names, such as benchmark.isl or services[0].name")
    return tuple(int(match[1]) if match[1] else match[match.lastindex or 0] for match in matches)


def _parse_value(key: Key, text: str) -> Any:
    """Reads a value as a file's would be read, except that a mapping stays text, so that JSON flags survive."""
    try:
        document = parse(text, f"--set {dotted(key)}", key)
    except InvalidRecipeError:
        return text
    if isinstance(document.data, dict):
        return text
    value = _without_slips(document)
    if value is None:
        return None if text.strip() in ("null", "~") else text
    # Unless it was quoted, YAML would only drop what looks like a comment, or fold lines.
    is_changed_text = isinstance(value, str) and value != text and text[0] not in "\"'"
    is_variable = any(holds_text(str(name)) for name in key[:-1]) and key[0] != "sweep"
    if is_changed_text or (is_variable and isinstance(value, list)):
        return text
    return value


def _without_slips(document: Document) -> Any:
    for _, slip in document.slips:
        if slip.level == "error":
            raise refusal(document.file, slip.cause, slip.fix)
    return document.data


def apply(data: T, key: Key, value: Any) -> T:
    """The data with one value set or deleted. Raises LookupError if a list has no such item."""
    return cast(T, _applied(data, key, value))


def _applied(data: Any, key: Key, value: Any) -> Any:
    name = key[0]
    rest = key[1:]
    if isinstance(name, int):
        if not isinstance(data, list) or name >= len(data):
            if value is None:
                return data
            raise LookupError(f"there is no item {name}")
        items = list(data)
        if rest:
            items[name] = _applied(data[name], rest, value)
        elif value is None:
            del items[name]
        else:
            items[name] = value
        return items
    mapping = as_mapping(data)
    name = spelling(mapping, name)
    if value is None and name not in mapping:
        return data
    if value is None and not rest:
        mapping = dict(mapping)
        del mapping[name]
        return mapping
    if rest:
        value = _applied(in_full(name, mapping.get(name)), rest, value)
    return {**mapping, name: value}

"""Changes to raw recipes: merging a variant over its base, `--set` and `--unset`. None alters its input."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from srtslurm.recipe.document import Key, from_python, holds_text, parse
from srtslurm.recipe.findings import InvalidRecipeError, refusal
from srtslurm.rundir import tokens

T = TypeVar("T")

ABSENT = object()  # a null in a zip list: the point has no such key, wherever it is

_TYPED = ("engine", "frontend", "benchmark")  # `engine: vllm` is short for `engine: {type: vllm}`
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
    return {"type": section} if name in _TYPED and isinstance(section, str) else section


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


def parse_edits(sets: Sequence[str], unsets: Sequence[str]) -> list[Edit]:
    return [*map(parse_set, sets), *map(parse_unset, unsets)]


def parse_set(argument: str) -> Edit:
    """The edit of `--set KEY=VALUE`."""
    path, equals, text = argument.partition("=")
    if not equals or ":" in path:  # what follows the key is not shown, since it may be a secret
        raise refusal(f"--set {re.split('[ :]', path)[0]}", "no `=` follows the key", "write KEY=VALUE")
    if tokens.PATTERN.search(argument) or re.search("[\ud800-\udfff]", argument):
        raise refusal(f"--set {path}", "the value is not UTF-8 or holds a reserved <<name:...>>", "change it")
    key = _parse_key(path)
    return Edit(key, _parse_value(key, text))


def parse_unset(path: str) -> Edit:
    """The edit of `--unset KEY`."""
    return Edit(_parse_key(path), None)


def from_mapping(values: Mapping[str, Any]) -> list[Edit]:
    """The edits that set dotted keys to Python values, in the mapping's order. None removes a key."""
    if not isinstance(values, Mapping):
        raise refusal("set", f"a {type(values).__name__} is not a mapping", 'write {"benchmark.isl": 1024}')
    return [Edit(_parse_key(str(path)), from_python(value, f"--set {path}").data) for path, value in values.items()]


def _parse_key(path: str) -> Key:
    matches = list(_SEGMENT.finditer(path.strip()))
    starts_with_index = bool(matches and matches[0][1])
    if not matches or starts_with_index or "".join(match[0] for match in matches) != path.strip():
        raise refusal(f"--set {path}", "not a key", "write dotted names, such as benchmark.isl or services[0].name")
    return tuple(int(match[1]) if match[1] else match[match.lastindex or 0] for match in matches)


def _parse_value(key: Key, text: str) -> Any:
    """As in a file, except that a mapping stays text, so that JSON flags survive."""
    try:
        value = parse(text, "--set").data
    except InvalidRecipeError:
        return text
    if value is None:
        return None if text.strip() in ("null", "~") else text
    if isinstance(value, str):  # unless it was quoted, YAML would only drop what looks like a comment, or fold lines
        return value if text[0] in "\"'" else text
    in_variables = any(holds_text(str(name)) for name in key[:-1])
    as_typed = in_variables or (holds_text(str(key[-1])) and not isinstance(value, list))
    return text if isinstance(value, dict) or as_typed else value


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

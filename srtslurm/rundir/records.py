"""Dataclasses to JSON and back, checked against their annotations.

Python 3.9 has to evaluate those annotations, so a record writes `Optional[X]` rather than `X | None`.
"""

import dataclasses
import functools
import json
import typing
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Union

from srtslurm.errors import UserError, why_unreadable
from srtslurm.rundir.files import publish

R = TypeVar("R")
Converter = Callable[[Any], Any]


class DamagedFileError(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path = path
        self.cause = cause


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
    def value_class(kind: type[R]) -> type[R]: ...

    revised = dataclasses.replace
else:

    def value_class(kind):
        """A dataclass that only the type checker holds frozen. A step is then built four times as fast."""
        return dataclasses.dataclass(kind, unsafe_hash=True)

    def revised(record, /, **changes):
        """`dataclasses.replace` for a record that holds only its fields. On a step it is ten times as fast."""
        copy = object.__new__(type(record))
        fields = record.__dict__ | changes
        if len(fields) != len(record.__dataclass_fields__):
            raise TypeError(f"not fields of the record: {fields.keys() - record.__dataclass_fields__.keys()}")
        object.__setattr__(copy, "__dict__", fields)
        return copy


def encode(record: object) -> bytes:
    return _ENCODER.encode(record).encode()


def write(path: Path, record: object, mode: int = 0o666) -> None:
    publish(path, encode(record), mode)


def decode(kind: type[R], value: Any) -> R:
    """Build a record from parsed JSON, or raise ValueError. Fields that the type does not have are passed over."""
    record: R = _converter(kind)(value)  # type: ignore[arg-type]
    return record


def read(kind: type[R], path: Path, upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> R:
    """Raises FileNotFoundError if there is no such file, and DamagedFileError if it does not hold such a record.

    `upgrade` turns the fields of an older format into today's.
    """
    try:
        return decode(kind, upgrade(_expect(dict, json.loads(path.read_bytes()))))
    except FileNotFoundError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFileError(path, why_unreadable(error)) from None


def _fields(record: Any) -> dict[str, Any]:
    held: dict[str, Any] = vars(record)
    if len(held) == len(record.__dataclass_fields__):
        return held
    return {name: held[name] for name in record.__dataclass_fields__}  # without its cached properties


_ENCODER = json.JSONEncoder(default=_fields, check_circular=False)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"unexpected {json.dumps(value)[:40]}")
    return value


@functools.cache
def _converter(kind: Any) -> Converter:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Union:
        present = _converter(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        item = _converter(arguments[0])
        return lambda value: origin(map(item, _expect(list, value)))
    if origin is dict:
        entry = _converter(arguments[1])
        return lambda value: {key: entry(each) for key, each in _expect(dict, value).items()}
    if dataclasses.is_dataclass(kind):
        return _record_converter(kind)
    if issubclass(kind, Enum):
        return lambda value: kind(value)
    if kind is float:
        return functools.partial(_expect, (int, float))
    return functools.partial(_expect, kind)


def _record_converter(kind: Any) -> Converter:
    converters = {name: _converter(annotation) for name, annotation in typing.get_type_hints(kind).items()}
    required = [
        field.name
        for field in dataclasses.fields(kind)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    ]

    def convert(value: Any) -> Any:
        fields = {}
        for name, given in _expect(dict, value).items():
            if name in converters:
                try:
                    fields[name] = converters[name](given)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
        for name in required:
            if name not in fields:
                raise ValueError(f"it has no {name}")
        return kind(**fields)

    return convert

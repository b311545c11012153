"""Field types that take values the way people type them."""

import functools
import re
from typing import Annotated, Any, ClassVar, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from srtslurm.text import as_text as as_text
from srtslurm.text import parse_concurrencies

_NO_TIME_LIMIT_S = 365 * 86400  # Slurm's own stand-in for it, when it plans

M = TypeVar("M", bound="Model")


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    nullable: ClassVar[tuple[str, ...]] = ()  # where null is a value; elsewhere it asks for the default
    zero_is_default: ClassVar[tuple[str, ...]] = ()  # where srtctl takes 0 for no value

    @classmethod
    def default(cls: type[M]) -> M:
        return cast(M, _constructed(cls))

    def __deepcopy__(self: M, memo: Any = None) -> M:
        return self  # it is frozen, and pydantic would otherwise copy each default section for each point

    @model_validator(mode="before")
    @classmethod
    def _without_absent_values(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            optional = cls.model_fields.keys() - cls.nullable
            data = {key: value for key, value in data.items() if value is not None or key not in optional}
        if isinstance(data, dict) and cls.zero_is_default:
            data = {key: value for key, value in data.items() if value != 0 or key not in cls.zero_is_default}
        return data


@functools.cache
def _constructed(model: type[Model]) -> Model:
    return model.model_construct()


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _seconds(value: Any) -> int:
    """Reads Slurm's forms of a time: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Zero means no limit."""
    if str(value).lower() in ("unlimited", "infinite"):
        return _NO_TIME_LIMIT_S
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a Slurm time; write hours:minutes:seconds, such as 4:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or _NO_TIME_LIMIT_S


def _texts(value: Any) -> Any:
    """Turns a mapping's values into text. Lists and mappings are left, to be refused."""
    if not isinstance(value, dict):
        return value
    return {key: item if type(item) in (str, list, dict) else as_text(item) for key, item in value.items()}


def _variables(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if not name or "=" in name or " " in name or ":" in name:
            raise ValueError(f"{re.split('[= :]', name)[0]!r} is run together with its value; write NAME: value")
    return env


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{as_text(value)} is not a number; write one")
    return value


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression ({error}); escape special characters") from None
    return text


TimeLimit = Annotated[int, BeforeValidator(_seconds, json_schema_input_type=str | int), PlainSerializer(clock)]
Options = Annotated[dict[str, str], BeforeValidator(_texts, json_schema_input_type=dict[str, Any])]
Environment = Annotated[Options, AfterValidator(_variables)]
Words = tuple[str, ...]
Count = Annotated[int, Field(gt=0), BeforeValidator(_no_boolean)]
Port = Annotated[int, Field(gt=0, lt=65536)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Flags = dict[str, Any]


Concurrencies = Annotated[
    tuple[int, ...], BeforeValidator(parse_concurrencies, json_schema_input_type=int | str | list[int | str])
]

"""Field types that take values the way people type them."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return data


def as_text(value: Any) -> str:
    """A YAML value as a program should see it in a flag or a variable."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | dict | list):
        return json.dumps(value)
    return "" if value is None else str(value)


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _seconds(value: Any) -> int:
    """Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a Slurm time; write hours:minutes:seconds, such as 4:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not seconds:
        raise ValueError("the time limit is zero; write hours:minutes:seconds, such as 4:00:00")
    return seconds


def _texts(value: Any) -> Any:
    return {key: as_text(item) for key, item in value.items()} if isinstance(value, dict) else value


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
Words = tuple[str, ...]
Count = Annotated[int, Field(gt=0), BeforeValidator(_no_boolean)]
Pattern = Annotated[str, AfterValidator(_pattern)]

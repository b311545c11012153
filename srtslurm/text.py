"""Text for people and from them: counts, tables, and the numbers that they type."""

import json
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def inert(text: object) -> str:
    """The text without control characters, so that a name or a log line cannot drive the terminal."""
    return _CONTROL.sub(" ", str(text))


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Lays rows out in columns, which are aligned to the left, unless their numbers are in `right`."""
    columns = []
    for number, column in enumerate(zip(*rows, strict=True)):
        pad = str.rjust if number in right else str.ljust
        width = max(map(len, column))
        columns.append([pad(cell, width) for cell in column])
    return "\n".join(inert("  ".join(line)).rstrip() for line in zip(*columns, strict=True))


def as_text(value: Any) -> str:
    """A YAML value as a program should see it in a flag or a variable."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def is_one_number(first: str, second: str) -> bool:
    """Whether a bare comma between these is more likely to mark thousands, as in 1,024 and 8,192, than to part two."""
    if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", f"{first},{second}"):
        return False
    return second.startswith("0") or int(first + second).bit_count() == 1


def parse_concurrencies(value: Any) -> tuple[int, ...]:
    """Reads [4, 8], "4x8" or "4,8", from a recipe or a command line. Raises ValueError with a cause and a fix."""
    items = value if isinstance(value, list | tuple) else [value]
    if not items:
        return ()
    words = re.split(r"\s*[xX,]\s*|\s+", ",".join(map(as_text, items)).strip())
    if isinstance(value, str):
        is_alone = bool(re.fullmatch(r"\d{1,2},(?!128|256|512)\d{3}", value))
        for first, second in re.findall(r"(?<!\d)(\d{1,3}),(?=(\d{3})(?!\d))", value):
            if is_alone or is_one_number(first, second):
                raise ValueError(
                    f"{first},{second} could be one number or two; write {first}{second}, or {first}x{int(second)}"
                )
    if not all(word.isdecimal() and word[0] != "0" and len(word) < 10 for word in words):
        raise ValueError(f"{as_text(value)!r} is not a list of positive whole numbers; write such as [4, 8]")
    return tuple(map(int, words))

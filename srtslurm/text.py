"""Words and tables for a terminal."""

import re
from collections.abc import Container, Iterable, Sequence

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

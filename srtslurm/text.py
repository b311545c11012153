"""Words and tables for a terminal."""

import re
from collections.abc import Container, Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def inert(text: object) -> str:
    """A name or a log line must not be able to drive the terminal."""
    return _CONTROL.sub(" ", str(text))


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Columns are aligned to the left, unless their numbers are in `right`."""
    columns = []
    for number, column in enumerate(zip(*rows, strict=True)):
        pad, width = str.rjust if number in right else str.ljust, max(map(len, column))
        columns.append([pad(cell, width) for cell in column])
    return "\n".join(inert("  ".join(line)).rstrip() for line in zip(*columns, strict=True))

"""CSV files as spreadsheets save them: any separator, lines above the titles, and numbers in either style."""

import csv
import functools
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_SEPARATORS = ",;\t|"
_NO_VALUE = {"", "-", "n/a", "na", "#n/a", "nan", "none", "null"}
_TOTAL = re.compile(r"((.+ |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_GROUP_MARKS = str.maketrans("", "", " '\u00a0\u202f")
_POINT_STYLE = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+|\d{1,2}(,\d\d)+,\d{3})?(\.\d*)?([eE][-+]?\d+)?")
_COMMA_STYLE = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)?(,\d*)?([eE][-+]?\d+)?")


def title_key(title: str) -> str:
    """A column's title, whatever was done to its case and spacing."""
    return re.sub(r"[\s_-]+", " ", title).strip().lower()


@dataclass(frozen=True)
class SheetLine:
    number: int
    cells: list[str]

    @property
    def is_total(self) -> bool:
        """Whether it begins as the totals and means that people add in a spreadsheet do."""
        return bool(_TOTAL.fullmatch(self.cells[0]))

    def require_width(self, columns: int) -> None:
        """Refuse a line whose cells may not be under their titles."""
        if len(self.cells) < columns:
            raise ValueError(f"cut short: line {self.number} has too few cells")
        if any(self.cells[columns:]):
            raise ValueError(f"line {self.number} has too many cells; a number with a comma needs quotes")


@dataclass(frozen=True)
class Sheet:
    lines: list[SheetLine]  # from the titles on, less the empty ones
    separator: str

    @classmethod
    def find(cls, text: str, titles: Iterable[str]) -> "Sheet | None":
        """The table that begins at the first line with all these titles, if there is one."""
        wanted = set(map(title_key, titles))
        for separator in _SEPARATORS:
            lines = _lines(text, separator) if separator in text else iter(())
            for line in lines:
                if wanted <= set(map(title_key, line.cells)):
                    return cls([line, *lines], separator)
                if line.number > 50:
                    break
        return None

    @property
    def titles(self) -> list[str]:
        return self.lines[0].cells

    def body(self) -> list[SheetLine]:
        """The lines beneath the titles, less notes and the titles of further files that were appended."""
        return [line for line in self.lines[1:] if any(line.cells[1:]) and line.cells != self.titles]

    def number(self, line: SheetLine, cell: str) -> float | None:
        """A cell's number, or None if it says that it has none. Anything else is refused rather than lost."""
        text = cell.translate(_GROUP_MARKS)
        if text.lower() in _NO_VALUE:
            return None
        readings = {mark: value for mark in ".," if (value := _read(text, mark)) is not None}
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if readings and self._decimal_mark:
            return readings[self._decimal_mark]
        if readings:
            raise ValueError(f"line {line.number}: {cell} may have a decimal mark or thousands; save it without those")
        raise ValueError(f"line {line.number}: {cell!r} is not a number")

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        """What the cells that can be read only one way show, as 1,234 alone does not."""
        marks = set()
        for line in self.lines:
            for cell in line.cells:
                possible = [mark for mark in ".," if _read(cell.translate(_GROUP_MARKS), mark) is not None]
                if len(possible) == 1:
                    marks.add(possible[0])
        if not marks and self.separator == ",":
            return "."
        return marks.pop() if len(marks) == 1 else None


def _lines(text: str, separator: str) -> Iterator[SheetLine]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield SheetLine(reader.line_num, stripped)


def _read(text: str, decimal_mark: str) -> float | None:
    style = _POINT_STYLE if decimal_mark == "." else _COMMA_STYLE
    if not style.fullmatch(text):
        return None
    try:
        return float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))
    except ValueError:
        return None

"""What follows the colon in FILE:SELECTOR: groups, names and indices, such as `fast[0,2],*lowlat`."""

import fnmatch
import re
from dataclasses import dataclass

_TERM = re.compile(r"((?:[^,\[]|\[[^\]]*\]?)*)(?:,|$)")
_INDEXED = re.compile(r"(.*)\[( *\d{1,9}(?:-\d{1,9})? *(?:, *\d{1,9}(?:-\d{1,9})? *)*)\]")
REPEAT_SUFFIX = "_repeat"  # and its number, in the folder of each repeat after the first


@dataclass(frozen=True)
class Term:
    """One of a selector's alternatives."""

    text: str
    pattern: str  # a glob for variants, groups or points' names
    spans: tuple[range, ...] = ()  # the indices that it wants; all if there are none

    def matches(self, name: str) -> bool:
        return name == self.pattern or fnmatch.fnmatchcase(name, self.pattern)

    def names(self, point: str) -> bool:
        """Whether it is the name of a point or of one of its repeats."""
        return self.matches(point) or self.text == point or self.pattern.rpartition(REPEAT_SUFFIX)[0] == point

    def has_index(self, index: int) -> bool:
        return not self.spans or any(index in span for span in self.spans)


def parse_selector(selector: str) -> list[Term]:
    terms = []
    for text in filter(None, map(str.strip, _TERM.findall(selector))):
        indexed = _INDEXED.fullmatch(text)
        if indexed:
            terms.append(Term(text, indexed[1] or "*", tuple(map(_span, indexed[2].split(",")))))
        else:
            terms.append(Term(text, text))
    return terms


def _span(text: str) -> range:
    first, _, last = text.partition("-")
    low, high = sorted((int(first), int(last or first)))
    return range(low, high + 1)

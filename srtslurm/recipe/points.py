"""A point as its file gives it, and the limits on how many a file may give."""

from dataclasses import dataclass, field
from typing import Any

from srtslurm.recipe.document import Document, Key, entries
from srtslurm.recipe.findings import refusal
from srtslurm.recipe.placeholders import Stray

MAX_POINTS = 20_000
MAX_SWEEP_CHARACTERS = 400_000_000  # of all its points together


@dataclass(frozen=True)
class RawPoint:
    """One recipe, not yet validated. Points share the parts of `data` that they have in common: never alter it."""

    document: Document
    data: dict[str, Any]
    group: str
    zip_index: int = 0
    sections: tuple[Key, ...] = ((),)  # where in the file its keys are, strongest first
    axes: tuple[Key, ...] = ()  # the keys that its section varies
    parameters: dict[str, Any] = field(default_factory=dict)  # its place in a grid
    unused: tuple[str, ...] = ()  # the parameters that have no placeholder
    has_foreign_marks: bool = False  # it may hold another tool's placeholders
    strays: tuple[Stray, ...] = ()
    tuning: "RawPoint | None" = None  # the recipe with a `tune` section, if this is one of its trials

    @property
    def name(self) -> str:
        return str(self.data.get("name") or "unnamed")

    def find(self, *keys: Key) -> tuple[Document, Key, Key]:
        """What comes closest to any of these spellings of a key: a file, a section of it, and the key in that."""
        places = [(self.document, section) for section in self.sections]
        places += [(defaults, ()) for defaults in self.document.defaults]
        found = [
            (document, section, document.nearest(section + key)[len(section) :])
            for key in keys
            for document, section in places
        ]
        return max(found, key=lambda each: len(each[2]))

    def where(self, *keys: Key) -> str:
        document, section, key = self.find(*keys)
        return document.where(section + key)


def require_small(where: str, points: int, recipe: dict[str, Any]) -> None:
    if points > MAX_POINTS:
        raise refusal(where, f"{points:,} points are over the limit of {MAX_POINTS:,}", "split the sweep")
    if points > 1 and points * written_size(recipe) > MAX_SWEEP_CHARACTERS:
        cause = f"{points:,} points of this size are over the limit of {MAX_SWEEP_CHARACTERS:,} characters in all"
        raise refusal(where, cause, "split the sweep")


def written_size(value: Any) -> int:
    """About how many characters a value takes to write."""
    if isinstance(value, dict | list):
        return sum(len(str(name)) + written_size(item) + 4 for name, item in entries(value))
    return len(str(value))

"""Expands a file into the points that a selector wants, from its variants and their grids."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from srtslurm.errors import nearest
from srtslurm.recipe.document import Document
from srtslurm.recipe.edits import Edit
from srtslurm.recipe.findings import Finding, InvalidRecipeError, refusal
from srtslurm.recipe.grid import crossed, grid_of
from srtslurm.recipe.placeholders import strays
from srtslurm.recipe.points import RawPoint, require_small
from srtslurm.recipe.selector import Term, parse_selector
from srtslurm.recipe.variants import edited, group_of, is_variant, names_a_variant, variant_seeds


@dataclass(frozen=True)
class Expansion:
    """The selected points of one file. A grid is crossed only as it is iterated."""

    document: Document
    seeds: list[RawPoint]  # the points before their grids
    terms: list[Term]  # of the selector
    is_edited: bool
    errors: list[Finding]  # about values, and zip groups that were left out; raised after the last point

    @property
    def groups(self) -> set[str]:
        return {seed.group for seed in self.seeds}

    def __iter__(self) -> Iterator[RawPoint]:
        found: dict[Term, set[int]] = {term: set() for term in self.terms}
        names = []
        for point in self._all():
            wanting = [term for term in self.terms if _selects(term, point)]
            for term in wanting:
                found[term].add(point.zip_index)
            if wanting or not self.terms:
                yield point
            else:
                names.append(point.name)
        if self.errors:
            raise InvalidRecipeError(self.errors)
        for term, indices in found.items():
            self._require_match(term, indices, names)

    def _all(self) -> Iterator[RawPoint]:
        counters: dict[str, Iterator[int]] = {}
        for seed in self.seeds:
            grid = grid_of(seed)
            if self.is_edited or self.document.has_placeholders:
                seed = replace(seed, strays=tuple(strays(seed.data, grid)))
            if self.is_edited or self.document.has_foreign_marks:
                seed = replace(seed, has_foreign_marks=True)
            if grid:
                yield from crossed(seed, grid, counters.setdefault(seed.group, itertools.count()))
            else:
                yield seed

    def _require_match(self, term: Term, indices: set[int], names: list[str]) -> None:
        where = self.document.where()
        is_known = indices or any(_matches_group(term, seed) for seed in self.seeds)
        for span in term.spans if is_known else ():
            for index in (span[0], span[-1]):
                if index not in indices:
                    raise refusal(where, f"{term.pattern} has no point {index}", "count from 0")
        if indices:
            return
        variants = [name for name in self.document.data if name == "base" or is_variant(name)]
        groups = [group_of(name) for name in variants if name != "base"]
        meant = nearest(term.pattern, [*variants, *groups, *names[:100]])
        fix = f"did you mean {meant}?" if meant else "give GROUP, GROUP[0,2] or a name, as dry-run shows them"
        raise refusal(where, f"no variant or point matches {term.text}", fix)


def _matches_group(term: Term, point: RawPoint) -> bool:
    if point.sections == (("base",),) and any(map(is_variant, point.document.data)):
        return term.pattern == "base"  # a glob is for the variants
    return any(term.matches(str(name)) for name in (point.group, *point.sections[0]))


def _selects(term: Term, point: RawPoint) -> bool:
    if point.name == term.text:
        return True
    if not term.has_index(point.zip_index):
        return False
    if _matches_group(term, point):
        return True
    return not names_a_variant(term, point.document) and term.names(point.name)


def expand(document: Document, selector: str = "", edits: Sequence[Edit] = ()) -> Expansion:
    """Raises InvalidRecipeError for a fault in the file's structure."""
    if not document.data:
        raise refusal(document.where(), "the file is empty", "write a recipe in it")
    errors = document.errors()
    terms = parse_selector(selector)
    if "base" in document.data or any(map(is_variant, document.data)):
        seeds = variant_seeds(document, terms, edits, errors)
    else:
        data = edited(document.data, edits)
        seeds = [RawPoint(document, data, str(data.get("name") or "unnamed"))]
    if seeds:
        count = sum(math.prod(map(len, grid_of(seed).values())) for seed in seeds)
        require_small(document.where(("sweep",)), count, {**seeds[0].data, "sweep": None})
    return Expansion(document, seeds, terms, bool(edits), errors)

"""Examines the points of some recipes one at a time, and gathers what was found, each thing once."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from srtslurm.errors import Problem, RecipeError
from srtslurm.planning.checks.examine import Adjust, ValidPoint, Verdict, examine
from srtslurm.planning.checks.naming import Namer
from srtslurm.recipe import schema1
from srtslurm.recipe.document import Document, Key, dotted, undotted
from srtslurm.recipe.edits import Edit
from srtslurm.recipe.expand import Expansion, expand
from srtslurm.recipe.findings import Finding, InvalidRecipeError, by_severity, refusal
from srtslurm.recipe.points import MAX_POINTS, RawPoint
from srtslurm.recipe.sources import Selection
from srtslurm.site.site import Site


class Review:
    def __init__(
        self, site: Site, edits: Sequence[Edit] = (), max_gpus: int | None = None, adjust: Adjust | None = None
    ) -> None:
        self.site = site
        self.edits = edits
        self.selections: list[Selection] = []
        self.valid = 0
        self.skipped = 0  # corners of a grid that cannot run
        self.too_large = 0  # points that have more than `max_gpus`
        self.max_gpus = max_gpus
        self._adjust = adjust
        self._findings: dict[tuple[str, str], Finding] = {}
        self._seen: set[tuple[str, str, int, str]] = set()

    @property
    def findings(self) -> list[Finding]:
        return by_severity(self._findings.values())

    def count(self, level: str) -> int:
        return sum(finding.level == level for finding in self._findings.values())

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._add(finding)

    def run(self, selections: Sequence[Selection]) -> Iterator[ValidPoint]:
        """Yields the points that can run, named as one run."""
        self.selections += selections
        expanded = list(self._expand(selections))
        namer = Namer((selection.document.file, group) for selection, points in expanded for group in points.groups)
        for selection, expansion in expanded:
            self.add(expansion.errors)
            try:
                for point in self._named(self._valid_points(selection, expansion), namer):
                    # The sound groups of a faulty file are examined, so that all its mistakes show at once.
                    if not expansion.errors:
                        self.valid += 1
                        yield point
            except InvalidRecipeError as error:
                self.add(error.findings)
        if self.too_large:
            self._report_too_large()

    def examine_all(self, points: Iterable[RawPoint]) -> Iterator[ValidPoint]:
        """Yields the valid ones among points that a program has made, under the names that they have."""
        for point in points:
            verdict = examine(point, self.site, self._adjust)
            self._record(verdict)
            if verdict.valid:
                yield verdict.valid

    def _named(self, points: Iterable[ValidPoint], namer: Namer) -> Iterator[ValidPoint]:
        """Each repeat of each point that is not too large."""
        count = 0
        for point in points:
            names = namer.names(point.raw, point.context.recipe.repeat)
            gpus = sum(role.workers * role.working_gpus for role in point.context.roles)
            if self.max_gpus is not None and gpus > self.max_gpus:
                self.too_large += len(names)
                continue
            count += len(names)
            if count > MAX_POINTS:
                cause = f"with their repeats, the points are over the limit of {MAX_POINTS:,}"
                raise refusal(point.raw.where(("repeat",)), cause, "split the sweep")
            for repeat, name in enumerate(names):
                yield ValidPoint(point.context, point.raw, point.resolved, name, repeat)

    def _report_too_large(self) -> None:
        limit = f"more than {self.max_gpus} GPUs"
        if self.valid:
            total = self.valid + self.too_large
            self._add(Finding("note", "--max-gpus", f"left out {self.too_large} of {total} points, which have {limit}"))
        else:
            self._add(Finding("error", "--max-gpus", f"every point has {limit}; raise it"))

    def _expand(self, selections: Sequence[Selection]) -> Iterator[tuple[Selection, Expansion]]:
        edits = list(schema1.in_either_schema(self.edits))
        for selection in selections:
            self.add(selection.document.findings())
            self._find_idle_removals(selection.document)
            try:
                yield selection, expand(selection.document, selection.selector, edits)
            except InvalidRecipeError as error:
                self.add(error.findings)

    def _valid_points(self, selection: Selection, points: Iterable[RawPoint]) -> Iterator[ValidPoint]:
        valid = 0
        skipped = 0
        first_skipped = None
        for point in self._with_trials(points):
            identity = (selection.identity, point.group, point.zip_index, point.name)
            if identity in self._seen:
                continue  # two selectors matched it
            self._seen.add(identity)
            verdict = examine(point, self.site, self._adjust)
            if verdict.skipped:
                skipped += 1
                first_skipped = first_skipped or verdict
                continue
            self._record(verdict)
            if verdict.valid:
                valid += 1
                yield verdict.valid
        self.skipped += skipped
        if first_skipped and not valid:
            self._record(first_skipped)
        elif first_skipped:
            self._note_skipped(first_skipped, skipped, skipped + valid)

    def _with_trials(self, points: Iterable[RawPoint]) -> Iterator[RawPoint]:
        """The points, with the first round of its search in place of each that has a `tune` section."""
        for point in points:
            if point.data.get("tune") is None:
                yield point
                continue
            from srtslurm.planning.trials import first_round  # few files need it

            try:
                trials = first_round(point, self.site)
            except RecipeError as error:
                self._record(Verdict(point, list(error.problems)))
            else:
                yield from (replace(trial, tuning=point) for trial in trials)

    def _note_skipped(self, example: Verdict, skipped: int, total: int) -> None:
        problem = next(problem for problem in example.problems if problem.level == "unfit")
        summary = f"skipped {skipped} of {total} grid points that cannot run"
        message = f"{summary}, such as {example.point.name}: {problem.cause}"
        self._add(self._located(example.point, problem, "note", message))

    def _record(self, verdict: Verdict) -> None:
        for problem in dict.fromkeys(verdict.problems):
            level = problem.level
            if level == "unfit":
                if verdict.optional and not verdict.skipped:
                    continue  # once its errors are put right, it will be skipped
                level = "error"
            message = f"{problem.cause}; {problem.fix}"
            if problem.is_list:
                message += ", or to try each, move the list to a zip_override_NAME section"
            finding = self._add(self._located(verdict.point, problem, level, message))
            finding.points.append(verdict.point.name)

    def _find_idle_removals(self, document: Document) -> None:
        sections = [(), *((name,) for name in document.data or ())]
        for index, edit in enumerate(self.edits):
            if edit.value is not None:
                continue
            keys = [section + key for key in _spellings(edit.key) for section in sections]
            was_set = any(earlier.key[: len(edit.key)] == edit.key for earlier in self.edits[:index])
            if not was_set and not any(key in each.lines for key in keys for each in (document, *document.defaults)):
                message = f"--unset {dotted(edit.key)} removes nothing; check it against the file"
                self._add(Finding("warning", document.file, message))

    def _add(self, finding: Finding) -> Finding:
        return self._findings.setdefault((finding.where, finding.message), finding)

    def _located(self, point: RawPoint, problem: Problem, level: str, message: str) -> Finding:
        """The finding, at the edit that the problem comes from, or else at its line."""
        key = undotted(problem.key)
        spellings = _spellings(key)
        document, section, found = point.find(*spellings)
        in_file = found in spellings
        for edit in reversed(self.edits):
            is_within = edit.key[: len(key)] == key
            if edit.value is not None and (edit.key in spellings or (is_within and not in_file)):
                return Finding(level, f"{point.document.file}: --set {dotted(edit.key)}", message, key=dotted(edit.key))
        return Finding(level, document.where(section + found), message, key=dotted(found if in_file else key))


@functools.lru_cache(maxsize=1024)
def _spellings(key: Key) -> list[Key]:
    """A key in kebab and snake case, and in either schema."""
    cased = [key, *((*key[:-1], re.sub("[-_]", mark, str(key[-1]))) for mark in "-_")]
    return [*cased, *(old for new in cased for old in (schema1.new_key(new), *schema1.old_keys(new)))]

"""Reviews files: plans their points one at a time, and gathers what was found, each thing once."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from srtslurm.checks.examine import Sound, Verdict, examine
from srtslurm.errors import Problem, UserError
from srtslurm.recipe import schema1
from srtslurm.recipe.site import Site
from srtslurm.sweep import document
from srtslurm.sweep.document import Document, Key
from srtslurm.sweep.edits import Edit
from srtslurm.sweep.expand import Point, expand


@dataclass
class Finding:
    level: str
    where: str  # FILE:LINE
    message: str
    points: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.where:
            return self.message
        more = f" and {len(self.points) - 1} more" if len(self.points) > 1 else ""
        return f"{self.where}: {self.level}: " + (f"{self.points[0]}{more}: " if self.points else "") + self.message


def split_target(target: str) -> tuple[str, str]:
    """FILE and SELECTOR. A file's own name may hold a colon."""
    file, colon, selector = target.rpartition(":")
    return (file, selector) if colon and "/" not in selector and not Path(target).is_file() else (target, "")


def recipe_files(paths: Iterable[str]) -> list[str]:
    """Searches folders. Their cluster files are left out."""
    files = []
    for path in paths:
        found = sorted(map(str, Path(path).rglob("*.y*ml"))) if Path(path).is_dir() else None
        if found == []:
            raise UserError(f"{path}: error: the folder has no YAML files; name one that has recipes")
        files += [path] if found is None else [file for file in found if not Path(file).name.startswith("srtslurm.")]
    return files


class Review:
    def __init__(self, site: Site, edits: Sequence[Edit] = ()) -> None:
        self.site, self.edits = site, edits
        self.findings: dict[tuple[str, str], Finding] = {}
        self.planned = self.skipped = 0

    def count(self, level: str) -> int:
        return sum(finding.level == level for finding in self.findings.values())

    def report(self, levels: Iterable[str] = ("note", "warning", "error")) -> None:
        """Errors come last, where they are seen."""
        findings = [finding for level in levels for finding in self.findings.values() if finding.level == level]
        sys.stderr.write("".join(f"{finding}\n" for finding in findings))

    def require_no_errors(self) -> None:
        self.report(("note", "warning"))
        if errors := [str(finding) for finding in self.findings.values() if finding.level == "error"]:
            raise UserError("\n".join(errors))

    def run(self, targets: Iterable[str]) -> Iterator[Sound]:
        """Yields the points that can run."""
        for target in targets:
            file, selector = split_target(target)
            try:
                source = document.read(file)
                self._repeated_keys(source)
                yield from self._points(source, expand(source, selector, self.edits))
            except UserError as error:
                self._add("error", "", str(error))

    def _points(self, source: Document, points: Iterable[Point]) -> Iterator[Sound]:
        skipped, first_skipped, runnable = 0, None, 0
        for point in points:
            verdict = examine(point, self.site)
            if verdict.skipped:
                skipped, first_skipped = skipped + 1, first_skipped or verdict
                continue
            self._record(verdict)
            if verdict.sound:
                runnable += 1
                yield verdict.sound
        self.planned, self.skipped = self.planned + runnable, self.skipped + skipped
        if first_skipped and not runnable:
            self._record(first_skipped)
        elif first_skipped:
            problem = next(problem for problem in first_skipped.problems if problem.level == "unfit")
            message = f"skipped {skipped} of {skipped + runnable} grid points that cannot run, such as "
            self._add(
                "note", _where(first_skipped.point, problem), f"{message}{first_skipped.point.name}: {problem.cause}"
            )

    def _record(self, verdict: Verdict) -> None:
        for problem in dict.fromkeys(verdict.problems):
            level = "error" if problem.level == "unfit" else problem.level
            message = f"{problem.cause}; {problem.fix}"
            self._add(level, _where(verdict.point, problem), message).points.append(verdict.point.name)

    def _repeated_keys(self, source: Document) -> None:
        for key, first, last in source.repeats:
            message = f"{key[-1]} is given twice, on lines {first} and {last}, and the last wins; remove one"
            self._add("warning", f"{source.file}:{last}", message)

    def _add(self, level: str, where: str, message: str) -> Finding:
        return self.findings.setdefault((where, message), Finding(level, where, message))


def _where(point: Point, problem: Problem) -> str:
    key: Key = tuple(int(name) if name.isdecimal() else name for name in problem.key.split("."))
    if key[0] in ("prefill", "decode", "agg"):  # a setting's short name
        key = ("roles", key[0], "args", *key[1:])
    spellings = [key, *((*key[:-1], re.sub("[-_]", mark, str(key[-1]))) for mark in "-_")]
    return (
        f"{point.document.file}:{point.line(*spellings, *(old for new in spellings for old in schema1.old_keys(new)))}"
    )

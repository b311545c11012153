"""Reviews files: plans their points one at a time, and gathers what was found, each thing once."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from srtslurm.errors import Problem, UserError
from srtslurm.planning.checks.examine import ValidPoint, Verdict, examine
from srtslurm.recipe import document, schema1, secrets
from srtslurm.recipe.document import Document, Key, dotted
from srtslurm.recipe.edits import Edit
from srtslurm.recipe.expand import Point, ZipError, expand
from srtslurm.site.site import Site


@dataclass
class Finding:
    level: str
    where: str  # FILE:LINE
    message: str
    points: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        more = f" and {len(self.points) - 1} more" if len(self.points) > 1 else ""
        head = f"{self.where}: {self.level}: " if self.where else ""
        return secrets.redact(head + (f"{self.points[0]}{more}: " if any(self.points) else "") + self.message)


def split_target(target: str) -> tuple[str, str]:
    """FILE and SELECTOR. A file's own name may hold a colon."""
    file, colon, selector = target.rpartition(":")
    return (file, selector) if colon and "/" not in selector and not Path(target).is_file() else (target, "")


def is_cluster_file(file: str) -> bool:
    return file.rpartition("/")[2].startswith("srtslurm.")


def recipe_files(paths: Iterable[str]) -> list[str]:
    """Searches folders. Their cluster files are left out."""
    files = []
    for path in paths:
        found = sorted(map(str, Path(path).rglob("*.y*ml"))) if Path(path).is_dir() else None
        if found == []:
            raise UserError(f"{path}: error: the folder has no YAML files; name one that has recipes")
        files += [path] if found is None else [file for file in found if not is_cluster_file(file)]
    return files


class Review:
    def __init__(self, site: Site, edits: Sequence[Edit] = ()) -> None:
        self.site, self.edits = site, edits
        self.findings: dict[tuple[str, str], Finding] = {}
        self.planned = self.skipped = 0
        self._seen: set[tuple[str, str, int, str]] = set()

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

    def run(self, targets: Iterable[str]) -> Iterator[ValidPoint]:
        """Yields the points that can run."""
        for target in targets:
            file, selector = split_target(target)
            try:
                source = document.read(file)
                for where, message in source.warnings():
                    self._add("warning", where, message)
                self._idle_unsets(source)
                yield from self._points(file, expand(source, selector, list(schema1.in_either_schema(self.edits))))
            except UserError as error:
                for message in str(error).splitlines():
                    self._add("error", "", message)
                with contextlib.suppress(UserError):
                    for _ in self._points(file, error.others if isinstance(error, ZipError) else ()):
                        pass  # examined, and not offered: the file is at fault

    def _points(self, file: str, points: Iterable[Point]) -> Iterator[ValidPoint]:
        skipped, first_skipped, runnable = 0, None, 0
        path = os.path.abspath(file)  # noqa: PTH100 - pathlib is slow here
        for point in points:
            if (identity := (path, point.group, point.zip_index, point.name)) in self._seen:
                continue  # two selectors matched it
            self._seen.add(identity)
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
            where = self._where(first_skipped.point, problem)
            self._add("note", where, f"{message}{first_skipped.point.name}: {problem.cause}")

    def _record(self, verdict: Verdict) -> None:
        for problem in dict.fromkeys(verdict.problems):
            if problem.level == "unfit" and verdict.optional and not verdict.skipped:
                continue  # once its errors are put right, it will be skipped
            level = "error" if problem.level == "unfit" else problem.level
            message = f"{problem.cause}; {problem.fix}"
            # Added here, since other formats share the validator's wording but have no zip groups.
            if re.search("is a list, not (?!a mapping)", problem.cause):
                message += ", or to try each, move the list to a zip_override_NAME section"
            self._add(level, self._where(verdict.point, problem), message).points.append(verdict.point.name)

    def _idle_unsets(self, source: Document) -> None:
        for key in (key for key, value in self.edits if value is None):
            places = [(), *((name,) for name in source.data or ())]
            if not any(place + spelt in source.lines for spelt in _spellings(key) for place in places):
                message = f"--unset {dotted(key)} removes nothing; check it against the file"
                self._add("warning", source.file, message)

    def _add(self, level: str, where: str, message: str) -> Finding:
        return self.findings.setdefault((where, message), Finding(level, where, message))

    def _where(self, point: Point, problem: Problem) -> str:
        key: Key = tuple(int(name) if name.isdecimal() else name for name in problem.key.split("."))
        keys, file = _spellings(key), point.document.file
        in_file = any(section + spelt in point.document.lines for section in point.sections for spelt in keys)
        for edited, value in self.edits:
            if value is not None and (edited in keys or (edited[: len(key)] == key and not in_file)):
                return f"{file}: --set {dotted(edited)}"
        return f"{file}:{point.line(*keys)}"


@functools.lru_cache(maxsize=1024)
def _spellings(key: Key) -> list[Key]:
    """In kebab and snake case, and in either schema."""
    cased = [key, *((*key[:-1], re.sub("[-_]", mark, str(key[-1]))) for mark in "-_")]
    return [*cased, *(old for new in cased for old in (schema1.new_key(new), *schema1.old_keys(new)))]

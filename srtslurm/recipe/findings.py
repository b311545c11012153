"""What is said about a recipe or a cluster file: errors, warnings and notes, each with its place."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from srtslurm.errors import UserError
from srtslurm.rundir.secrets import redact

LEVELS = ("note", "warning", "error")


@dataclass
class Finding:
    level: str  # one of LEVELS
    where: str  # FILE:LINE, or the edit that it is about
    message: str  # the cause, then the fix
    points: list[str] = field(default_factory=list)  # the names of those that it holds for
    key: str = ""  # the setting to change, as the file spells it

    def __str__(self) -> str:
        subject = ""
        if len(self.points) > 1:
            subject = f"{self.points[0]} and {len(self.points) - 1} more: "
        elif self.points:
            subject = f"{self.points[0]}: "
        text = f"{self.where}: {self.level}: {subject}{self.message}"
        if self.key and self.key not in re.split(r"[\s,:;]", f"{self.where} {self.message}"):
            text += f" [{self.key}]"
        return redact(text)


class InvalidRecipeError(UserError):
    """A recipe, an edit or the cluster file has errors. `findings` also holds the notes and warnings."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = by_severity(findings)
        super().__init__("\n".join(map(str, self.findings)))

    def __reduce__(self) -> tuple[type, tuple[list[Finding]]]:
        return type(self), (self.findings,)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Errors come last, where they are seen."""
    return sorted(findings, key=lambda finding: LEVELS.index(finding.level))


def error(where: str, cause: str, fix: str) -> Finding:
    return Finding("error", where, f"{cause}; {fix}")


def refusal(where: str, cause: str, fix: str) -> InvalidRecipeError:
    return InvalidRecipeError([error(where, cause, fix)])

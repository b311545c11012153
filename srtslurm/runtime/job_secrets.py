"""The secrets that a job hands to its steps, and all that must be hidden in what they print."""

from __future__ import annotations

import os
from collections.abc import Iterator

from srtslurm.rundir import secrets, tokens
from srtslurm.rundir.files import read_json, write_json
from srtslurm.rundir.layout import JobDir
from srtslurm.rundir.steps import Job
from srtslurm.runtime.masking import Masker


class JobSecrets:
    def __init__(self, job: Job, folder: JobDir) -> None:
        self._folder = folder
        variables = [
            (name, text)
            for plan in job.plans
            for step in (*plan.steps, *plan.teardown)
            for name, text in step.env.items()
            if "<<secret:" in text or "<<env:" in text
        ]
        named = {(match[1], match[2]) for _, text in variables for match in tokens.PATTERN.finditer(text)}
        self._generated = {
            name: os.urandom(16).hex() for kind, name in named if kind == "secret" and name.startswith(tokens.GENERATED)
        }
        stored = read_json(folder.secrets) if folder.secrets.exists() else {}
        own = {**stored, **self._generated}
        self.by_token: dict[str, str] = {tokens.secret(name): value for name, value in own.items()}
        for kind, name in named:
            if kind == "env" and name in os.environ:
                self.by_token[tokens.from_environment(name)] = os.environ[name]
        hidden = {*own.values(), *secrets.in_environment(os.environ)}  # steps inherit the environment
        for name, text in variables:
            hidden.update(self._secret_parts(name, text))
        self.masker = Masker(hidden)

    def save_generated(self) -> None:
        """The steps' saved scripts read them from there."""
        if self._generated:
            write_json(self._folder.generated_secrets, self._generated, 0o600)

    def _secret_parts(self, name: str, text: str) -> Iterator[str]:
        """A value from the environment is hidden only if the variable that it goes into makes it a secret."""
        filled = tokens.PATTERN.sub(lambda match: self.by_token.get(match[0], match[0]), text)
        values = [self.by_token[match[0]] for match in tokens.PATTERN.finditer(text) if match[0] in self.by_token]
        for secret in secrets.in_variable(name, filled):
            yield secret
            yield from (value for value in values if value in secret)

"""The variables that a batch was submitted with, kept so that a later submission of its jobs gets the same."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.jobs import slurm
from srtslurm.rundir import records
from srtslurm.rundir.layout import RunDir
from srtslurm.rundir.manifest import Batch
from srtslurm.rundir.records import DamagedFileError
from srtslurm.rundir.secrets import is_secret

# These say how to reach Slurm, or name things that end with a login. They always come from whoever submits.
_OF_THE_LOGIN = re.compile(
    r"SLURM_(CONF|CONF_SERVER|JWT)|KRB5CCNAME|SSH_\w+|XDG_(RUNTIME_DIR|SESSION_\w+)|DBUS_\w+|DISPLAY|TMPDIR"
)


@dataclass(frozen=True)
class SavedEnvironment:
    variables: dict[str, str]  # no secrets, and none that the recipes ask for, which may be secrets by any name
    digests: dict[str, str]  # of those that the recipes ask for and that look like settings


def save(path: Path, asked_for: Sequence[str]) -> None:
    variables = {}
    digests = {}
    for name, value in slurm.environment().items():
        if _is_fresh(name, value):
            continue
        if name in asked_for:
            digests[name] = _digest(path, value)
        else:
            variables[name] = value
    records.write(path, SavedEnvironment(variables, digests), 0o600)


def restore(run: RunDir, batch: Batch) -> dict[str, str]:
    """The variables to submit a batch's job with: the saved ones, and the secrets of this process."""
    missing = [name for name in batch.environment if name not in os.environ]
    if missing:
        raise UserError(f"the recipe takes {', '.join(missing)} from the environment; export it")
    if not batch.saved_environment:  # format 1
        return dict(os.environ)
    path = run.path / batch.saved_environment
    try:
        saved = records.read(SavedEnvironment, path)
    except FileNotFoundError:
        return dict(os.environ)
    except DamagedFileError as error:
        raise UserError(f"{error}; remove it to submit with this shell's variables instead") from None
    for name, digest in saved.digests.items():
        if _digest(path, os.environ.get(name, "")) != digest:
            raise UserError(
                f"{name} has changed since the run was submitted, and its measurements would no longer be alike; "
                "export the earlier value, or submit a new run"
            )
    fresh = {
        name: value
        for name, value in slurm.environment().items()
        if name in batch.environment or _is_fresh(name, value)
    }
    return saved.variables | fresh


def _is_fresh(name: str, value: str) -> bool:
    """Whether a variable is read anew at each submission, and never stored."""
    return bool(_OF_THE_LOGIN.fullmatch(name)) or is_secret(name, value)


def _digest(path: Path, value: str) -> str:
    return hashlib.sha256(os.fsencode(path.name + value)).hexdigest()  # the file's random name is the salt

"""Calling Slurm's commands from the login node."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from srtslurm.errors import UserError
from srtslurm.rundir.ledger import TOKEN_VARIABLE, ClusterIdentity
from srtslurm.rundir.status import Status

# Left by an allocation that we are inside. A new job would take them for its own.
INHERITED = re.compile(
    r"(SLURMD?|SRUN|PMIX?)_(?!CONF$|CONF_SERVER$|JWT$).*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)
# Personal defaults that would hide jobs from us, or change what a submission means.
MISLEADING = re.compile(r"(SQUEUE|SACCT|SINFO|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|EXPORT|ERROR)")
_OPTION = re.compile(r"^#SBATCH --([\w-]+)", re.MULTILINE)
# Sites wrap sbatch in scripts that print notices of their own.
_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?$", re.MULTILINE)
GONE = "GONE"  # our word for a job that has ended, and nobody remembers how
# Slurm's final states, to what each means for a point that was still running. Any other state is a live job's.
ENDINGS = {
    "CANCELLED": Status.CANCELLED,
    "TIMEOUT": Status.TIMEOUT,
    "DEADLINE": Status.TIMEOUT,
    "PREEMPTED": Status.PREEMPTED,
    "NODE_FAIL": Status.NODE_FAIL,
    "BOOT_FAIL": Status.NODE_FAIL,
    "OUT_OF_MEMORY": Status.LOST,
    "FAILED": Status.LOST,
    "COMPLETED": Status.LOST,
    GONE: Status.LOST,
}


class SlurmError(UserError):
    """A Slurm command refused."""


class NoAnswerError(SlurmError):
    """Slurm could not be reached, or did not say whether it did as asked."""


class NoSlurmError(SlurmError):
    """This machine belongs to no cluster."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; use a login node, or try the sweep here without GPUs with --local --simulate")


def require() -> None:
    if not shutil.which("sbatch"):
        raise NoSlurmError("sbatch was not found")


def environment(script: str = "", variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables to call Slurm with: these, less those that would mislead it or overrule the script's directives."""
    nested = "SLURM_JOB_ID" in variables
    kept = {name: value for name, value in variables.items() if not _misleads(name, nested)}
    return _without_overruling(kept, script)


@functools.cache
def _misleads(variable: str, nested: bool) -> bool:
    return bool(MISLEADING.fullmatch(variable) or (nested and INHERITED.fullmatch(variable)))


def _without_overruling(variables: Mapping[str, str], script: str) -> dict[str, str]:
    kept = dict(variables)
    for option in _OPTION.findall(script):
        name = "timelimit" if option == "time" else option
        kept.pop("SBATCH_" + name.upper().replace("-", "_"), None)
    return kept


def call(*argv: str, script: str = "", timeout_s: float = 20) -> str:
    """Run a command, and return its standard output alone, since notices on the other stream must never be parsed."""
    return _run(_locate(argv[0]), argv, environment(script), timeout_s, script)


def _locate(name: str) -> str:
    program = shutil.which(name)
    if program is None:
        raise SlurmError(f"{name} was not found")
    return str(Path(program).absolute())


def _run(
    program: str,
    argv: Sequence[str],
    variables: Mapping[str, str],
    timeout_s: float,
    script: str = "",
    cwd: Path | None = None,
) -> str:
    try:
        done = subprocess.run(
            argv,
            executable=program,
            input=script or None,
            stdin=None if script else subprocess.DEVNULL,
            env=variables,
            cwd=cwd,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=timeout_s,
            start_new_session=True,  # Ctrl-C must not stop sbatch between queueing a job and naming it
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{argv[0]} gave no answer in {timeout_s:g} s") from None
    except OSError as error:
        raise SlurmError(f"{argv[0]}: {error.strerror}") from None
    if done.returncode:
        message = "; ".join(done.stderr.strip().splitlines()) or f"{argv[0]} exited with {done.returncode}"
        if "Could not establish a configuration source" in message:
            raise NoSlurmError("Slurm is installed here but not configured")
        if re.search("timed out|Zero Bytes|message receive", message):
            raise NoAnswerError(message)
        raise SlurmError(message)
    return done.stdout


class Sbatch:
    """Submits jobs that share their variables, their working folder, and the jobs that they must run `after`."""

    def __init__(self, variables: Mapping[str, str], cwd: Path, after: Sequence[str], timeout_s: float) -> None:
        self._variables = environment(variables=variables)
        self._cwd = cwd
        self._after = after
        self._timeout_s = timeout_s

    @functools.cached_property
    def _program(self) -> str:
        return _locate("sbatch")  # on our own PATH, whatever the jobs' variables say

    def other_cluster(self, script: str) -> str:
        """The cluster that a job asks for, if it asks for one."""
        return directive(script, "clusters") or self._variables.get("SBATCH_CLUSTERS", "")

    def submit(self, path: str, script: str, token: str) -> tuple[str, str]:
        """Submit the file that holds this script, and return the job's id and, where sbatch names it, its cluster."""
        argv = ["sbatch", *self._options(script, token), path]
        variables = _without_overruling(self._variables, script)
        variables[TOKEN_VARIABLE] = token
        output = _run(self._program, argv, variables, self._timeout_s, cwd=self._cwd)
        ids: list[tuple[str, str]] = _SUBMITTED.findall(output)
        if not ids:
            raise NoAnswerError(f"sbatch printed no job id: {output.strip()!r}")
        return ids[-1]

    def _options(self, script: str, token: str) -> list[str]:
        options = ["--parsable"]
        # The token is in the script's path too. This is for sites whose sbatch runs a copy.
        if directive(script, "comment") is None:
            options.append(f"--comment={token}")
        if self._after:
            conditions = filter(None, [directive(script, "dependency"), ":".join(["afterok", *self._after])])
            options += [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"]
        exported = directive(script, "export")
        if exported is not None:
            kept = [name for name in exported.split(",") if name.upper() not in ("", "NONE", "NIL")]
            options.append("--export=" + ",".join([*kept, f"{TOKEN_VARIABLE}={token}"]))
        return options


def directive(script: str, name: str) -> str | None:
    """The value of one of a script's #SBATCH lines."""
    if f"--{name}" not in script:
        return None
    found = re.search(rf'^#SBATCH --{name}(?:=(?:"(.*)"|(.*)))?$', script, re.MULTILINE)
    if found is None:
        return None
    return found[2] or re.sub(r"\\(.)", r"\1", found[1] or "")


def scancel(job_ids: Sequence[str], cluster: str = "") -> None:
    # One call, since between two a queued job could start on the nodes just freed.
    try:
        call("scancel", *cluster_option(cluster), *job_ids)
    except SlurmError as error:
        if not re.search("already complet|Invalid job id", str(error)):
            raise


def cluster_option(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


@dataclass(frozen=True)
class Controller:
    """What the cluster that this machine belongs to says of itself."""

    identity: ClusterIdentity
    hides_jobs: bool  # from other users, under PrivateData=jobs


def controller() -> Controller:
    text = call("scontrol", "show", "config")
    name = re.search(r"^ClusterName\s*= (\S+)", text, re.MULTILINE)
    if name is None:
        raise SlurmError("scontrol did not name the cluster")
    hosts = re.findall(r"^SlurmctldHost\[\d+\]\s*= (\S+)", text, re.MULTILINE)
    hides_jobs = re.search(r"^PrivateData\s*=.*\bjobs\b", text, re.MULTILINE)
    return Controller(ClusterIdentity(name[1], tuple(hosts)), bool(hides_jobs))

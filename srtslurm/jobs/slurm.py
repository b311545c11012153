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
    overruled = set()
    for option in re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE):
        name = "timelimit" if option == "time" else option
        overruled.add("SBATCH_" + name.upper().replace("-", "_"))
    nested = "SLURM_JOB_ID" in variables
    return {name: value for name, value in variables.items() if name not in overruled and not _misleads(name, nested)}


@functools.cache
def _misleads(variable: str, nested: bool) -> bool:
    return bool(MISLEADING.fullmatch(variable) or (nested and INHERITED.fullmatch(variable)))


def call(
    *argv: str,
    script: str = "",
    timeout_s: float = 20,
    cwd: Path | None = None,
    variables: Mapping[str, str] = os.environ,
) -> str:
    """Run a command, and return its standard output alone, since notices on the other stream must never be parsed."""
    program = shutil.which(argv[0])  # on our own PATH, whatever `variables` says
    if program is None:
        raise SlurmError(f"{argv[0]} was not found")
    try:
        done = subprocess.run(
            argv,
            executable=Path(program).absolute(),
            input=script,
            env=environment(script, variables),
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


def sbatch(
    script: Path, token: str, cwd: Path, variables: Mapping[str, str], timeout_s: float, after: Sequence[str] = ()
) -> tuple[str, str]:
    """Submit a script to run `after` those jobs, and return its id and, where sbatch names it, its cluster."""
    text = script.read_text("utf-8")
    options = ["--parsable"]
    # The token is in the script's path too. This is for sites whose sbatch runs a copy.
    if directive(text, "comment") is None:
        options.append(f"--comment={token}")
    if after:
        conditions = filter(None, [directive(text, "dependency"), ":".join(["afterok", *after])])
        options += [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"]
    exported = directive(text, "export")
    if exported is not None:
        kept = [name for name in exported.split(",") if name.upper() not in ("", "NONE", "NIL")]
        options.append("--export=" + ",".join([*kept, f"{TOKEN_VARIABLE}={token}"]))
    variables = {**variables, TOKEN_VARIABLE: token}
    output = call("sbatch", *options, str(script), script=text, cwd=cwd, variables=variables, timeout_s=timeout_s)
    # Sites wrap sbatch in scripts that print notices of their own.
    ids: list[tuple[str, str]] = re.findall(
        r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?$", output, re.MULTILINE
    )
    if not ids:
        raise NoAnswerError(f"sbatch printed no job id: {output.strip()!r}")
    return ids[-1]


def directive(script: str, name: str) -> str | None:
    """The value of one of a script's #SBATCH lines."""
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

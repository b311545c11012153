"""Calling Slurm's commands from the login node."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from srtslurm.errors import UserError

# Left by an allocation that we are inside. A new job would take them for its own.
INHERITED = re.compile(
    r"(SLURMD?|SRUN|PMIX?)_(?!CONF$|CONF_SERVER$|JWT$).*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)
# Personal defaults that would hide jobs from us, or change what a submission means.
MISLEADING = re.compile(r"(SQUEUE|SACCT|SINFO|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|EXPORT|ERROR)")
# Slurm's final states, to what each means for a point that was still running. Any other state is a live job's.
ENDINGS = {
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_fail",
    "BOOT_FAIL": "node_fail",
    "OUT_OF_MEMORY": "lost",
    "FAILED": "lost",
    "COMPLETED": "lost",
    "GONE": "lost",  # ours: it ended, and nobody remembers how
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


def environment(script: str = "") -> dict[str, str]:
    """Ours, less what would mislead Slurm. SBATCH_* variables beat a script's directives, so those it has go too."""
    options = re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE)
    overruled = {"SBATCH_" + ("timelimit" if name == "time" else name).upper().replace("-", "_") for name in options}
    nested = "SLURM_JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if not (name in overruled or MISLEADING.fullmatch(name) or (nested and INHERITED.fullmatch(name)))
    }


def call(*argv: str, script: str = "", timeout_s: float = 20, cwd: Path | None = None) -> str:
    """Standard output alone, since notices on the other stream must never be parsed."""
    try:
        done = subprocess.run(
            argv,
            input=script,
            env=environment(script),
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
        unsure = re.search("timed out|Zero Bytes|message receive", message)
        raise (NoAnswerError if unsure else SlurmError)(message)
    return done.stdout


def sbatch(script: Path, cwd: Path, timeout_s: float) -> str:
    output = call("sbatch", "--parsable", str(script), script=script.read_text("utf-8"), cwd=cwd, timeout_s=timeout_s)
    # Sites wrap sbatch in scripts that print notices of their own.
    ids: list[str] = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", output, re.MULTILINE)
    if not ids:
        raise NoAnswerError(f"sbatch printed no job id: {output.strip()!r}")
    return ids[-1]


@functools.cache
def knows_segment() -> bool:
    try:
        return "--segment" in call("sbatch", "--help", timeout_s=3)
    except SlurmError:
        return False


def time_limit_s(partitions: str) -> float:
    """The longest job that these partitions (or the default one) all accept. Infinite if Slurm does not say."""
    limits = [float("inf")]
    for limit, _ in _partitions(partitions):
        if match := re.fullmatch(r"(?:(\d+)-)?([\d:]+)", limit):
            seconds = sum(int(part) * 60**place for place, part in enumerate(reversed(match[2].split(":"))))
            limits.append(int(match[1] or 0) * 86400 + seconds)
    return min(limits)


@functools.cache
def architecture(partitions: str) -> str:
    """The `uname -m` of their nodes, if all have the same and Slurm says so."""
    nodes = ",".join(nodes for _, nodes in _partitions(partitions))
    try:
        found = set(re.findall(r"\bArch=(\w+)", call("scontrol", "show", "node", nodes, timeout_s=5) if nodes else ""))
    except SlurmError:
        return ""
    return str(found.pop()) if len(found) == 1 else ""


@functools.cache
def _partitions(names: str) -> list[tuple[str, str]]:
    """The time limit and nodes of each of these partitions, or of the default one."""
    try:
        listing = call("sinfo", "--noheader", "--all", "--format=%P %l %N", timeout_s=3)
    except SlurmError:
        return []
    return [
        (limit, nodes)
        for name, default, limit, nodes in re.findall(r"^(\S+?)(\*?) (\S+) (\S+)$", listing, re.MULTILINE)
        if name in names.split(",") or (default and not names)
    ]

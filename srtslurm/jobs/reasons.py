"""Slurm's reasons for keeping a job queued that waiting does not clear."""

import re

from srtslurm.rundir.state import Cause

_AGAIN = "then `submit --extend` the run after cancelling this job"
# Limits for a job or a node are about this job alone. Those for a user or a group clear as other jobs end.
_LASTING = {
    r"(QOS|Assoc)MaxWallDurationPerJobLimit|PartitionTimeLimit": (
        "its time limit is longer than is allowed",
        f"lower slurm.time_limit, or choose another partition or QOS; {_AGAIN}",
    ),
    r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|MaxMemPerLimit": (
        "it asks for more than one job may have",
        f"choose a smaller point, or another QOS; {_AGAIN}",
    ),
    r"QOSMin\w+": ("it asks for less than its QOS requires", f"choose another QOS; {_AGAIN}"),
    r"PartitionConfig|BadConstraints": (
        "no nodes of its partition fit what it asks for",
        f"check the partition, GPUs, constraint and segment; {_AGAIN}",
    ),
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed": (
        "its account or QOS may not be used there",
        f"choose another; {_AGAIN}",
    ),
    r"Reservation(Deleted|Invalid)": (
        "its reservation has ended or does not exist",
        f"choose another, or none; {_AGAIN}",
    ),
    r"DependencyNeverSatisfied": ("a job that it depends on has failed", "cancel the run, and resume it"),
    r"JobHeld(User|Admin)|JobHoldMaxRequeue|.*requeued[ _](in[ _])?held([ _]state)?": (
        "it is held",
        "release it with `scontrol release`, or cancel the run and resume it",
    ),
}


def lasting_cause(reason: str) -> Cause | None:
    """Why a job with this reason will not start until somebody acts."""
    for pattern, (cause, fix) in _LASTING.items():
        if re.fullmatch(pattern, reason):
            return Cause(error=f"it will never start as it is: {cause} ({reason})", fix=fix)
    return None

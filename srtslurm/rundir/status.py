"""What can become of a point or a measurement."""

from enum import Enum


class Status(str, Enum):
    # Not ended.
    PENDING = "pending"  # not submitted yet
    QUEUED = "queued"
    RUNNING = "running"
    UNKNOWN = "unknown"  # whoever runs it cannot be asked from here

    OK = "ok"
    FAILED = "failed"
    LOST = "lost"  # the supervisor vanished

    # The job was ended from outside.
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    NODE_FAIL = "node_fail"

    # The measurement ran, and its figures are not to be trusted.
    FAILED_REQUESTS = "failed_requests"
    LENGTH_MISMATCH = "length_mismatch"
    HOOK_FAILED = "hook_failed"
    CLIENT_LIMITED = "client_limited"
    UNRELIABLE_TPOT = "unreliable_tpot"  # the stream does not say when its tokens were made
    TOO_FEW_REQUESTS = "too_few_requests"  # the stated concurrency could never be reached
    INVALID = "invalid"  # by the rules of the benchmark's own client
    DISRUPTED = "disrupted"  # the deployment was not whole, or not ours alone

    CHECK_FAILED = "check_failed"  # an evaluation ran to its end, and the model did not pass

    # Its file is gone, or damaged.
    MISSING = "missing"
    UNREADABLE = "unreadable"

    def __str__(self) -> str:
        return self.value

    @property
    def ended(self) -> bool:
        return self not in (Status.PENDING, Status.QUEUED, Status.RUNNING, Status.UNKNOWN)

    @property
    def interrupted(self) -> bool:
        return self in (Status.CANCELLED, Status.TIMEOUT, Status.PREEMPTED, Status.NODE_FAIL)

    @property
    def finished(self) -> bool:
        """Whether a measurement with this status has given its answer, so that it is never repeated."""
        return self in (Status.OK, Status.CHECK_FAILED)

"""Which role limited a measurement, and which topology to try next.

The prediction matches the two roles' rates, as tuning does. In a closed loop, the number of users limits it too.
"""

from typing import NamedTuple

from srtslurm.results.files import Row
from srtslurm.tuning.matching import WorkerRate, match

SATURATED = 0.7  # a mean over ramp-up and drain too, so a role that is full in between stays well short of 1
BACKLOG = 0.15  # with this share of the users in its queue, a role is full even if it was used only half
WORTH_A_JOB = 1.05
BATCH_COST = 0.4  # a decode step is taken to lengthen with this power of its batch


class RoleUsage(NamedTuple):
    role: str
    workers: int
    gpus_per_worker: float
    use: float  # the share of its capacity that was taken
    queued: float | None

    def is_full(self, users: int) -> bool:
        return self.use >= SATURATED or (self.use >= 0.5 and (self.queued or 0) >= BACKLOG * users)

    def queue_text(self) -> str:
        return "" if self.queued is None else f" with {self.queued:,.0f} queued"


def advise(row: Row, labels: Row) -> Row:
    """The columns `bottleneck`, `next_topology` and `advice`; none where the roles' load was not measured."""
    users = row["concurrency"]
    decoding = _decoding(row)
    if row["status"] != "ok" or "prefill_busy" not in row or not users or decoding is None or "isolated" in labels:
        return {}
    if not labels.get("total_gpus"):
        return {}
    uses = _decode_uses(row, labels, decoding)
    if not uses:
        return {}
    fullest = max(uses, key=uses.__getitem__)
    prefill = _usage("prefill", row["prefill_busy"], row, labels)
    decode = _usage("decode", uses[fullest], row, labels)
    evidence = (
        f"prefill {prefill.use:.0%} busy{prefill.queue_text()}, "
        f"decode {fullest} {decode.use:.0%} full{decode.queue_text()}"
    )
    columns: Row = {"decode_full": uses[fullest], "bottleneck": "neither", "next_topology": None}
    limit = prefill if prefill.use > decode.use else decode
    if not limit.is_full(users):
        return columns | {"advice": f"{evidence}: neither is full; {_when_neither_is_full(row, labels)}"}
    columns["bottleneck"] = limit.role
    gain, prefills, decodes = _best_topology(prefill, decode, users, decoding)
    if gain < WORTH_A_JOB:
        return columns | {"advice": f"{evidence}: {limit.role}-bound; no nearby ratio should do better"}
    topology = f"{prefills}p{decodes}d"
    advice = f"{evidence}: {limit.role}-bound; try {topology} (an estimated {gain - 1:+.0%} per GPU)"
    return columns | {"next_topology": topology, "advice": advice}


def most_telling(rows: list[Row]) -> list[Row]:
    """Of one load's rows, that at which the balance matters most: its search's answer, or its highest throughput."""
    measured = [row for row in rows if row["status"] == "ok" and isinstance(row.get("output_throughput"), int | float)]
    return sorted(measured, key=lambda row: (row.get("answer", False), row["output_throughput"]))[-1:]


def _when_neither_is_full(row: Row, labels: Row) -> str:
    """A search has already raised the concurrency as far as it may."""
    if row.get("at_search_bound"):
        return "raise the search's max_concurrency"
    if labels.get("search") and (row.get("answer") or not row.get("slo_met")):
        return "the search's limits, not the balance, hold it here"
    return "raise the concurrency"


def _decoding(row: Row) -> float | None:
    """The mean number of requests past their first token. The client's figures give it exactly, by Little's law."""
    if row.get("request_throughput") and row.get("mean_e2el_ms") and row.get("mean_ttft_ms"):
        return float(row["request_throughput"] * (row["mean_e2el_ms"] - row["mean_ttft_ms"]) / 1000)
    return row.get("decode_running_requests")


def _decode_uses(row: Row, labels: Row, decoding: float) -> dict[str, float]:
    """How full each of decode's two limits was, where that is known."""
    uses = {}
    if "decode_kv_usage" in row:
        uses["KV cache"] = min(1.0, row["decode_kv_usage"])
    if cap := labels.get("decode_max_batch"):
        uses["batch"] = min(1.0, decoding / (cap * labels["decode_workers"]))
    return uses


def _usage(role: str, use: float, row: Row, labels: Row) -> RoleUsage:
    workers = labels[f"{role}_workers"]
    gpus_per_worker = labels[f"{role}_gpus"] / workers
    return RoleUsage(role, workers, gpus_per_worker, max(use, 0.001), row.get(f"{role}_queued_requests"))


def _best_topology(prefill: RoleUsage, decode: RoleUsage, users: int, decoding: float) -> tuple[float, int, int]:
    """Resize one role, by at most a factor of two: further from what was measured, the estimate is a guess."""
    # Some engines list a request in both queues while it waits for prefill, so only the limiting one counts.
    limit = max(prefill, decode, key=lambda usage: usage.use)
    queued = min(limit.queued or 0, max(0, users - decoding))

    measured_gpus = prefill.workers * prefill.gpus_per_worker + decode.workers * decode.gpus_per_worker

    def rate(usage: RoleUsage, slowdown: float = 1) -> WorkerRate:
        """What a worker of this role could serve, as a share of what the whole deployment served."""
        return WorkerRate(usage.gpus_per_worker, limit.use / usage.use / usage.workers / slowdown)

    def gain(prefills: int, decodes: int) -> float:
        slowdown = (decode.workers / decodes) ** BATCH_COST
        matched = match(rate(prefill), rate(decode, max(1, slowdown)), prefills, decodes)
        users_allow = users / max(1, users - queued + decoding * (slowdown - 1))
        return float(min(matched.requests_per_s, users_allow) * measured_gpus / matched.gpus)

    options = [(count, decode.workers) for count in _nearby(prefill.workers)]
    options += [(prefill.workers, count) for count in _nearby(decode.workers)]
    return max((gain(*option), *option) for option in options)


def _nearby(workers: int) -> range:
    return range((workers + 1) // 2, 2 * workers + 1)

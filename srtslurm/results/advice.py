"""Which role limited a measurement, and which topology to try next.

The prediction is bottleneck analysis of a closed loop: throughput is held down by whichever comes first of prefill's
capacity, decode's capacity, and the number of users.
"""

from dataclasses import dataclass

from srtslurm.results.files import Row

SATURATED = 0.7  # a mean over ramp-up and drain too, so a role that is full in between stays well short of 1
BACKLOG = 0.15  # with this share of the users in its queue, a role is full even if its mean use is lower
WORTH_A_JOB = 1.05
BATCH_COST = 0.4  # a decode step is taken to lengthen with this power of its batch


@dataclass(frozen=True)
class Pool:
    workers: int
    gpus_per_worker: float
    use: float  # the share of its capacity that was taken
    queued: float


def advise(row: Row, labels: Row) -> Row:
    """The columns `bottleneck`, `next_topology` and `advice`; none where the roles' load was not measured."""
    if row["status"] != "ok" or "prefill_busy" not in row or not row["concurrency"]:
        return {}
    running, cap = _decoding(row), labels.get("decode_max_batch")
    if running is None:
        return {}
    uses = {"KV cache": row.get("decode_kv_usage"), "batch": cap and running / (cap * labels["decode_workers"])}
    known = {name: min(1.0, use) for name, use in uses.items() if use is not None}
    if not known:
        return {}
    fullest = max(known, key=known.__getitem__)
    prefill, decode = _pool("prefill", row["prefill_busy"], row, labels), _pool("decode", known[fullest], row, labels)
    evidence = f"prefill {prefill.use:.0%} busy{_queue('prefill', row)}"
    evidence += f", decode {fullest} {decode.use:.0%} full{_queue('decode', row)}"
    role, topology, advice = "neither", None, "raise the concurrency"
    limit = max(prefill, decode, key=lambda pool: pool.use)
    if limit.use >= SATURATED or (limit.use >= 0.5 and limit.queued >= BACKLOG * row["concurrency"]):
        role, advice = "prefill" if prefill.use > decode.use else "decode", "no nearby ratio should do better"
        gain, prefills, decodes = _best_topology(prefill, decode, row["concurrency"], running)
        if gain >= WORTH_A_JOB:
            topology = f"{prefills}p{decodes}d"
            advice = f"try {topology} (an estimated {gain - 1:+.0%} per GPU)"
    advice = f"{evidence}: {'neither is full' if role == 'neither' else role + '-bound'}; {advice}"
    return {"decode_full": known[fullest], "bottleneck": role, "next_topology": topology, "advice": advice}


def _decoding(row: Row) -> float | None:
    """The mean number of requests past their first token. The client's figures give it exactly, by Little's law."""
    rate, whole_ms, first_ms = (row.get(key) for key in ("request_throughput", "mean_e2el_ms", "mean_ttft_ms"))
    return rate * (whole_ms - first_ms) / 1000 if rate and whole_ms and first_ms else row.get("decode_running_requests")


def _queue(role: str, row: Row) -> str:
    queued = row.get(f"{role}_queued_requests")
    return "" if queued is None else f" with {queued:,.0f} queued"


def _pool(role: str, use: float, row: Row, labels: Row) -> Pool:
    workers = labels[f"{role}_workers"]
    return Pool(workers, labels[f"{role}_gpus"] / workers, max(use, 0.001), row.get(f"{role}_queued_requests", 0))


def _best_topology(prefill: Pool, decode: Pool, users: int, decoding: float) -> tuple[float, int, int]:
    """Resize one role, by at most a factor of two: further from what was measured, the estimate is a guess."""
    # Some engines list a request in both queues while it waits for prefill, so only the limiting one counts.
    queued = min(max(prefill, decode, key=lambda pool: pool.use).queued, max(0, users - decoding))
    full = max(prefill.use, decode.use)

    def gpus(prefills: int, decodes: int) -> float:
        return prefills * prefill.gpus_per_worker + decodes * decode.gpus_per_worker

    def gain(prefills: int, decodes: int) -> float:
        slowdown = (decode.workers / decodes) ** BATCH_COST
        speedup = min(
            prefills / prefill.workers * full / prefill.use,
            decodes / decode.workers * full / decode.use / max(1, slowdown),
            users / max(1, users - queued + decoding * (slowdown - 1)),
        )
        return float(speedup * gpus(prefill.workers, decode.workers) / gpus(prefills, decodes))

    options = [(count, decode.workers) for count in _nearby(prefill.workers)]
    options += [(prefill.workers, count) for count in _nearby(decode.workers)]
    return max((gain(*option), *option) for option in options)


def _nearby(workers: int) -> range:
    return range((workers + 1) // 2, 2 * workers + 1)

"""Whether a measurement's figures can be trusted. Each check returns its reason if they cannot."""

import math

from srtslurm.loadgen.result import Result

FAILURE_SHARE = 0.01  # of the requests; past this, a measurement is not ok
FAILED_TIME_SHARE = 0.03  # one stream that hangs is one failure, but it takes a slot out of the whole measurement
TPOT_ERROR = 0.05
RATE_SHORTFALL = 0.05


def failed_requests(result: Result) -> str | None:
    """Too many requests failed, or some were never sent."""
    sent = result["completed"] + result["failed"]
    unsent = 0 if result.get("steady") else result["num_prompts"] - sent
    if result["failed"] <= FAILURE_SHARE * sent and result["failed_time_share"] <= FAILED_TIME_SHARE and not unsent:
        return None
    reason = f"{result['failed']} of {sent} requests failed"
    if unsent:
        reason += f", and {unsent} more were not sent"
    kinds = [f"{count} {kind}: {result['error_examples'][kind]}" for kind, count in result["errors"].items()]
    return f"{reason} ({'; '.join(kinds)})"


def length_mismatch(result: Result) -> str | None:
    """The server counted the prompts differently. It may add a start token, or trim a space."""
    if not result["completed"]:
        return None
    intended = result["total_input_tokens"] / result["completed"]
    counted = result["server_input_tokens"] / result["completed"]
    if counted and abs(counted - intended) <= 3 + 0.01 * intended:
        return None
    found = f"the server counted {counted:.0f}" if counted else "the server reports no count"
    return (
        f"prompts were meant to have {intended:.0f} tokens, but {found}; "
        "use the served model's tokenizer and chat template, or skip the length check"
    )


def too_few_requests(result: Result, concurrency: int) -> str | None:
    if result["num_prompts"] >= concurrency:
        return None
    return f"{result['num_prompts']} requests cannot fill a concurrency of {concurrency}; send more, or lower it"


def unreliable_tpot(result: Result) -> str | None:
    """The streams do not say when their tokens were made."""
    if result["held_back_share"] <= TPOT_ERROR:
        return None
    return (
        f"about {result['held_back_share']:.0%} of each answer came with its first token, so TPOT is too low and "
        "TTFT too high; turn off any proxy's buffering and any parser that holds text back, "
        "or lower the stream interval"
    )


def caveat(result: Result, request_rate: float | None) -> str | None:
    """What a reader should know of figures that are right."""
    notes = []
    achieved = result["achieved_request_rate"]
    scheduled = result["scheduled_request_rate"]
    if request_rate and achieved and scheduled and achieved < (1 - RATE_SHORTFALL) * scheduled:
        notes.append(f"the request rate of {request_rate:g} a second was not reached: {achieved:.3g} were sent")
    if result["first_chunk_tokens"] >= 2:
        notes.append(f"the first chunk held {result['first_chunk_tokens']:.0f} tokens, which TTFT waited for")
    return "; ".join(notes) or None


def client_limited(result: Result) -> str | None:
    """The client's own delays are large enough to show in the figures."""
    if not result["completed"]:
        return None
    # Timers are a few milliseconds late on any busy machine. That counts only where a process had no time to spare.
    saturated = result["client_busy"] > 0.9 and result["duration"] > 1
    usual_lag_ms = 0 if saturated else 10
    visible_lag_ms = min(0.05 * result["mean_ttft_ms"], result["mean_itl_ms"] or math.inf)
    read_late = result["loop_lag_mean_ms"] > max(usual_lag_ms, visible_lag_ms)
    paused = result["loop_lag_p99_ms"] > max(200, 0.25 * result["p99_ttft_ms"])
    sent_late = result["start_lag_mean_ms"] > max(50, 0.25 * result["mean_e2el_ms"])  # a fifth of the slots stood empty
    if not (read_late or paused or sent_late):
        return None
    return (
        f"the client read {result['loop_lag_mean_ms']:.1f} ms late ({result['loop_lag_p99_ms']:.0f} at p99), "
        f"sent {result['start_lag_mean_ms']:.0f} ms late and was {result['client_busy']:.0%} busy; "
        "give it more cores, or a machine of its own"
    )

"""What a running point is doing, in a few words."""

from srtslurm.rundir.state import Phase, Progress, State


def activity(state: State) -> str:
    if not state.timeline:
        return ""
    current = state.timeline[-1]
    text = str(current.phase)
    if current.concurrency:
        text += f" at concurrency {current.concurrency}"
    if state.progress and current.phase in (Phase.WARMUP, Phase.MEASURE):
        return f"{text}: {_describe_progress(state.progress)}"
    if state.waiting_for and not current.concurrency:
        return f"{text}, waiting for {state.waiting_for}"
    return text


def _describe_progress(progress: Progress) -> str:
    if progress.planned:
        parts = [f"{progress.done:,} of {progress.planned:,} requests"]
    else:
        parts = [f"{progress.done:,} requests"]
    if progress.failed:
        parts.append(f"{progress.failed:,} failed")
    if progress.tokens_per_s:
        parts.append(f"{progress.tokens_per_s:,.0f} tokens/s")
    if progress.left_s is not None:
        parts.append(f"about {_duration(progress.left_s)} left")
    return ", ".join(parts)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min"

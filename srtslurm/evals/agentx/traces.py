"""Reduces recorded sessions to what a prefix cache sees of them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from srtslurm.errors import UserError, why_unreadable

LONGEST_PAUSE_S = 300  # the client cuts a session's longer pauses to this


@dataclass(frozen=True)
class SessionCall:
    time_s: float  # from the session's first call, as recorded
    # Between the start of the call before and this one, the agent paused, or waited for so many tokens of a reply.
    pause_s: float
    awaited_s: float
    awaited_tokens: float
    segment: int  # the last one of its prompt, or -1 if the prompt is shorter than a block
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class RecordedSession:
    """A trace's prompts as a tree of segments. A prompt is the path from a root to one segment."""

    parents: list[int]  # of each segment, or -1
    tokens: list[int]  # of each segment
    opening: list[int]  # the segments ahead of the client's marker, which all plays of this trace share
    calls: list[SessionCall]  # in order of time

    @property
    def longest_call(self) -> int:
        return max(call.input_tokens + call.output_tokens for call in self.calls)


@dataclass(frozen=True)
class Corpus:
    sessions: list[RecordedSession]

    def within(self, context: int | None) -> Corpus:
        """The client leaves out a whole trace if one of its calls outgrows the context."""
        if not context:
            return self
        return Corpus([session for session in self.sessions if session.longest_call <= context])


def read_corpus(files: Iterable[Path]) -> Corpus:
    """Read files of one trace each, or of one on each line."""
    sessions = []
    for path in files:
        try:
            sessions += [_session(trace) for trace in _traces(path)]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"not a trace in AgentX's format: {why_unreadable(error)}"
            raise UserError(f"{path}: {cause}; mend or remove it") from None
    return Corpus([session for session in sessions if session.calls])


def trace_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.json"))


def _traces(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix == ".json":
        yield _parse(path.read_bytes())
        return
    with path.open("rb") as lines:
        yield from (_parse(line) for line in lines if line.strip())


def _parse(text: bytes) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is neither a time nor a count")

    return json.loads(text, parse_constant=refuse)


def _timed_calls(trace: dict[str, Any]) -> list[tuple[float, dict[str, Any]]]:
    calls = []
    for entry in trace["requests"]:
        if entry["type"] != "subagent":
            calls.append((entry["t"], entry))
            continue
        for call in entry["requests"]:
            is_relative = call["t"] < entry["t"]
            calls.append((entry["t"] + call["t"] if is_relative else call["t"], call))
    return sorted(calls, key=lambda timed: timed[0])


def _session(trace: dict[str, Any]) -> RecordedSession:
    block = trace["block_size"]
    timed = _timed_calls(trace)
    prompts = [(call.get("hash_ids") or [])[: call["in"] // block] for _, call in timed]
    root = _Segment([], None)
    opening_blocks = (trace.get("tool_tokens", 0) + trace.get("system_tokens", 0)) // block
    opening = root.insert(prompts[0][:opening_blocks] if prompts else [])
    ends = [root.insert(prompt) for prompt in prompts]
    segments = list(root.descendants())
    numbers: dict[_Segment | None, int] = {segment: number for number, segment in enumerate(segments)}
    numbers[root] = -1

    calls = []
    first_s = timed[0][0] if timed else 0
    previous: dict[str, Any] = {}
    previous_s = first_s
    for (start_s, call), end in zip(timed, ends):
        reply_s = previous.get("api_time") or 0
        awaited_s = min(start_s - previous_s, reply_s)
        calls.append(
            SessionCall(
                time_s=start_s - first_s,
                pause_s=min(start_s - previous_s - awaited_s, LONGEST_PAUSE_S),
                awaited_s=awaited_s,
                awaited_tokens=previous["out"] * awaited_s / reply_s if reply_s else 0,
                segment=numbers[end],
                input_tokens=call["in"],
                output_tokens=call["out"],
            )
        )
        previous = call
        previous_s = start_s
    return RecordedSession(
        parents=[numbers[segment.parent] for segment in segments],
        tokens=[len(segment.hashes) * block for segment in segments],
        opening=[numbers[segment] for segment in opening.path()],
        calls=calls,
    )


@dataclass(eq=False)
class _Segment:
    """A node of a radix tree. Whole slices are compared, since a corpus has hundreds of millions of hashes."""

    hashes: list[int]
    parent: _Segment | None
    children: dict[int, _Segment] = field(default_factory=dict)

    def insert(self, prompt: list[int]) -> _Segment:
        """Return the segment at which a prompt ends. Later prompts split segments, but never move an end."""
        segment = self
        position = 0
        while position < len(prompt):
            child = segment.children.get(prompt[position])
            if child is None:
                child = _Segment(prompt[position:], segment)
                segment.children[prompt[position]] = child
            ahead = prompt[position : position + len(child.hashes)]
            if ahead != child.hashes:
                child = segment._split(child, _common_length(ahead, child.hashes))
            position += len(child.hashes)
            segment = child
        return segment

    def _split(self, child: _Segment, length: int) -> _Segment:
        head = _Segment(child.hashes[:length], self)
        child.hashes = child.hashes[length:]
        child.parent = head
        head.children[child.hashes[0]] = child
        self.children[head.hashes[0]] = head
        return head

    def descendants(self) -> Iterator[_Segment]:
        waiting = list(self.children.values())
        while waiting:
            segment = waiting.pop()
            waiting += segment.children.values()
            yield segment

    def path(self) -> Iterator[_Segment]:
        segment = self
        while segment.parent:
            yield segment
            segment = segment.parent


def _common_length(first: list[int], second: list[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second)):
        if one != other:
            return position
    return min(len(first), len(second))

"""Predicts the prefix cache's hit rate, by playing the traces' hashes through a cache that evicts the least recent.

All workers count as one cache, as they do behind a router that follows sessions.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from srtslurm.evals.agentx.traces import Corpus, RecordedSession, SessionCall

CLIFF_SHARE = 0.8  # the cliff is where fewer than this share of the possible hits are left
_LONGEST_IDLE_S = 10  # the client skips ahead when no lane has a call due for longer
_MOST_LANES = 128  # more are judged by this many, in a cache that is smaller in proportion
_FURTHEST_CLIFF = 1 << 16
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Schedule:
    duration_s: float
    warmup_calls: int  # on each lane
    # How long the deployment takes for each token of a reply. Without it, replies take their recorded time.
    seconds_per_token: float | None = None

    def delay_s(self, call: SessionCall) -> float:
        """From the start of the call before. A fast server bunches a session's calls, which keeps them in the cache."""
        if self.seconds_per_token is None:
            return call.pause_s + call.awaited_s
        return call.pause_s + call.awaited_tokens * self.seconds_per_token


@dataclass(frozen=True)
class HitRates:
    predicted: float
    possible: float  # in a cache that never evicts

    @property
    def past_cliff(self) -> bool:
        return self.predicted < CLIFF_SHARE * self.possible


def hit_rates(corpus: Corpus, schedule: Schedule, lanes: int, capacity_tokens: float) -> HitRates:
    played = min(lanes, _MOST_LANES)
    cache = _PrefixCache(capacity_tokens * played / lanes)
    seen: set[_Key] = set()
    sent = hits = possible = 0.0
    for play, call, measured in _Player(corpus, schedule, played).calls():
        path = play.path(call)
        found = cache.serve(path, call)
        if measured:
            sent += call.input_tokens
            hits += found
            possible += sum(tokens for key, tokens in path if key in seen)
        seen.update(key for key, _ in path)
    return HitRates(hits / (sent or 1), possible / (sent or 1))


def find_cliff(corpus: Corpus, schedule: Schedule, capacity_tokens: float) -> int | None:
    """The fewest lanes that are past the cliff, to within 3%, or None if no number of them is."""
    below = 0
    above = 1
    while not hit_rates(corpus, schedule, above, capacity_tokens).past_cliff:
        if above >= _FURTHEST_CLIFF:
            return None
        below = above
        above *= 2
    while above - below > max(1, 0.03 * above):
        middle = (below + above) // 2
        if hit_rates(corpus, schedule, middle, capacity_tokens).past_cliff:
            above = middle
        else:
            below = middle
    return above


def describe_cliff(cliff: int, capacity_tokens: float) -> str:
    return f"the sessions are predicted to outgrow the GPUs' KV cache of {capacity_tokens:,.0f} tokens at {cliff} lanes"


_Key = tuple[int, int]  # whose it is, and its segment
_Path = list[tuple[_Key, int]]  # each segment of a prompt from the first, with its tokens


@dataclass(frozen=True)
class _Play:
    """One playing of a trace. Its marker keeps all but the trace's opening apart from other plays."""

    number: int
    trace: int
    session: RecordedSession

    def path(self, call: SessionCall) -> _Path:
        path = []
        segment = call.segment
        while segment >= 0:
            owner = -1 - self.trace if segment in self.session.opening else self.number
            path.append(((owner, segment), self.session.tokens[segment]))
            segment = self.session.parents[segment]
        return path[::-1]


class _Player:
    """Orders the lanes' calls as the client does."""

    def __init__(self, corpus: Corpus, schedule: Schedule, lanes: int) -> None:
        self._sessions = corpus.sessions
        self._schedule = schedule
        self._numbers = itertools.count()
        first_plays = [self._next_play() for _ in range(lanes)]
        self._lanes = [self._lane(play) for play in first_plays]

    def calls(self) -> Iterator[tuple[_Play, SessionCall, bool]]:
        """Each call, and whether it is measured."""
        for _ in range(1 + self._schedule.warmup_calls):  # the first primes the cache
            for lane in self._lanes:
                _, play, call = next(lane)
                yield play, call, False
        due = []
        for index, lane in enumerate(self._lanes):
            delay_s, play, call = next(lane)
            due.append((delay_s, index, play, call))
        heapq.heapify(due)
        now_s = due[0][0]
        elapsed_s = 0.0
        while elapsed_s < self._schedule.duration_s:
            _, index, play, call = due[0]
            yield play, call, True
            delay_s, play, call = next(self._lanes[index])
            heapq.heapreplace(due, (now_s + delay_s, index, play, call))
            elapsed_s += min(due[0][0] - now_s, _LONGEST_IDLE_S)
            now_s = due[0][0]

    def _next_play(self) -> _Play:
        number = next(self._numbers)
        trace = number % len(self._sessions)
        return _Play(number, trace, self._sessions[trace])

    def _lane(self, play: _Play) -> Iterator[tuple[float, _Play, SessionCall]]:
        """A lane's calls, each with the time since the one before. It joins its first trace in the middle half."""
        share = 0.25 + 0.5 * ((play.number + 1) * _GOLDEN_RATIO % 1)
        calls = play.session.calls
        earlier = sum(call.time_s <= share * calls[-1].time_s for call in calls)
        calls = calls[earlier - 1 :]
        while True:
            yield 1, play, calls[0]  # time must pass, even if a trace has a single call
            for call in calls[1:]:
                yield self._schedule.delay_s(call), play, call
            play = self._next_play()
            calls = play.session.calls


class _PrefixCache:
    def __init__(self, capacity_tokens: float) -> None:
        self._free = capacity_tokens
        self._held: OrderedDict[_Key, float] = OrderedDict()  # the tokens left of each segment, oldest first
        self._replies = itertools.count(-1, -1)

    def serve(self, path: _Path, call: SessionCall) -> float:
        """Return how many of a prompt's leading tokens are here, and then store all of them."""
        found = 0.0
        for key, tokens in path:
            held = self._held.get(key, 0)
            found += held
            if held < tokens:
                break
        # The client throws each reply away, so its tokens take room and are never asked for.
        self._store((0, next(self._replies)), call.input_tokens - sum(size for _, size in path) + call.output_tokens)
        for key, tokens in reversed(path):  # engines evict a prompt from its end
            self._store(key, tokens)
        while self._free < 0 and self._held:
            self._evict()
        return found

    def _store(self, key: _Key, tokens: float) -> None:
        self._free += self._held.pop(key, 0) - tokens
        self._held[key] = tokens

    def _evict(self) -> None:
        key = next(iter(self._held))
        if self._held[key] > -self._free:
            self._held[key] += self._free
            self._free = 0
        else:
            self._free += self._held.pop(key)

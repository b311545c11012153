"""One streamed answer: when its tokens came, whether it was whole, and how far its timing can be trusted."""

from dataclasses import dataclass, field

from srtslurm.loadgen import events
from srtslurm.loadgen.events import StreamedChoice, TokenUsage

SAMPLED_CHUNKS = 4  # after the first read, this many show how much text a chunk holds
CLOSING_EVENTS = 3  # the finish reason, the usage and [DONE]
FASTEST_TPOT_S = 0.0001  # tokens that come faster than this were made earlier
INSTANT_S = 0.0005  # for each token, from the request on: no model is as quick, so there is nothing to hide
JITTER_S = 0.01  # any busy machine holds tokens back for this long


class RequestFailedError(Exception):
    def __init__(self, kind: str, detail: object) -> None:
        super().__init__(kind)
        self.kind = kind
        self.detail = detail.decode(errors="replace") if isinstance(detail, bytes | bytearray) else str(detail)


@dataclass(slots=True)
class ChunkLog:
    """The chunks of all of a process's streams, since they were last added up."""

    gaps: list[float] = field(default_factory=list)  # before each chunk of a timed stream but its first
    untimed: int = 0  # all other chunks


@dataclass(slots=True)
class Answer:
    log: ChunkLog
    wanted: int  # tokens
    timed: bool  # each chunk is read as it comes, so that the gaps between them are known

    first: float = 0
    last: float = 0
    chunks: int = 0
    finished: bool = False  # a chunk gave a finish reason
    done: bool = False  # [DONE] came
    prompt_tokens: int = 0
    output_tokens: int | None = None

    # These tell how many tokens the server had made by the time of `first`.
    silent_chunks: int = 0  # of a chat, before any with text
    first_chunks: int = 0  # in the first read
    first_text: int = 0  # their characters
    first_usage: int = 0  # their tokens, if the server said
    sampled_chunks: int = 0
    sampled_text: int = 0
    blank_opening: bool = False  # the first chunk had no text, and no usage to say whether it was a token
    second: float = 0  # when the chunk after such a one came
    blank_ending: bool = False  # the finish reason came without text

    @property
    def under_way(self) -> bool:
        """Whether the first token has certainly come."""
        return self.chunks > 1 or (self.chunks == 1 and not self.blank_opening)

    @property
    def past_opening(self) -> bool:
        """Whether further ordinary chunks need only be counted."""
        return self.sampled_chunks >= SAMPLED_CHUNKS

    def read(self, block: bytes, now: float) -> bool:
        """Take a block of events. Return whether the last was an ordinary chunk without usage."""
        if b"\n\n" not in block:
            return self._read_each(block, now)
        while block and not self.past_opening:
            event, _, block = block.partition(b"\n\n")
            self._read_each(event, now)
        closing: list[bytes] = []
        if block.endswith(b"[DONE]"):
            block, *closing = block.rsplit(b"\n\n", CLOSING_EVENTS)
        if chunks := events.decode_ordinary_chunks(block):
            self._take_usage(chunks[-1].usage)
            self.count(len(chunks), now)
        else:
            self._read_each(block, now)
        for event in closing:
            self._read_each(event, now)
        return False

    def count(self, chunks: int, now: float) -> None:
        """Take ordinary chunks that came in one read."""
        if self.timed:
            self.log.gaps.append(now - self.last)
            if chunks > 1:
                self.log.gaps.extend([0.0] * (chunks - 1))
        else:
            self.log.untimed += chunks
        self.chunks += chunks
        self.last = now

    def conclude(self) -> int:
        """Return the number of tokens in an answer that has ended, or raise if it is not what was asked for."""
        tokens = self.output_tokens
        if not self.chunks or tokens == 0:
            raise RequestFailedError("no_tokens", "the answer held no streamed token")
        if tokens is None:
            if self.chunks < self.wanted:
                detail = f"{self.chunks} chunks for {self.wanted} tokens, and no usage to count by"
                raise RequestFailedError("too_few_tokens", detail)
            tokens = self.wanted
        if tokens < self.wanted:
            detail = f"{tokens} of {self.wanted} tokens; the server must honour ignore_eos"
            raise RequestFailedError("too_few_tokens", detail)
        if tokens > 2 * self.wanted + 64:  # speculative decoding may overshoot a little
            raise RequestFailedError("too_many_tokens", f"{tokens} tokens where max_tokens was {self.wanted}")
        if self.second:
            self._settle_opening(tokens)
        self.output_tokens = tokens
        return tokens

    def first_tokens(self, tokens: int) -> int:
        """How many tokens TPOT leaves out: one, as in sa-bench, unless the server said that more came at first."""
        return self.first_usage if 0 < self.first_usage < tokens else 1

    def tpot_error(self, tokens: int, start: float) -> float:
        """The share by which TPOT may be too low, because tokens had been made before `first` and were held back."""
        if tokens == 1 or self.last - start < INSTANT_S * tokens + 2 * JITTER_S:
            return 0
        if self.last - self.first < FASTEST_TPOT_S * (tokens - 1) or self.first_usage >= tokens:
            return 1
        if self.first_usage:
            return 0
        later_chunks = self.chunks - self.first_chunks
        by_text = 0.0
        if self.sampled_text:
            all_text = self.first_text + later_chunks * self.sampled_text / self.sampled_chunks
            by_text = min(tokens * self.first_text / all_text, self.first_text) - 1  # one token may just be long
        held_silently = max(self.silent_chunks - 1, 0)  # a chat may open with the role alone
        estimate = min(max(self.first_chunks, by_text) + held_silently, tokens - later_chunks)
        held = estimate - 1
        held_s = held * (self.last - self.first) / max(tokens - estimate, 1)
        return held / (tokens - 1) if held_s > JITTER_S else 0

    def _read_each(self, block: bytes, now: float) -> bool:
        ordinary = False
        for kind, data in events.parse_events(block):
            if kind == b"error":
                raise RequestFailedError("error_event", data)
            ordinary = kind == b"message" and self._read_chunk(data, now)
        return ordinary

    def _read_chunk(self, data: bytes, now: float) -> bool:
        try:
            chunk = events.decode_chunk(data)
        except events.DECODE_ERRORS:
            if data.strip() == b"[DONE]":
                self.done = True
            elif data.strip():
                raise RequestFailedError("bad_response", data) from None
            return False
        choice = chunk.choices[0] if chunk.choices else None
        if chunk.error or chunk.object == "error" or (choice and choice.finish_reason in ("error", "abort")):
            raise RequestFailedError("error_event", data)
        self._take_usage(chunk.usage)
        if not choice:
            return False
        if choice.finish_reason:
            self.finished = True
            self.blank_ending = not choice.text_length()
        if self.past_opening:
            self.count(1, now)
        else:
            self._read_opening(choice, chunk.usage.completion_tokens if chunk.usage else None, now)
        return not (chunk.usage or self.finished)

    def _read_opening(self, choice: StreamedChoice, tokens_so_far: int | None, now: float) -> None:
        text = choice.text_length()
        if not self.chunks:
            if not text and not tokens_so_far:
                if tokens_so_far == 0:
                    return
                if choice.delta:
                    self.silent_chunks += 1
                    return
                self.blank_opening = True
            self.first = now
        if now == self.first:
            self.first_chunks += 1
            self.first_text += text
            self.first_usage = tokens_so_far or 0
        else:
            self.sampled_chunks += 1
            self.sampled_text += text
        if self.chunks == 1 and self.blank_opening:
            self.second = now
        elif self.chunks:
            self.count(1, now)
            return
        self.chunks += 1
        self.last = now
        self.log.untimed += 1

    def _settle_opening(self, tokens: int) -> None:
        """A blank first chunk is a token without text, such as a special one, unless there is a chunk too many."""
        chunks_with_tokens = self.chunks - 1 if self.blank_ending else self.chunks
        if chunks_with_tokens > tokens:
            self.first = self.second
        elif self.timed:
            self.log.gaps.append(self.second - self.first)
            self.log.untimed -= 1

    def _take_usage(self, usage: TokenUsage | None) -> None:
        if usage:
            self.prompt_tokens = usage.prompt_tokens or 0
            self.output_tokens = usage.completion_tokens

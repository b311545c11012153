"""The event-stream format of the HTML standard, and the JSON that completions put in it."""

import codecs
from collections.abc import Iterator
from typing import Any

import msgspec


class EventSplitter:
    """Takes a body in pieces, and gives back the events that are whole."""

    __slots__ = ("_after_cr", "_begun", "unread")

    def __init__(self) -> None:
        self.unread = bytearray()
        self._after_cr = False
        self._begun = False

    def feed(self, piece: bytes, final: bool) -> bytes:
        """Return a block of events, with line feeds for line ends and without the blank line after the last."""
        if piece and (self._after_cr or b"\r" in piece):
            piece = self._with_line_feeds(piece)
        unread = self.unread
        unseen = max(len(unread) - 1, 0)
        unread += piece
        end = len(unread) if final else unread.rfind(b"\n\n", unseen)
        if end < 0:
            return b""
        block = bytes(memoryview(unread)[:end])
        del unread[: end + 2]
        if not self._begun:
            self._begun = True
            block = block.removeprefix(codecs.BOM_UTF8)
        return block.strip(b"\n")

    def _with_line_feeds(self, piece: bytes) -> bytes:
        if self._after_cr:
            piece = piece.removeprefix(b"\n")  # the second half of a line end
        self._after_cr = piece.endswith(b"\r")
        return piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def parse_events(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the data of each event."""
    for text in block.split(b"\n\n"):
        if text.startswith(b"data:") and b"\n" not in text:
            yield b"message", text[5:]
            continue
        kind = b""
        data = []
        for line in text.split(b"\n"):
            name, _, value = line.partition(b":")
            if name == b"data":
                data.append(value.removeprefix(b" "))
            elif name == b"event":
                kind = value.strip()
        yield kind or b"message", b"\n".join(data)


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class StreamedChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None

    def text_length(self) -> int:
        delta = self.delta
        if delta is None:
            return len(self.text or "")
        if delta.tool_calls:
            return 1
        return len(delta.content or "") + len(delta.reasoning or delta.reasoning_content or "")


class TokenUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[StreamedChoice] | None = None
    usage: TokenUsage | None = None
    error: Any = None
    object: str | None = None


class _UnfinishedChoice(msgspec.Struct, gc=False):
    finish_reason: None = None


class OrdinaryChunk(msgspec.Struct, gc=False):
    """A chunk from the middle of an answer. One with an error, a finish reason or no choice does not fit this type."""

    choices: tuple[_UnfinishedChoice]
    usage: TokenUsage | None = None
    error: None = None


DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
decode_chunk = msgspec.json.Decoder(Chunk).decode
_decode_lines = msgspec.json.Decoder(OrdinaryChunk).decode_lines


def decode_ordinary_chunks(block: bytes) -> list[OrdinaryChunk] | None:
    """Decode a block in one call, if it holds nothing else. Any other line is not JSON, and makes the call fail."""
    if not block.startswith(b"data:"):
        return None
    try:
        return _decode_lines(b"\n".join(block[5:].split(b"\n\ndata:")))
    except DECODE_ERRORS:
        return None

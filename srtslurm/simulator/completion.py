"""One OpenAI-style request, and its reply."""

import itertools
import time
from typing import Any

import msgspec

from srtslurm.simulator.wire import Connection

WORD = " sim"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"


class ContentPart(msgspec.Struct):
    text: str = ""


class ChatMessage(msgspec.Struct):
    content: str | list[ContentPart] | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False


class CompletionRequest(msgspec.Struct):
    prompt: str | list[int | str | list[int]] | None = None
    messages: list[ChatMessage] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None

    def prompt_tokens(self, chat: bool) -> int:
        if chat:
            if not self.messages:
                raise ValueError("give at least one message")
            return sum(_count(message.content or "") for message in self.messages)
        if self.prompt is None:
            raise ValueError("give a prompt")
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            if len(self.prompt) > 1:
                raise ValueError("give one prompt in a request")
            return _count(self.prompt[0])
        return _count(self.prompt)

    def output_tokens(self) -> int:
        tokens = next(n for n in (self.max_completion_tokens, self.max_tokens, 16) if n is not None)
        if tokens < 1:
            raise ValueError("max_tokens must be at least 1")
        return tokens


def _count(content: str | list[Any]) -> int:
    if isinstance(content, str):
        return len(content.split())
    return sum(_count(item.text) if isinstance(item, ContentPart) else 1 for item in content)


class Reply:
    """Writes one generation to its client as the tokens come."""

    numbers = itertools.count(1)

    def __init__(self, connection: Connection, model: str, body: bytes, chat: bool) -> None:
        """Raises ValueError for a body that cannot be served."""
        try:
            request = msgspec.json.decode(body, type=CompletionRequest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        self.connection = connection
        self.chat = chat
        self.stream = request.stream
        self.wants_usage = request.stream_options and request.stream_options.include_usage
        self.prompt_tokens = request.prompt_tokens(chat)
        self.max_tokens = request.output_tokens()
        self.sent = 0
        self.number = next(self.numbers)
        self.at = time.time()
        if not chat:
            kind = "text_completion"
        elif self.stream:
            kind = "chat.completion.chunk"
        else:
            kind = "chat.completion"
        self.envelope = {"id": f"sim-{self.number}", "object": kind, "created": int(self.at), "model": model}

    def emit(self, tokens: int, at: float) -> None:
        last = tokens == self.max_tokens
        if self.stream:
            events = _event({**self.envelope, "choices": [self._choice(tokens - self.sent, last)]})
            if last and self.wants_usage:  # a client that did not ask may take every chunk to have a choice
                events += _event({**self.envelope, "choices": [], "usage": self._usage()})
            if last:
                events += b"data: [DONE]\n\n"
            head = b"" if self.sent else STREAM_HEAD + self.connection.end_of_head
            tail = b"0\r\n\r\n" if last else b""
            self.connection.write(b"%b%x\r\n%b\r\n%b" % (head, len(events), events, tail), last)
            self.sent = tokens
        elif last:
            self.connection.respond({**self.envelope, "choices": [self._choice(tokens, last)], "usage": self._usage()})

    def fail(self, status: int, message: str) -> None:
        if self.sent:
            self.connection.transport.abort()  # the status has gone out, so only a cut stream can say it
        else:
            self.connection.refuse(status, message)

    def _choice(self, tokens: int, last: bool) -> dict[str, object]:
        choice: dict[str, object] = {"index": 0, "finish_reason": "length" if last else None}
        if self.chat:
            content = {"content": WORD * tokens} if self.sent else {"role": "assistant", "content": WORD * tokens}
            choice["delta" if self.stream else "message"] = content
        else:
            choice["text"] = WORD * tokens
        return choice

    def _usage(self) -> dict[str, int]:
        total = self.prompt_tokens + self.max_tokens
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.max_tokens, "total_tokens": total}


def _event(content: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)

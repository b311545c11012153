"""The OpenAI-compatible interface that workers and the router share."""

import itertools
import time
from typing import Any

import msgspec

from srtslurm.simulator.faults import Faults
from srtslurm.simulator.wire import Connection

WORD = " sim"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CONTROLS = ("/flush_cache", "/reset_prefix_cache", "/start_profile", "/stop_profile")


class Part(msgspec.Struct):
    text: str = ""


class Message(msgspec.Struct):
    content: str | list[Part] | None = None


class Request(msgspec.Struct):
    prompt: str | list[int | str | list[int]] | None = None
    messages: list[Message] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stream: bool | None = False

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
    return sum(_count(item.text) if isinstance(item, Part) else 1 for item in content)


class Reply:
    """Writes one generation to its client as the tokens come."""

    numbers = itertools.count(1)

    def __init__(self, connection: Connection, model: str, request: Request, chat: bool) -> None:
        self.connection = connection
        self.chat = chat
        self.stream = request.stream
        self.prompt_tokens = request.prompt_tokens(chat)
        self.max_tokens = request.output_tokens()
        self.sent = 0
        self.number = next(self.numbers)
        self.at = time.time()
        kind = ("chat.completion.chunk" if self.stream else "chat.completion") if chat else "text_completion"
        self.envelope = {"id": f"sim-{self.number}", "object": kind, "created": int(self.at), "model": model}

    def emit(self, tokens: int, at: float) -> None:
        last = tokens == self.max_tokens
        if self.stream:
            events = _event({**self.envelope, "choices": [self._choice(tokens - self.sent, last)]})
            if last:
                events += _event({**self.envelope, "choices": [], "usage": self._usage()}) + b"data: [DONE]\n\n"
            head, tail = b"" if self.sent else STREAM_HEAD, b"0\r\n\r\n" if last else b""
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


class Server:
    """The routes. A subclass says whether it is ready, and produces the tokens."""

    decoder = msgspec.json.Decoder(Request)

    def __init__(self, model: str, faults: Faults) -> None:
        self.model = model
        self.faults = faults
        self.requests = 0
        self.context_length = 0  # 0 is unlimited

    def connect(self) -> Connection:
        return Connection(self.handle, None)

    async def start(self) -> None:
        raise NotImplementedError

    def ready(self) -> bool:
        raise NotImplementedError

    def generate(self, reply: Reply) -> None:
        raise NotImplementedError

    def metrics(self) -> dict[str, float]:
        raise NotImplementedError

    def count_request(self) -> None:
        self.requests += 1
        self.faults.reach(self.requests)

    def handle(self, connection: Connection, route: str, body: bytes) -> None:
        if route in ("POST /v1/completions", "POST /v1/chat/completions"):
            self._complete(connection, body, chat="chat" in route)
        elif route in ("GET /health", "GET /readiness"):
            connection.respond(*(({"status": "ready"}, 200) if self.ready() else ({"status": "loading"}, 503)))
        elif route == "GET /v1/models":
            model = {"id": self.model, "object": "model", "owned_by": "simulator"}
            connection.respond({"object": "list", "data": [{**model, "max_model_len": self.context_length or None}]})
        elif route == "GET /metrics":
            connection.respond("".join(_metric(name, value) for name, value in self.metrics().items()))
        elif route.removeprefix("POST ") in CONTROLS:
            print(route, flush=True)
            connection.respond({"status": "ok"})
        else:
            connection.refuse(404, f"no route {route}")

    def _complete(self, connection: Connection, body: bytes, chat: bool) -> None:
        try:
            reply = Reply(connection, self.model, self.decoder.decode(body), chat)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            connection.refuse(400, str(error))
            return
        tokens = reply.prompt_tokens + reply.max_tokens
        if not self.ready():
            reply.fail(503, "the model is not ready")
        elif 0 < self.context_length < tokens:
            reply.fail(400, f"{tokens} tokens exceed the maximum context length of {self.context_length}")
        else:
            self.count_request()
            if self.faults.unavailable:
                reply.fail(503, "no worker is available")
            else:
                self.generate(reply)


def _metric(name: str, value: float) -> str:
    return f"# TYPE sim_{name} {'counter' if name.endswith('_total') else 'gauge'}\nsim_{name} {value}\n"

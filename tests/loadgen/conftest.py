"""A server that misbehaves to order, and a tokenizer small enough to train on the spot."""

import contextlib
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from srtslurm.loadgen.session import Session
from srtslurm.loadgen.spec import Load

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<user>{% generation %}{{ m.content }}{% endgeneration %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    @property
    def disable_nagle_algorithm(self):
        return not self.server.nagle

    def log_message(self, *args):
        pass

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError):
            super().handle()

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.log.append((self.path, time.monotonic()))
            if "completions" not in self.path:
                return self.reply(500 if "broken" in self.path else 200, "{}")
            server.requests.append(body | {"authorization": self.headers["Authorization"]})
            fault = server.fault(len(server.requests) - 1)
            server.in_flight += 1
            server.peak = max(server.peak, server.in_flight)
        if fault == "http":
            return self.reply(503, f"overloaded; you sent {self.headers['Authorization']}")
        return self.stream(body, fault)

    def reply(self, status, text):
        self.wfile.write(f"HTTP/1.1 {status} X\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())

    def event(self, value):
        text = f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(text), text))

    def stream(self, body, fault):
        server = self.server
        closes = self.headers["Connection"] == "close" and server.close_lag_s is not None
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n")
        self.wfile.write(b"Connection: close\r\n\r\n" if closes else b"\r\n")
        if "messages" in body:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(server.ttft_s)
        tokens = {None: body["max_tokens"], "linger": body["max_tokens"], "empty": 0}.get(fault, 2)
        for _ in range(0, tokens, server.tokens_per_chunk):
            self.event({"choices": [{"delta": {"reasoning_content": "a"}} if "messages" in body else {"text": "a"}]})
            time.sleep(server.itl_s)
        with server.lock:
            server.in_flight -= 1
        if fault == "stall":
            server.over.wait()
        self.close_connection = fault in ("cut", "stall") or server.drops_idle or closes
        if fault in ("cut", "stall"):
            return
        if fault in ("error", "garbage"):
            self.event({"error": {"message": "KV transfer failed"}} if fault == "error" else "{not json")
        prompt = body.get("prompt") or body["messages"][0]["content"]
        self.event({"choices": [], "usage": {"prompt_tokens": server.count(prompt), "completion_tokens": tokens}})
        self.event("[DONE]")
        if fault == "linger":
            server.over.wait()
        self.wfile.write(b"0\r\n\r\n")
        if closes and server.close_lag_s:
            server.over.wait(server.close_lag_s)


class Server(ThreadingHTTPServer):
    request_queue_size = 512
    ttft_s = itl_s = connections = in_flight = peak = 0
    tokens_per_chunk = 1
    drops_idle = False
    close_lag_s = 0  # None keeps a connection open, and says so
    nagle = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.log = [], []
        self.lock, self.over = threading.Lock(), threading.Event()
        self.fault = lambda number: None
        self.count = lambda prompt: len(prompt.split())


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def load(server, tmp_path):
    """A small Load. It is `simulated` so that a busy test machine does not fail it."""
    usual = {"url": server.url, "model": "m", "output": str(tmp_path / "out"), "isl": 40, "osl": 8}
    usual |= {"concurrencies": [4], "num_prompts": 20, "num_warmup": 0, "simulated": True}
    return lambda **changes: Load(**usual | changes)


@pytest.fixture
def measure(load):
    return lambda **changes: Session(load(**changes)).run()


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory):
    """Byte-level BPE with GPT-2's splitting rule, over made-up words."""
    rng = random.Random(0)
    vocab = [*map(chr, range(33, 127)), *map(chr, range(161, 173)), *map(chr, range(174, 324))]
    merges = []
    while len(vocab) < 3000:
        left, right = rng.choice(["Ġ", *vocab[256:], *"etaoin"]), rng.choice("etaoinshrdlu")
        if left + right not in vocab:
            vocab.append(left + right)
            merges.append([left, right])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    special = ["<s>", "<user>", "<end>", "<bot>"]
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": len(vocab) + i, "content": text, **flags} for i, text in enumerate(special)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(vocab)}, "merges": merges},
    }
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}))
    return folder

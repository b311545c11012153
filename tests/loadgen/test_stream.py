"""The stream reader, fed bytes directly."""

import asyncio
import json
import random

import pytest

from srtslurm.loadgen.stream import Stream

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(value):
    return b"data: " + json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode() + b"\n\n"


def token(text="é", finish=None):
    return event({"choices": [{"text": text, "finish_reason": finish}], "usage": None})


def delta(**fields):
    return event({"choices": [{"delta": fields, "finish_reason": None}]})


def usage(count):
    return event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": count}})


def chunked(*events):
    return [HEAD, *(b"%x\r\n%b\r\n" % (len(data), data) for data in events), b"0\r\n\r\n"]


TOKENS = [token(), token('"error":\n\n'), token("data: [DONE]"), token()]
WHOLE = [*TOKENS, token(finish="length"), usage(5), DONE]
CASES = {
    "whole": (chunked(*WHOLE), "", 5),
    "one http chunk": (chunked(b"".join(WHOLE)), "", 5),
    "two events a chunk": (chunked(token(), token() * 2, token() * 2, usage(5), DONE), "", 5),
    "crlf and comments": (chunked(*(b": ping\r\n\r\n" + e.replace(b"\n", b"\r\n") for e in WHOLE)), "", 5),
    "no length": ([b"HTTP/1.0 200 OK\r\n\r\n", *WHOLE], "", 5),
    "continue": ([b"HTTP/1.1 100 Continue\r\n\r\n", *chunked(*WHOLE)], "", 5),
    "no done": (chunked(*WHOLE[:-1]), "", 5),
    "no usage": (chunked(*WHOLE[:5], DONE), "", 5),
    "many tokens a chunk": (chunked(token("a b c d e"), usage(5), DONE), "", 1),
    "chat": (chunked(delta(role="a", content=""), delta(reasoning="a"), delta(content="b"), usage(5), DONE), "", 2),
    "role alone": (chunked(delta(role="a", content=""), usage(5), DONE), "no_tokens", 0),
    "nothing": (chunked(DONE), "no_tokens", 0),
    "zero tokens": (chunked(token("", "stop"), usage(0), DONE), "no_tokens", 1),
    "not streamed": ([b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"], "no_tokens", 0),
    "short": (chunked(*TOKENS, usage(4), DONE), "too_few_tokens", 4),
    "short, no usage": (chunked(token(), token(finish="length"), DONE), "too_few_tokens", 2),
    "overlong": (chunked(*TOKENS, usage(5000), DONE), "too_many_tokens", 4),
    "cut": (chunked(*TOKENS)[:-1], "cut_stream", 4),
    "ended early": (chunked(*TOKENS), "cut_stream", 4),
    "error": (chunked(*TOKENS, event({"error": "x"}), *WHOLE), "error_event", 4),
    "error beside a token": (chunked(*TOKENS, event({"error": "x"}) + token(), *WHOLE), "error_event", 4),
    "error object": (chunked(token(), event({"object": "error", "message": "x"}), DONE), "error_event", 1),
    "named error": (chunked(token(), b"event: error\n: worker lost\n\n", DONE), "error_event", 1),
    "aborted": (chunked(*TOKENS, token(finish="abort"), usage(5), DONE), "error_event", 4),
    "not json": (chunked(token(), b"data: {\n\n", *WHOLE), "bad_response", 1),
    "not http": ([b"SSH-2.0-OpenSSH\r\n"], "bad_response", 0),
    "status": ([b"HTTP/1.1 429 Slow\r\nContent-Length: 4\r\n\r\nbusy"], "http_429", 0),
}


def read(pieces):
    gaps, ended = [], []
    stream = Stream(gaps, ended.append)
    stream.begin(0, bytes, wanted=5)
    for piece in filter(None, pieces):
        stream.data_received(piece)
    stream.connection_lost(None)
    assert ended == [stream]
    assert len(gaps) == max(stream.chunks - 1, 0)
    return stream.error, stream.chunks


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_the_same_wherever_the_stream_is_split(name):
    pieces, *expected = CASES[name]
    data, rng = b"".join(pieces), random.Random(0)
    splits = [pieces, [data[i : i + 1] for i in range(len(data))]]
    splits += [[data[:i], data[i:]] for i in range(len(data))]
    # Whole chunks take a shorter path, so split inside each one with the rest left whole, and join some too.
    for n, piece in enumerate(pieces):
        splits += [[*pieces[:n], piece[:i], piece[i:], *pieces[n + 1 :]] for i in range(len(piece))]
    for _ in range(50):
        splits.append(b"".join(piece + rng.choice([b"", b"\0"]) for piece in pieces).split(b"\0"))

    async def check():
        for split in splits:
            assert read(split) == tuple(expected), split

    asyncio.run(check())


def test_an_endless_line_is_refused():
    stream = Stream([], lambda _: None)
    stream.begin(0, bytes, wanted=5)
    stream.data_received(b"HTTP/1.0 200 OK\r\n\r\ndata: ")
    for _ in range(17):
        stream.data_received(b"x" * 2**20)
    assert stream.error == "cut_stream"

"""The stream reader, fed bytes directly."""

import asyncio
import json
import random
import zlib
from types import SimpleNamespace

import pytest

from srtslurm.loadgen import stream as stream_module
from srtslurm.loadgen.answer import Answer, ChunkLog
from srtslurm.loadgen.stream import Stream

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(value):
    return b"data: " + json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode() + b"\n\n"


def token(text="é", finish=None, count=None):
    return event({"choices": [{"text": text, "finish_reason": finish}], "usage": counted(count)})


def counted(count):
    return None if count is None else {"completion_tokens": count}


def delta(count=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": None}], "usage": counted(count)})


def usage(count):
    return event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": count}})


def chunked(*events):
    return [HEAD, *(b"%x\r\n%b\r\n" % (len(data), data) for data in events), b"0\r\n\r\n"]


def gzipped(*events):
    compressor = zlib.compressobj(wbits=31)
    _, *rest = chunked(*(compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH) for data in events))
    return [HEAD[:-2] + b"Content-Encoding: gzip\r\n\r\n", *rest]


def spread(data):
    """The same event, over several data lines."""
    return data.replace(b'"choices":', b'\ndata: "choices":\ndata:')


MANY = [token()] * 8  # enough to leave the opening, after which chunks take the shorter paths
TOKENS = [token(), token('"error":\n\n'), token("data: [DONE]"), token()]
WHOLE = [*TOKENS, token(finish="length"), usage(5), DONE]
CASES = {
    "whole": (chunked(*WHOLE), "", 5),
    "one http chunk": (chunked(b"".join(WHOLE)), "", 5),
    "two events a chunk": (chunked(token(), token() * 2, token() * 2, usage(5), DONE), "", 5),
    "crlf and comments": (chunked(*(b": ping\r\n\r\n" + e.replace(b"\n", b"\r\n") for e in WHOLE)), "", 5),
    "cr alone": (chunked(*(e.replace(b"\n", b"\r") for e in WHOLE)), "", 5),
    "byte order mark": (chunked(b"\xef\xbb\xbf" + WHOLE[0], *WHOLE[1:]), "", 5),
    "several data lines": (chunked(*map(spread, MANY + WHOLE)), "", 13),
    "other events": (chunked(b"event: ping\ndata: ping\n\n", *MANY, b"event: x\n" + token(), *WHOLE), "", 13),
    "other fields": (chunked(*MANY, *(b"id: 1\nevent: message\n" + e for e in WHOLE)), "", 13),
    "gzip": (gzipped(*MANY, *WHOLE), "", 13),
    "unknown encoding": ([HEAD[:-2] + b"Content-Encoding: br\r\n\r\n", *chunked(*WHOLE)[1:]], "bad_response", 0),
    "long": (chunked(*MANY, *WHOLE), "", 13),
    "late error": (chunked(*MANY, event({"error": "x"}), *WHOLE), "error_event", 8),
    "late abort": (chunked(*MANY, token(finish="abort"), *WHOLE), "error_event", 8),
    "late garbage": (chunked(*MANY, b"data: {\n\n", *WHOLE), "bad_response", 8),
    "late cut": (chunked(*MANY)[:-1], "cut_stream", 8),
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


def begin(wanted=5, timed=True):
    ended = []
    stream = Stream(SimpleNamespace(stream_ended=ended.append, stream_closed=id), gather_bytes=1000)
    stream.begin(0, bytes, Answer(ChunkLog(), wanted, timed))
    return stream, ended


def read(pieces, timed):
    stream, ended = begin(timed=timed)
    for piece in filter(None, pieces):
        stream.data_received(piece)
    stream.connection_lost(None)
    answer = stream.answer
    assert ended == [stream]
    assert len(answer.log.gaps) == (max(answer.chunks - 1, 0) if answer.timed else 0)
    assert len(answer.log.gaps) + answer.log.untimed == answer.chunks
    return stream.failure.kind if stream.failure else "", answer.chunks


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_the_same_wherever_the_stream_is_split(name, timed):
    pieces, *expected = CASES[name]
    data, rng = b"".join(pieces), random.Random(0)
    splits = [pieces, [data[i : i + 1] for i in range(len(data))]]
    splits += [[data[:i], data[i:]] for i in range(0, len(data), 1 + len(data) // 200)]
    # Whole chunks take a shorter path, so split inside each one with the rest left whole, and join some too.
    for n, piece in enumerate(pieces):
        splits += [
            [*pieces[:n], piece[:i], piece[i:], *pieces[n + 1 :]]
            for i in range(len(piece))
            if min(i, len(piece) - i) < 8
        ]
    for _ in range(50):
        splits.append(b"".join(piece + rng.choice([b"", b"CUT"]) for piece in pieces).split(b"CUT"))

    async def check():
        for split in splits:
            assert read(split, timed) == tuple(expected), split

    asyncio.run(check())


def test_an_endless_line_is_refused():
    stream, _ = begin()
    stream.data_received(b"HTTP/1.0 200 OK\r\n\r\ndata: ")
    for _ in range(17):
        stream.data_received(b"x" * 2**20)
    assert stream.failure.kind == "cut_stream"


def made(number):
    """When a token exists: the first at 200 ms, and each next one 10 ms later."""
    return 190 + 10 * number


def every(interval, first, text=" a", tokens=1000, says=False):
    """A stream whose first chunk holds `first` tokens, and each later one `interval`."""
    ends = [*range(first, tokens, interval), tokens]
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    return [(made(end), token(text * n, count=end if says else None)) for end, n in zip(ends, sizes, strict=True)]


PLAIN = every(1, 1, tokens=40)
ALL = range(1, 41)
# Each has its timed events, then the TTFT and TPOT that are reported, or None where they must not be trusted.
ODD_STREAMS = {
    "plain": (PLAIN, (200, 10)),
    "text held back, but counted": ([(made(n), delta(n, content=" a" * (n > 30))) for n in ALL], (200, 10)),
    "text held back": ([(made(n), delta(content=" a" * (n > 30))) for n in ALL], None),
    "text held back, then flushed": (every(1, 31, tokens=40), None),
    "a role, then tokens": ([(1, delta(role="a")), *((made(n), delta(content=" a")) for n in ALL)], (200, 10)),
    "bundled, and counted": (every(20, 20, tokens=40, says=True), (390, 10)),
    "bundled": (every(20, 20, tokens=40), None),
    "an early chunk, counted": ([(1, token("", count=0)), *PLAIN], (200, 10)),
    "an early chunk": ([(1, token("")), *PLAIN], (200, 10)),
    "a first token without text": ([(200, token("")), *PLAIN[1:], (590, token("", "length"))], (200, 10)),
    "a long first token": ([(200, token("x" * 40)), *PLAIN[1:]], (200, 10)),
    "buffered": ([(590, b"".join(data for _, data in PLAIN))], None),
    "buffered, and counted": ([(590, b"".join(token(count=n) for n in ALL))], None),
    "buffered, in many reads": ([(590 + n / 100, token()) for n in ALL], None),
    "a stream interval of 30": (every(30, 1), (200, 10)),
    "a stream interval of 100": (every(100, 1), (200, 10)),
    "one of 100 in a short answer": (every(100, 1, tokens=40), (200, 10)),
    "30 from the start, which moves TPOT by 3%": (every(30, 30), (490, 9700 / 999)),
    "100 from the start": (every(100, 100), None),
}


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("name", ODD_STREAMS)
def test_timing_is_right_or_known_to_be_unreliable(name, timed, monkeypatch):
    events, expected = ODD_STREAMS[name]
    tokens = round((events[-1][0] - 190) / 10)
    clock = SimpleNamespace(ms=0)
    monkeypatch.setattr(stream_module, "monotonic", lambda: clock.ms / 1000)
    stream, _ = begin(tokens, timed)
    stream.data_received(HEAD)
    for clock.ms, data in events:
        stream.data_received(chunked(data)[1])
    stream.data_received(b"".join(chunked(usage(tokens), DONE)[1:]))
    answer = stream.answer
    assert stream.failure is None and answer.output_tokens == tokens
    assert (answer.tpot_error(tokens, stream.start) > 0.05) == (expected is None)
    if expected:
        tpot_s = (answer.last - answer.first) / (tokens - answer.first_tokens(tokens))
        assert (answer.first * 1000, tpot_s * 1000) == pytest.approx(expected)
        assert not timed or sum(answer.log.gaps) == pytest.approx(answer.last - answer.first)


@pytest.mark.parametrize(("tpot_s", "reliable"), [(0.001, True), (0.02, False)])
def test_tokens_bunched_by_a_moment_of_jitter_are_not_held_back(tpot_s, reliable):
    answer = Answer(ChunkLog(), 8, True, first=1, last=1 + 5 * tpot_s, chunks=8, first_chunks=3)
    assert (answer.tpot_error(8, start=0) == 0) is reliable

"""Asks servers whether they are ready, over a small HTTP client that knows no proxy and can be cancelled."""

from __future__ import annotations

import asyncio
import json
import os
from typing import Any
from urllib.parse import urlsplit

from srtslurm.rundir.steps import API_KEY, Probe
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import abridge

# A first generation may compile kernels, and some engines' health routes generate too.
_TIMEOUT_S = {"tcp": 5, "http": 30, "count": 30, "generate": 600}


class NoAnswer(Exception):
    pass


async def request(url: str, body: Any = None, timeout_s: float = 30, key: str = "") -> tuple[int, bytes]:
    try:
        return await asyncio.wait_for(_exchange(url, body, key), timeout_s)
    except asyncio.TimeoutError:
        raise NoAnswer(f"no answer within {timeout_s:g} s") from None
    except OSError as error:
        raise NoAnswer(os.strerror(error.errno).lower() if error.errno and error.errno > 0 else str(error)) from error
    except (EOFError, ValueError, IndexError, asyncio.LimitOverrunError) as error:
        raise NoAnswer("the answer was cut short or is not HTTP") from error


async def _exchange(url: str, body: Any, key: str) -> tuple[int, bytes]:
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port or (443 if secure else 80), ssl=secure)
    try:
        if parts.scheme == "tcp":
            return 200, b""
        data = b"" if body is None else json.dumps(body).encode()
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        head = f"{'GET' if body is None else 'POST'} {target} HTTP/1.1\r\nHost: {parts.netloc}\r\nConnection: close\r\n"
        if key:
            head += f"Authorization: Bearer {key}\r\n"
        if data:
            head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
        writer.write(head.encode() + b"\r\n" + data)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")
        headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return int(first.split()[1]), await _content(reader, headers)
    finally:
        writer.close()


async def _content(reader: asyncio.StreamReader, headers: dict[str, str]) -> bytes:
    if "content-length" in headers:
        return await reader.readexactly(int(headers["content-length"]))
    if headers.get("transfer-encoding") != "chunked":
        return await reader.read()
    chunks = []
    while size := int((await reader.readline()).partition(b";")[0], 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    return b"".join(chunks)


async def shortfall(probe: Probe, key: str = "") -> str:
    """Why a probe does not pass, or nothing if it does. Raises NoAnswer if no server is there to say."""
    url = f"tcp://{probe.target}" if probe.kind == "tcp" else probe.target
    status, content = await request(url, probe.body, _TIMEOUT_S[probe.kind], key)
    if probe.kind == "generate" and status == 401:  # no amount of waiting would change that
        raise Failure("the server wants another API key", f"set {API_KEY} to it in the recipe's environment")
    excerpt = " ".join(content[:200].decode(errors="replace").split())
    if status != probe.status:
        return f"answers {status} {excerpt}".rstrip()
    try:
        if probe.kind == "count":
            return _missing(probe, json.loads(content)[probe.items])
        if probe.kind == "generate" and not _generated(json.loads(content)):
            return f"generated nothing: {excerpt}"
    except (ValueError, LookupError, TypeError, AttributeError):
        return f"answers something unexpected: {excerpt}"
    return ""


def _missing(probe: Probe, entries: list[dict[str, Any]]) -> str:
    fitting = [entry for entry in entries if all(entry.get(name) in good for name, good in probe.where.items())]
    if len(fitting) >= probe.count:
        return ""
    listed = json.dumps(fitting)
    absent = [step for step, text in probe.members.items() if text not in listed]
    if absent:
        return f"{len(fitting)} of {probe.count}, missing {abridge(absent)}"
    return f"{len(fitting)} of {probe.count}"


def _generated(answer: dict[str, Any]) -> bool:
    # The count comes first: one token may well decode to no text.
    if (count := (answer.get("usage") or {}).get("completion_tokens")) is not None:
        return bool(count > 0)
    choice = answer["choices"][0]
    return bool(choice.get("text") or (choice.get("message") or {}).get("content"))


def pause_s(waited_s: float, answered: bool) -> float:
    """A refused connection costs the server nothing, but a request does, so those thin out over a long wait."""
    return min(max(0.05, waited_s / 50), 1 if answered else 0.1)

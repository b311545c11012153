"""Moves a local job's ports to a range that nothing else on this machine uses."""

from __future__ import annotations

import asyncio
import contextlib
import random
import socket
from collections.abc import Iterable

from srtslurm.runtime import agent
from srtslurm.runtime.failure import Failure

# Ranges are leased by the page: whoever listens on _LEASES + n has page n, until it exits, however it does.
_LEASES = 10100
_FIRST_PORT = 10240
_PAGE = 256
_PAGES = 88
_WAIT_S = 600


def offsets(planned: Iterable[int]) -> dict[int, int]:
    """Place the planned ports in one range, counting from 0.

    Distances up to a page are kept, because servers also listen a little above the ports that they are given.
    """
    placed: dict[int, int] = {}
    previous = None
    for port in sorted(set(planned)):
        if previous is None:
            placed[port] = 0
        else:
            placed[port] = placed[previous] + min(port - previous, _PAGE)
        previous = port
    return placed


async def relocate(planned: Iterable[int], leases: contextlib.ExitStack) -> dict[int, int]:
    """Give each planned port a free one. They are ours until `leases` is closed."""
    placed = offsets(planned)
    if not placed:
        return {}
    pages = max(placed.values()) // _PAGE + 2
    full = Failure(f"no range of {pages * _PAGE} ports is free on this machine", "run fewer local jobs at once")
    if pages > _PAGES:
        raise full
    first_pages = list(range(0, _PAGES - pages + 1, pages))
    for _ in range(_WAIT_S):
        random.shuffle(first_pages)
        for first in first_pages:
            ports = {port: _FIRST_PORT + first * _PAGE + offset for port, offset in placed.items()}
            if _lease(range(first, first + pages), list(ports.values()), leases):
                return ports
        await asyncio.sleep(1)
    raise full


def _lease(pages: range, ports: list[int], leases: contextlib.ExitStack) -> bool:
    """Take all of those pages, if no other job has one and the ports in them are free; or else none."""
    with contextlib.ExitStack() as attempt:
        try:
            for page in pages:
                attempt.enter_context(socket.create_server(("127.0.0.1", _LEASES + page)))
        except OSError:
            return False
        if agent.taken("127.0.0.1", ports):
            return False
        leases.push(attempt.pop_all())
        return True

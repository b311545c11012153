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
_LEASES, _FIRST, _PAGE, _PAGES = 10100, 10240, 256, 88
_WAIT_S = 600


def offsets(planned: Iterable[int]) -> dict[int, int]:
    """Distances up to a page are kept, because servers also listen a little above the ports that they are given."""
    places: dict[int, int] = {}
    last = None
    for number in sorted(set(planned)):
        places[number] = 0 if last is None else places[last] + min(number - last, _PAGE)
        last = number
    return places


async def relocate(planned: Iterable[int], leases: contextlib.ExitStack) -> dict[int, int]:
    places = offsets(planned)
    if not places:
        return {}
    pages = max(places.values()) // _PAGE + 2
    starts = list(range(0, _PAGES - pages + 1, pages))
    for _ in range(_WAIT_S if starts else 0):
        for start in random.sample(starts, len(starts)):
            ports = {number: _FIRST + start * _PAGE + offset for number, offset in places.items()}
            with contextlib.ExitStack() as attempt, contextlib.suppress(OSError):
                for page in range(start, start + pages):
                    attempt.enter_context(socket.create_server(("127.0.0.1", _LEASES + page)))
                if not agent.taken("127.0.0.1", list(ports.values())):
                    leases.push(attempt.pop_all())
                    return ports
        await asyncio.sleep(1)
    raise Failure(f"no range of {pages * _PAGE} ports is free on this machine", "run fewer local jobs at once")

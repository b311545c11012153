"""Moves a local job's ports to a range that nothing else on this machine uses."""

from __future__ import annotations

import asyncio
import contextlib
import random
import socket
from collections.abc import Iterable

from srtslurm.runtime import agent
from srtslurm.runtime.failure import Failure

# Ranges are leased by the page: whoever listens on a page's lease port has the page, until it exits, however it does.
_PAGE = 256
_LEASES = 140  # so many ports just below the first page are for leases
_USUAL = range(10240, 32768)
_LOWEST = 1280
_WAIT_S = 600


def usable_ports() -> range:
    """The ports to share out. The kernel may give an ephemeral one to any connection, so those are avoided."""
    bounds = agent.read("/proc/sys/net/ipv4/ip_local_port_range").split()
    first_ephemeral = int(bounds[0]) if bounds else _USUAL.stop
    below = range(_LOWEST, first_ephemeral)
    if first_ephemeral < _USUAL.stop and len(below) >= 16 * _PAGE:
        return below
    return _USUAL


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
    usable = usable_ports()
    first_pages = list(range(0, len(usable) // _PAGE - pages + 1, pages))
    if not first_pages:
        raise full
    for _ in range(_WAIT_S):
        random.shuffle(first_pages)
        for first in first_pages:
            ports = {port: usable.start + first * _PAGE + offset for port, offset in placed.items()}
            lease_ports = [usable.start - _LEASES + page for page in range(first, first + pages)]
            if _lease(lease_ports, list(ports.values()), leases):
                return ports
        await asyncio.sleep(1)
    raise full


def _lease(lease_ports: list[int], ports: list[int], leases: contextlib.ExitStack) -> bool:
    """Take all of those leases, if no other job has one and the ports in them are free; or else none."""
    with contextlib.ExitStack() as attempt:
        try:
            for port in lease_ports:
                attempt.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError:
            return False
        if agent.taken("127.0.0.1", ports):
            return False
        leases.push(attempt.pop_all())
        return True

"""The ports of a deployment.

They lie below 9000, where GB200 nodes start giving ports to outgoing connections. A server whose port has been
taken in that way fails to start, and the more connections the last load made, the likelier that is.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from srtslurm.rundir import tokens

PUBLIC_PORT = 8000
BEHIND_GATE_PORT = 8010  # takes the public port's place when something stands before it
REGISTRY_PORT = 8020  # where workers announce themselves to a router
NIXL_PORTS = range(5600, 5900)  # one for each GPU of a node, or each rank of a worker
LMCACHE_PORT = 8750  # where a node's workers find its LMCache server

# These leave out the usual ports of Slurm, DCGM, etcd, NATS, Mooncake and LMCache.
_ORDINARY = (range(7100, 8000), range(8300, 8700), range(4400, 5000))
# SGLang derives further ports from its HTTP port, at +233 and up. With this stride, none is another's HTTP port.
_HTTP = (range(6100, 6550, 32), range(3400, 3950, 32))
# For a machine that has used up those, as one that simulates a whole cluster does.
_MORE_ORDINARY = 25000
_MORE_HTTP = 10000


def json_with_ports(value: object) -> str:
    """JSON in which each port's token will read as a number once it is filled in."""
    return re.sub(r'"(<<port:\d+>>)"', r"\1", json.dumps(value))


class Ports:
    """Hands out the ports of one plan. Each is given once while they last, and after that once on each node."""

    def __init__(self, one_machine: bool = False, reserved: Collection[int] = ()) -> None:
        self._ordinary = _Rotation(_ORDINARY, _MORE_ORDINARY, one_machine, reserved)
        self._http = _Rotation(_HTTP, _MORE_HTTP, one_machine, reserved)

    def block(self, size: int, nodes: Sequence[int]) -> int:
        """The first of that many neighbouring ports, which are free on all these nodes."""
        return self._ordinary.take(size, nodes)

    def take(self, count: int, nodes: Sequence[int]) -> list[str]:
        first = self.block(count, nodes)
        return [tokens.port(number) for number in range(first, first + count)]

    def one(self, *nodes: int) -> str:
        return tokens.port(self.block(1, nodes))

    def http(self, node: int) -> str:
        """A port for an engine's own HTTP server."""
        return tokens.port(self._http.take(1, (node,)))


class _Rotation:
    """Goes round some ranges of ports, skipping those that a node already has."""

    def __init__(self, ranges: Sequence[range], more: int, one_machine: bool, reserved: Collection[int]) -> None:
        self._ranges = ranges
        self._more = more
        self._one_machine = one_machine
        self._reserved = set(reserved)
        self._taken: dict[int, set[int]] = defaultdict(set)  # by node
        self._range = 0  # where the next search starts
        self._offset = 0

    def take(self, size: int, nodes: Sequence[int]) -> int:
        block = self._ranges[self._range][self._offset : self._offset + size]
        if len(block) == size and self._claim(block, nodes):  # as nearly always
            self._offset += size
            return block.start
        for index, offset in self._starts(size):
            block = self._ranges[index][offset : offset + size]
            if self._claim(block, nodes):
                self._range = index
                self._offset = offset + size
                return block.start
        first = self._more
        self._more += size * self._ranges[0].step
        return first

    def _claim(self, block: range, nodes: Sequence[int]) -> bool:
        """Takes these ports on all these nodes, if they are free."""
        if not self._reserved.isdisjoint(block):
            return False
        for node in nodes:
            if not self._taken[node].isdisjoint(block):
                return False
        for node in nodes:
            self._taken[node].update(block)
        return True

    def _starts(self, size: int) -> Iterator[tuple[int, int]]:
        """Each place where such a block could start, as a range's index and an offset in it."""
        order = list(range(self._range, len(self._ranges)))
        if not self._one_machine:
            order += range(self._range + 1)
        offset = self._offset
        for index in order:
            for start in range(offset, len(self._ranges[index]) - size + 1):
                yield index, start
            offset = 0

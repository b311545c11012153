"""The ports of a deployment."""

from srtslurm.rundir import tokens

PUBLIC_PORT = 8000
REGISTRY_PORT = 24999  # where workers announce themselves to a router


class Ports:
    """Hands out each port once in a plan, so that the same plan can run on one machine.

    All are below 32768, where the kernel starts giving ports to outgoing connections.
    """

    def __init__(self) -> None:
        self._next = 25000
        self._next_http = 10000

    def block(self, size: int) -> int:
        first = self._next
        self._next += size
        return first

    def take(self, count: int) -> list[str]:
        first = self.block(count)
        return [tokens.port(number) for number in range(first, first + count)]

    def one(self) -> str:
        return tokens.port(self.block(1))

    def http(self) -> str:
        port = self._next_http
        self._next_http += 32  # SGLang derives further ports from its HTTP port, at +233 and up; this clears them
        return tokens.port(port)

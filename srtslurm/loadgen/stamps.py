"""Reading a connection with the kernel's stamp of when each packet came.

When thousands of answers end together, their successors keep the loop busy for milliseconds at a time. A gap between
two wake-ups would then hold our own delay, and p99 ITL would show it. A gap between two stamps does not.
"""

import asyncio
import socket
import struct
import sys
from collections.abc import Callable
from time import time

_SO_TIMESTAMPNS = 35  # Linux's, which the socket module does not name
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_READ_BYTES = 16 << 10

OnRead = Callable[[bytes, float], None]  # is given the bytes, and how many seconds they had waited for us


class StampedReader:
    """Reads in place of a transport, which cannot ask for stamps, until the connection ends."""

    def __init__(self, transport: asyncio.Transport, connection: socket.socket, on_read: OnRead) -> None:
        self._transport = transport
        self._connection = connection
        self._on_read = on_read
        self._loop = asyncio.get_running_loop()
        transport.pause_reading()
        self._loop.add_reader(connection, self._read)

    def close(self) -> None:
        if self._connection.fileno() >= 0:
            self._loop.remove_reader(self._connection)
            self._connection.close()

    def _read(self) -> None:
        try:
            data, stamps, _, _ = self._connection.recvmsg(_READ_BYTES, _STAMP_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            self._transport.close()
        elif stamps:
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            self._on_read(data, time() - seconds - nanoseconds / 1e9)
        else:  # the kernel takes a moment to begin
            self._on_read(data, 0)


def read_with_stamps(transport: asyncio.Transport, on_read: OnRead) -> StampedReader | None:
    """Take over the reading of a connection without TLS. Where there are no stamps, the transport goes on."""
    if sys.platform != "linux":
        return None
    connection = transport.get_extra_info("socket")
    try:
        connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        copy = connection.dup()  # the loop lets nobody else watch a transport's own descriptor
    except OSError:
        return None
    copy.setblocking(False)
    return StampedReader(transport, copy, on_read)

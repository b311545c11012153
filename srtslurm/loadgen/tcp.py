"""What the kernel knows of a connection, and can do for it. Every call does nothing where that is not offered."""

import contextlib
import socket
import struct
import sys
from typing import NamedTuple

# Closing with a reset leaves no TIME_WAIT, which would use up the ports at about 470 requests a second.
_NO_LINGER = struct.pack("ii", 1, 0)
_TCP_INFO = struct.Struct("B51xI12xI28xI")  # Linux's tcpi_state, _last_data_recv, _rtt and _total_retrans
_ESTABLISHED = 1


class TcpInfo(NamedTuple):
    open: bool  # the server has not closed its end
    idle_s: float  # since data last came, to within a tick of the kernel's clock
    round_trip_s: float
    retransmissions: int


def info(connection: socket.socket) -> TcpInfo | None:
    if sys.platform != "linux":
        return None
    try:
        data = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        state, idle_ms, round_trip_us, retransmissions = _TCP_INFO.unpack(data)
    except (OSError, struct.error):  # sandboxes' kernels may give less
        return None
    return TcpInfo(state == _ESTABLISHED, idle_ms / 1e3, round_trip_us / 1e6, retransmissions)


def reset_on_close(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)


def wake_at(connection: socket.socket, size: int) -> None:
    """Have the connection count as readable only once it holds this many bytes, or has been closed."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

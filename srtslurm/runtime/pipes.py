"""Reads what a child writes, in whole lines, without ever blocking the supervisor."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

CHUNK = 1 << 18


class LinePipe:
    """Hands on as many whole lines at once as have come, which keeps a chatty engine cheap.

    A line longer than CHUNK is handed on in parts, and `cut` says where a part may end.
    """

    def __init__(self, take: Callable[[bytes], None], cut: Callable[[bytes], int]) -> None:
        self._take = take
        self._cut = cut
        self._partial = b""
        self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        asyncio.get_running_loop().add_reader(self._outlet, self._read)

    def close(self) -> None:
        """Take what is left without waiting for the end, which a stray child could put off for ever."""
        for _ in range(16):
            if not self._read():
                break
        if self._partial:
            self._take(self._partial)
        asyncio.get_running_loop().remove_reader(self._outlet)
        os.close(self._outlet)

    def _read(self) -> bool:
        try:
            data = os.read(self._outlet, CHUNK)
        except BlockingIOError:
            return False
        if not data:
            asyncio.get_running_loop().remove_reader(self._outlet)
            return False
        data = self._partial + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > CHUNK:
            end = self._cut(data)
        self._partial = data[end:]
        if end:
            self._take(data[:end])
        return True

"""The table of a phase's requests, in memory that all its processes share."""

import ctypes
import mmap
import multiprocessing

import numpy as np
from numpy.typing import NDArray

# Times are on the machine's monotonic clock, which all processes share.
RECORD = np.dtype(
    [
        ("start", "f8"),
        ("first", "f8"),  # when the first token came
        ("last", "f8"),  # when the last token came
        ("end", "f8"),  # when the slot came free; 0 until the row is complete
        ("prompt_tokens", "i8"),
        ("output_tokens", "i8"),
        ("error", "S16"),
        ("first_tokens", "i4"),  # see Answer for this and the next two
        ("tpot_error", "f4"),
        ("timed", "?"),
    ],
    align=True,
)

Records = NDArray[np.void]


class Counts(ctypes.Structure):
    limit: int  # requests to send in all
    claimed: int
    ended: int
    failed: int
    chunks: int  # of all answers, ended or not
    completed_chunks: int
    completed_tokens: int
    closed: bool
    last_token_time: float  # when any stream last made progress

    _fields_ = (
        ("limit", ctypes.c_int64),
        ("claimed", ctypes.c_int64),
        ("ended", ctypes.c_int64),
        ("failed", ctypes.c_int64),
        ("chunks", ctypes.c_int64),
        ("completed_chunks", ctypes.c_int64),
        ("completed_tokens", ctypes.c_int64),
        ("closed", ctypes.c_bool),
        ("last_token_time", ctypes.c_double),
    )


class RequestTable:
    """It has a row for each request, and says which request is next."""

    def __init__(self, requests: int, claimed: int) -> None:
        self.records: Records = np.frombuffer(mmap.mmap(-1, requests * RECORD.itemsize), RECORD)
        self.counts = Counts.from_buffer(mmap.mmap(-1, ctypes.sizeof(Counts)))
        self.counts.limit = requests
        self.counts.claimed = claimed
        self._lock = multiprocessing.get_context("fork").Lock()

    def claim(self, after_failure: bool) -> int | None:
        """Count a request as ended, and return the next one for its slot."""
        counts = self.counts
        with self._lock:
            counts.ended += 1
            if after_failure:
                counts.failed += 1
            if counts.closed or counts.claimed >= counts.limit:
                return None
            counts.claimed += 1
            return counts.claimed - 1

    def add_progress(self, chunks: int, completed_chunks: int, completed_tokens: int) -> None:
        with self._lock:
            self.counts.chunks += chunks
            self.counts.completed_chunks += completed_chunks
            self.counts.completed_tokens += completed_tokens

    def shorten(self, wave: int) -> None:
        """Drop as many whole waves of requests from the end as have not been begun."""
        with self._lock:
            unclaimed_waves = (self.counts.limit - self.counts.claimed) // wave
            self.counts.limit -= unclaimed_waves * wave

    def close(self) -> None:
        """Start no more requests. Those in flight run to their end."""
        self.counts.closed = True

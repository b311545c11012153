"""Hides secrets in what steps print."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

_SHORTEST = 4  # a shorter piece would hide the log rather than the secret
_SHORTEST_END = 6  # of a secret that was cut in two


class Masker:
    """Works line by line, since output does: each line of a secret is hidden wherever it stands."""

    def __init__(self, secrets: Iterable[str]) -> None:
        pieces = {line for secret in secrets for line in (*secret.splitlines(), json.dumps(secret)[1:-1])}
        self._pieces = sorted((os.fsencode(each) for each in pieces if len(each) >= _SHORTEST), key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        for piece in self._pieces:
            data = data.replace(piece, b"***")
        return data

    def mask_ends(self, data: bytes) -> bytes:
        """Hide the start or the end of a secret where it stands without the rest.

        srun relays a line of over 1,024 bytes in pieces, and other tasks' lines can come between them.
        """
        for piece in self._pieces:
            if len(piece) <= _SHORTEST_END:
                continue
            if piece[:_SHORTEST_END] in data:
                data = _mask_starts(data, piece)
            if piece[-_SHORTEST_END:] in data:
                data = _mask_starts(data[::-1], piece[::-1])[::-1]
        return data

    def mask_text(self, text: str) -> str:
        return os.fsdecode(self.mask(os.fsencode(text)))

    def safe_cut(self, data: bytes) -> int:
        """How much of an unfinished line can be masked now, without dividing a secret."""
        if not self._pieces:
            return len(data)
        cut = max(0, len(data) - len(self._pieces[0]))
        while (start := self._start_of_piece_across(data, cut)) is not None:
            cut = start
        return cut

    def _start_of_piece_across(self, data: bytes, cut: int) -> int | None:
        for piece in self._pieces:
            start = data.find(piece, max(0, cut - len(piece) + 1), cut + len(piece) - 1)
            if start >= 0:
                return start
        return None


def _mask_starts(data: bytes, secret: bytes) -> bytes:
    """Wherever the data starts to spell the secret, hide as much as it spells."""
    rest = secret[_SHORTEST_END:]
    first, *sections = data.split(secret[:_SHORTEST_END])
    kept = [section[_shared_length(section, rest) :] for section in sections]
    return b"***".join([first, *kept])


def _shared_length(one: bytes, other: bytes) -> int:
    """How many bytes the two have in common at their start."""
    for position, (mine, theirs) in enumerate(zip(one, other)):
        if mine != theirs:
            return position
    return min(len(one), len(other))

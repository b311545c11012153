"""Hides secrets in what steps print."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

_SHORTEST = 4  # a shorter piece would hide the log rather than the secret


class Masker:
    """Works line by line, since output does: each line of a secret is hidden wherever it stands."""

    def __init__(self, secrets: Iterable[str]) -> None:
        pieces = {line for secret in secrets for line in (*secret.splitlines(), json.dumps(secret)[1:-1])}
        self._pieces = sorted((os.fsencode(each) for each in pieces if len(each) >= _SHORTEST), key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        for piece in self._pieces:
            data = data.replace(piece, b"***")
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

"""Writing files so that readers on other machines see them whole or not at all."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_READ_BYTES = 1 << 16


def read_file(path: str, most_bytes: int = sys.maxsize) -> bytes:
    """Read a file. A small one takes half as long as through `open`, and large runs have a million."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        parts = []
        while part := os.read(descriptor, min(_READ_BYTES, most_bytes)):
            parts.append(part)
            most_bytes -= len(part)
        return b"".join(parts)
    finally:
        os.close(descriptor)


def write_file(path: str, data: bytes) -> None:
    """Write a file that nobody reads yet, as quickly as `read_file` reads one."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        unwritten = memoryview(data)
        while unwritten:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
    finally:
        os.close(descriptor)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any, mode: int = 0o666) -> None:
    publish(path, json.dumps(value, indent=1).encode(), mode)


def publish(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write, then rename, so that a full disk or a kill never leaves half a file under the real name.

    It makes the file's own folder and none above it, or a job would bring back a run that was deleted or moved.
    """
    with _draft(path, data, mode) as draft:
        draft.replace(path)


def publish_new(path: Path, data: bytes, mode: int = 0o666) -> bool:
    """Publish a file unless it exists, and say whether this call did. Of several at once, exactly one does."""
    with _draft(path, data, mode) as draft:
        try:
            os.link(draft, path)  # atomic on NFS and Lustre too
        except FileExistsError:
            return draft.stat().st_nlink > 1  # NFS repeats a request whose answer was lost
    return True


@contextlib.contextmanager
def _draft(path: Path, data: bytes, mode: int) -> Iterator[Path]:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)

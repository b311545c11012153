"""The cache's folder. An entry is written under a private name and then renamed, so it is whole or absent.

KIND/KEY/             an entry, which never changes
KIND/KEY/.entry.json  Contents; its time is that of the entry's last use
.drafts/              entries that are being written or removed
.claims/, .holds/     see claims.py and holds.py
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from srtslurm.cache import holds
from srtslurm.cache.claims import Claim, heartbeat
from srtslurm.cache.entries import digest
from srtslurm.errors import UserError
from srtslurm.rundir import records, tokens

DEFAULT_FOLDER = ".srtslurm-cache"  # beside the runs
KINDS = ("images", "models", "wheels", "tools", "kernels")
LIMIT_VARIABLE = "SRTSLURM_CACHE_LIMIT"  # in bytes
ABANDONED_S = 3600  # a draft that has not been touched for this long has no writer
_CONTENTS = ".entry.json"
_POLL_S = 0.5


@dataclass(frozen=True)
class Contents:
    label: str = ""
    sizes: dict[str, int] = field(default_factory=dict)  # of each file


@dataclass(frozen=True)
class CacheEntry:
    name: str
    label: str
    size: int
    last_used: float
    needed_by: tuple[str, ...]  # the runs that hold it


def default_root(runs: Path) -> Path | None:
    """The user's own cache beside the runs in this folder, or None if there can be none.

    It holds programs, so one that somebody else has made there, as in /tmp, is never taken.
    """
    for name in (DEFAULT_FOLDER, f"{DEFAULT_FOLDER}-{os.getuid()}"):
        try:
            if (runs / name).lstat().st_uid == os.getuid():
                return runs / name
        except FileNotFoundError:
            return runs / name if not runs.exists() or os.access(runs, os.W_OK) else None
        except OSError:
            return None
    return None


class Cache:
    def __init__(self, root: Path, limit_bytes: int = 0) -> None:
        """A limit of 0 is none."""
        self.root = root
        self.limit_bytes = limit_bytes

    def find(self, name: str) -> Path | None:
        """Return an entry's folder if it is whole, and note the use. Scratch file systems purge single files."""
        folder = self.root / name
        try:
            contents = records.read(Contents, folder / _CONTENTS)
            if any((folder / file).lstat().st_size != size for file, size in contents.sizes.items()):
                return None
        except (OSError, records.DamagedFileError):
            return None
        with contextlib.suppress(OSError):  # it may be a colleague's
            os.utime(folder / _CONTENTS)
        return folder

    def names(self, prefix: str) -> list[str]:
        """The entries whose names start with KIND/ and any more, in order."""
        kind, _, start = prefix.partition("/")
        try:
            return sorted(f"{kind}/{path.name}" for path in (self.root / kind).iterdir() if path.name.startswith(start))
        except OSError:
            return []

    @contextlib.contextmanager
    def claim(self, name: str, label: str) -> Iterator[Path | None]:
        """Yield a folder to write the entry in, or None if it exists, after waiting for any other writer."""
        claim = self._claim(name)
        while self._must_wait(name, claim):
            time.sleep(_POLL_S)
        with self._fill(name, label, claim) as draft:
            yield draft

    @contextlib.asynccontextmanager
    async def claim_async(self, name: str, label: str) -> AsyncIterator[Path | None]:
        """`claim`, for a caller whose event loop must go on while it waits."""
        claim = self._claim(name)
        while self._must_wait(name, claim):
            await asyncio.sleep(_POLL_S)
        with self._fill(name, label, claim) as draft:
            yield draft

    @contextlib.contextmanager
    def write(self, name: str, label: str, *also_alive: Path) -> Iterator[Path]:
        """Yield an empty folder, which becomes the entry unless the block raises or another writer is first."""
        draft = self._new_draft_path()
        draft.mkdir()
        try:
            (draft / _CONTENTS).touch()
            with heartbeat(draft, *also_alive):
                yield draft
            self._publish(draft, name, label)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        # A container does not see the runs, so it cannot tell what their jobs still need.
        if self.limit_bytes and self.root != Path(tokens.CACHE_INSIDE):
            self.prune(self.limit_bytes, spare=[name])

    def entries(self) -> list[CacheEntry]:
        """Every entry, the least recently used first."""
        active = holds.active(self.root)
        entries = []
        for name in (name for kind in KINDS for name in self.names(kind)):
            try:
                contents = records.read(Contents, self.root / name / _CONTENTS)
                last_used = (self.root / name / _CONTENTS).stat().st_mtime
            except (OSError, records.DamagedFileError):
                continue  # it is not ours to remove: cache_dir may name a folder that holds other things
            runs = sorted({hold.run for hold in active if name.startswith(hold.entries)})
            entries.append(CacheEntry(name, contents.label, sum(contents.sizes.values()), last_used, tuple(runs)))
        return sorted(entries, key=lambda entry: entry.last_used)

    def prune(self, limit_bytes: int, spare: Collection[str] = ()) -> list[CacheEntry]:
        """Remove the least recently used entries that no job needs, until the rest fit. Return those removed."""
        self._remove_abandoned_drafts()
        holds.remove_ended(self.root)
        entries = self.entries()
        total = sum(entry.size for entry in entries)
        removed = []
        for entry in entries:
            if limit_bytes and total <= limit_bytes:
                break
            if not entry.needed_by and entry.name not in spare and self.remove(entry.name):
                total -= entry.size
                removed.append(entry)
        return removed

    def remove(self, name: str) -> bool:
        try:
            doomed = (self.root / name).rename(self._new_draft_path())  # first, so that nobody finds half of it
        except OSError:
            return False
        shutil.rmtree(doomed, ignore_errors=True)
        return True

    def _claim(self, name: str) -> Claim:
        return Claim(self.root / ".claims" / digest(name))

    def _must_wait(self, name: str, claim: Claim) -> bool:
        """Take the claim if the entry is missing. Return whether another writer has it."""
        return not self.find(name) and not claim.take()

    @contextlib.contextmanager
    def _fill(self, name: str, label: str, claim: Claim) -> Iterator[Path | None]:
        if not claim.taken:  # the entry was found
            yield None
            return
        try:
            if self.find(name):  # its writer finished just before we took the claim
                yield None
            else:
                with self.write(name, label, claim.path) as draft:
                    yield draft
        finally:
            claim.release()
            self._give_to_owner(claim.path.parent)

    def _new_draft_path(self) -> Path:
        drafts = self.root / ".drafts"
        drafts.mkdir(parents=True, exist_ok=True)
        self._give_to_owner(drafts)
        return drafts / os.urandom(8).hex()

    def _publish(self, draft: Path, name: str, label: str) -> None:
        if not (draft / _CONTENTS).exists():
            raise UserError(f"the cache {self.root} was deleted while {label} was being written to it; try again")
        paths = [path for path in draft.rglob("*") if path != draft / _CONTENTS]
        sizes = {str(path.relative_to(draft)): path.lstat().st_size for path in paths if not path.is_dir()}
        (draft / _CONTENTS).write_bytes(records.encode(Contents(label, sizes)))
        folder = self.root / name
        folder.parent.mkdir(exist_ok=True)
        self._give_to_owner(folder.parent, draft, draft / _CONTENTS, *paths)
        if folder.exists() and not self.find(name):
            self.remove(name)
        try:
            draft.rename(folder)  # fails if another writer's entry is there
        except OSError:
            if not self.find(name):
                raise

    def _give_to_owner(self, *paths: Path) -> None:
        """Root in a Docker container would otherwise leave files that the user cannot remove."""
        if os.geteuid() != 0:
            return
        with contextlib.suppress(OSError):
            owner = self.root.stat()
            for path in paths:
                os.lchown(path, owner.st_uid, owner.st_gid)

    def _remove_abandoned_drafts(self) -> None:
        for draft in (self.root / ".drafts").glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > ABANDONED_S:
                    # A writer that was only paused must not go on to publish what is left.
                    shutil.rmtree(draft.rename(self._new_draft_path()), ignore_errors=True)

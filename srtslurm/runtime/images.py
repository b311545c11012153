"""Imports each registry image once, and finds out what exactly an image is."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from srtslurm.rundir.files import publish
from srtslurm.rundir.steps import Step
from srtslurm.runtime.containers import Runtime, is_path, reference, short_hash
from srtslurm.runtime.failure import Failure, say
from srtslurm.runtime.nodes import Agents

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Images:
    def __init__(self, runtime: Runtime, folder: Path, agents: Agents) -> None:
        self._runtime, self._folder, self._agents = runtime, folder, agents
        self._lock = asyncio.Lock()
        self.known: dict[str, dict[str, Any]] = {}

    def file(self, image: str, node: int) -> str:
        """What the runtime is given in that image's place."""
        if is_path(image) or not self._runtime.suffix:
            return image
        name = re.sub(r"[^\w.-]+", "-", reference(image))[-100:]
        return str(self._folder / f"{name}-{self._agents.nodes[node].arch}-{short_hash(image)}{self._runtime.suffix}")

    async def fetch(self, image: str, node: int, run: Callable[[Step], Awaitable[None]]) -> None:
        """Each job imports under a name of its own, and the first to finish publishes: waiting would cost as much."""
        file = Path(self.file(image, node))
        if str(file) == image or file.exists():
            return
        async with self._lock:
            if file.exists():
                return
            say(f"importing {image}")
            self._folder.mkdir(exist_ok=True)
            draft = file.with_name(f".{os.urandom(6).hex()}{file.suffix}")
            try:
                await run(Step("import", "setup", tuple(self._runtime.fetch(image, str(draft))), (node,), False))
                digest = await self._inspect(image, str(draft), node)
                with contextlib.suppress(FileExistsError):
                    os.link(draft, file)
                    publish(file.with_suffix(".digest"), digest.encode())
            except Failure as failure:
                failure.fix = f"check that {image} still exists and that the nodes can reach it, or give a local image"
                raise
            finally:
                draft.unlink(missing_ok=True)

    async def describe(self, image: str, node: int) -> None:
        if image in self.known:
            return
        facts = self.known[image] = {}
        file = Path(self.file(image, node))
        with contextlib.suppress(OSError):
            if is_path(image):
                # Hashing tens of gigabytes would not be cheap; these two tell one file from its replacement.
                facts.update(bytes=file.stat().st_size, modified=file.stat().st_mtime)
            elif self._runtime.suffix:
                facts["digest"] = file.with_suffix(".digest").read_text() or None
            else:
                facts["digest"] = await self._inspect(image, image, node) or None

    async def _inspect(self, image: str, file: str, node: int) -> str:
        if not (match := _DIGEST.search(image)):
            answers = await self._agents.ask("run", {node: self._runtime.inspect(image, file)})
            match = _DIGEST.search(answers[node])
        return match[0] if match else ""


def mismatches(identity: dict[str, str], images: dict[str, dict[str, Any]], versions: dict[str, Any]) -> list[str]:
    """Where what ran is known to differ from what the recipe expects. A file does not say where it came from."""
    found = [
        f"{name} is {versions[name] or 'not installed'}, but the recipe expects {wanted}"
        for name, wanted in identity.items()
        if name in versions and wanted not in (versions[name], (versions[name] or "").partition("+")[0])
    ]
    if (wanted := identity.get("image")) and images and not any(map(is_path, images)):
        names = {*map(reference, images), *(facts.get("digest") for facts in images.values())}
        if not names & {reference(wanted), wanted.rpartition("@")[2]}:
            found.append(f"the image is {', '.join(images)}, but the recipe expects {wanted}")
    return found

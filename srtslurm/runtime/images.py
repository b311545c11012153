"""Imports each registry image once, and finds out what exactly an image is."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from srtslurm.rundir.files import publish
from srtslurm.rundir.state import ImageFacts
from srtslurm.rundir.steps import Step
from srtslurm.runtime.containers import ContainerRuntime, FileRuntime, is_path, reference, short_hash
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import log
from srtslurm.runtime.nodes import Agents

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Images:
    def __init__(self, runtime: ContainerRuntime, folder: Path, agents: Agents) -> None:
        self._runtime = runtime
        self._folder = folder
        self._agents = agents
        self._importing = asyncio.Lock()
        self.known: dict[str, ImageFacts] = {}

    def file(self, image: str, node: int) -> str:
        """What the runtime is given in that image's place."""
        if is_path(image) or not isinstance(self._runtime, FileRuntime):
            return image
        name = re.sub(r"[^\w.-]+", "-", reference(image))[-100:]
        architecture = self._agents.nodes[node].arch
        return str(self._folder / f"{name}-{architecture}-{short_hash(image)}{self._runtime.suffix}")

    async def fetch(self, image: str, node: int, run: Callable[[Step], Awaitable[None]]) -> None:
        """Import a registry image, if the runtime needs a file and the run has none yet.

        Each job imports under a name of its own, and the first to finish publishes: waiting would cost as much.
        """
        if is_path(image) or not isinstance(self._runtime, FileRuntime):
            return
        file = Path(self.file(image, node))
        if file.exists():
            return
        async with self._importing:
            if file.exists():
                return
            log(f"importing {image}")
            self._folder.mkdir(exist_ok=True)
            draft = file.with_name(f".{os.urandom(6).hex()}{file.suffix}")
            argv = tuple(self._runtime.import_command(image, str(draft)))
            try:
                await run(Step("import", "setup", argv, (node,), service=False))
                digest = await self._digest(image, str(draft), node)
                with contextlib.suppress(FileExistsError):
                    os.link(draft, file)
                    publish(file.with_suffix(".digest"), digest.encode())
            except Failure as failure:
                failure.fix = f"check that {image} still exists and that the nodes can reach it, or give a local image"
                raise
            finally:
                draft.unlink(missing_ok=True)

    async def describe(self, image: str, node: int) -> None:
        """Add an image that has started on that node to `known`."""
        if image in self.known:
            return
        self.known[image] = ImageFacts()
        with contextlib.suppress(OSError):
            self.known[image] = await self._facts(image, node)

    async def _facts(self, image: str, node: int) -> ImageFacts:
        if is_path(image):
            # Hashing tens of gigabytes would not be cheap; these two tell one file from its replacement.
            stat = Path(image).stat()
            return ImageFacts(bytes=stat.st_size, modified=stat.st_mtime)
        if isinstance(self._runtime, FileRuntime):
            digest = Path(self.file(image, node)).with_suffix(".digest").read_text()
        else:
            digest = await self._digest(image, image, node)
        return ImageFacts(digest=digest or None)

    async def _digest(self, image: str, file: str, node: int) -> str:
        match = _DIGEST.search(image)
        if not match:
            printed = await self._agents.run({node: self._runtime.digest_command(image, file)})
            match = _DIGEST.search(printed[node])
        return match[0] if match else ""


def mismatches(
    identity: Mapping[str, str], images: Mapping[str, ImageFacts], versions: Mapping[str, str | None]
) -> tuple[str, ...]:
    """List where what ran is known to differ from what the recipe expects. A version of None is not installed."""
    found = []
    for name, expected in identity.items():
        if name not in versions:
            continue
        version = versions[name] or "not installed"
        public_version = version.partition("+")[0]
        if expected not in (version, public_version):
            found.append(f"{name} is {version}, but the recipe expects {expected}")

    expected = identity.get("image", "")
    # A file does not say where it came from.
    if expected and images and not any(map(is_path, images)):
        names = {reference(image) for image in images} | {facts.digest for facts in images.values()}
        if names.isdisjoint({reference(expected), expected.rpartition("@")[2]}):
            found.append(f"the image is {', '.join(images)}, but the recipe expects {expected}")
    return tuple(found)

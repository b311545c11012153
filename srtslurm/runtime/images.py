"""Imports each registry image once, and finds out what exactly an image is."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from srtslurm.cache import entries
from srtslurm.cache.store import Cache
from srtslurm.rundir import tokens
from srtslurm.rundir.state import ImageFacts
from srtslurm.rundir.steps import Job, Step
from srtslurm.runtime.containers import ContainerRuntime, FileRuntime, by_digest, is_path, reference
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.joblog import log
from srtslurm.runtime.nodes import Agents

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Images:
    """A job's images. A registry image is run by the digest that its name had at submission, if that is known."""

    def __init__(self, runtime: ContainerRuntime, cache_dir: Path, agents: Agents, job: Job) -> None:
        self._runtime = runtime
        self._agents = agents
        self._job = job
        self._cache = Cache(cache_dir, job.cache_limit_bytes)
        self._importing = asyncio.Lock()
        self.known: dict[str, ImageFacts] = {}

    def file(self, image: str, node: int) -> str:
        """What the runtime is given in that image's place."""
        if is_path(image):
            return image
        if not isinstance(self._runtime, FileRuntime):
            return self._pinned(image)
        return str(self._cache.root / self._entry(image, node, self._runtime) / f"image{self._runtime.suffix}")

    async def fetch(self, image: str, node: int, run: Callable[[Step], Awaitable[None]]) -> None:
        """Import a registry image, if the runtime needs a file and the cache has none. Jobs wait for each other's."""
        if is_path(image) or not isinstance(self._runtime, FileRuntime):
            return
        entry = self._entry(image, node, self._runtime)
        if self._cache.find(entry):
            return
        async with self._importing, self._cache.claim_async(entry, label=image) as draft:
            if draft is None:
                return
            log(f"importing {image}")
            file = str(draft / f"image{self._runtime.suffix}")
            argv = tuple(self._runtime.import_command(self._pinned(image), file))
            try:
                await run(Step("import", "setup", argv, (node,), service=False))
            except Failure as failure:
                failure.fix = f"check that {image} still exists and that the nodes can reach it, or give a local image"
                raise
            (draft / "digest").write_text(await self._digest(self._pinned(image), file, node))

    def _pin(self, image: str) -> str:
        """The image's digest; or if no registry gave one, the run's id, so that the run's jobs share one import."""
        if match := _DIGEST.search(image):
            return match[0]
        return self._job.pins.get(tokens.pin(image), f"run-{self._job.run}")

    def _pinned(self, image: str) -> str:
        pin = self._pin(image)
        return by_digest(image, pin) if _DIGEST.fullmatch(pin) else image

    def _entry(self, image: str, node: int, runtime: FileRuntime) -> str:
        return entries.image(image, self._pin(image), self._agents.nodes[node].arch, runtime.suffix)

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
            digest = Path(self.file(image, node)).with_name("digest").read_text()
        else:
            digest = await self._digest(self._pinned(image), image, node)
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

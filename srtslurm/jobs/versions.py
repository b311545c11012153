"""What an image's name means at this moment."""

import contextlib
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from srtslurm.errors import UserError

DEADLINE_S = 6


def image_versions(images: Iterable[str]) -> dict[str, str]:
    """Each image, to its digest, or a file's size and time. One that cannot be found out in time is left out."""
    versions: dict[str, str] = {}

    def look_up(image: str) -> None:
        with contextlib.suppress(UserError, OSError):
            versions[image] = _version(image)

    # All at once, under one deadline: a name look-up can hang for longer than any socket's timeout.
    threads = [threading.Thread(target=look_up, args=(image,), daemon=True) for image in set(images)]
    deadline = time.monotonic() + DEADLINE_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return versions.copy()


def _version(image: str) -> str:
    if image.startswith("/"):
        stat = Path(image).stat()
        return f"{stat.st_mtime:.0f}:{stat.st_size}"

    from srtslurm.jobs import registry

    return registry.resolve(image).digest

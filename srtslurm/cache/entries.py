"""The names of the cache's entries. Each is KIND/KEY, and its key covers all that decides its content."""

import hashlib
import re


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip(".-")[-80:]


def image(reference: str, pin: str, architecture: str, suffix: str) -> str:
    return f"{image_prefix(reference, pin)}{architecture}{suffix}"


def image_prefix(reference: str, pin: str) -> str:
    """What an image's entries for all architectures and runtimes start with. A digest is the same under any name."""
    if pin.startswith("sha256:"):
        return f"images/{slug(pin)}-"
    return f"images/{slug(reference)}-{digest(reference, pin)}-"


def model(repository: str, pin: str) -> str:
    return f"models/{slug(repository)}-{digest(repository)[:6]}-{pin}"

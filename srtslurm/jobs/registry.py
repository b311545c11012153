"""Asking a container registry whether an image is still there, by the OCI distribution API."""

import hashlib
import http.client
import json
import re
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass

from srtslurm.errors import UserError

TIMEOUT_S = 3
MAX_BYTES = 4 << 20  # the specification's limit for a manifest
ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class MissingError(UserError):
    """The registry says that it has no such image."""


class UncheckedError(UserError):
    """The registry did not say."""


@dataclass(frozen=True)
class Image:
    digest: str
    architectures: frozenset[str]  # as `uname -m` spells them


def locate(reference: str) -> tuple[str, str]:
    """The repository's URL, and the tag or digest. Takes Docker's spelling and enroot's ([USER@]REGISTRY#NAME)."""
    name = re.sub(r"^(?:[^@#]*@)?([^@#]*)#", r"\1/", reference.removeprefix("docker://"))
    if "://" in name:
        raise UncheckedError("it does not come from a registry that we can ask")
    name, _, digest = name.partition("@")
    host, slash, rest = name.partition("/")
    if not (slash and re.search(r"[.:]|^localhost$", host)):
        host = "docker.io"
        rest = name
    repository, _, tag = rest.partition(":")
    if host.endswith("docker.io"):
        host = "registry-1.docker.io"
        if "/" not in repository:
            repository = f"library/{repository}"
    scheme = "http" if re.fullmatch(r"(localhost|127\.[\d.]+)(:\d+)?", host) else "https"
    return f"{scheme}://{host}/v2/{repository}", digest or tag or "latest"


def resolve(reference: str) -> Image:
    """Look an image up. Raises MissingError if the registry says that it has none, and else UncheckedError."""
    repository, tag = locate(reference)
    try:
        body = _get(f"{repository}/manifests/{tag}")
        manifest = json.loads(body)
        if "manifests" in manifest:
            platforms = [entry["platform"] for entry in manifest["manifests"]]
        else:
            platforms = [json.loads(_get(f"{repository}/blobs/{manifest['config']['digest']}"))]
        names = {platform["architecture"] for platform in platforms} - {"unknown"}  # attestations
    except urllib.error.HTTPError as error:
        # A proxy's 404 says nothing about the image. A registry's names its reason.
        if error.code == 404 and re.search(rb"_UNKNOWN|NOT_FOUND", error.read(4096)):
            raise MissingError(f"the registry has no {tag} in {repository.partition('/v2/')[2]}") from None
        private = ": the image is private, or its name is wrong" if error.code in (401, 403) else ""
        raise UncheckedError(f"the registry answered {error.code}{private}") from None
    except (OSError, http.client.HTTPException) as error:
        raise UncheckedError(f"the registry cannot be reached ({getattr(error, 'reason', error)})") from None
    except (ValueError, LookupError, TypeError):
        raise UncheckedError("the registry's answer was not an image's manifest") from None
    architectures = frozenset(ARCHITECTURES.get(name, name) for name in names)
    return Image(f"sha256:{hashlib.sha256(body).hexdigest()}", architectures)


def _get(url: str, token: str = "") -> bytes:
    request = urllib.request.Request(url, headers={"Accept": ", ".join(MANIFESTS)})
    if token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        return _read(request)
    except urllib.error.HTTPError as error:
        # Even public images take a token, which anyone may have.
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', error.headers.get("WWW-Authenticate", "")))
        realm = challenge.pop("realm", "")
        if token or error.code != 401 or not realm.startswith(("https://", "http://")):
            raise
    grant = json.loads(_read(urllib.request.Request(f"{realm}?{urllib.parse.urlencode(challenge)}")))
    token = grant["token"] if "token" in grant else grant["access_token"]
    return _get(url, token or "none")  # an empty one would start the exchange again


def _read(request: urllib.request.Request) -> bytes:
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
        return bytes(response.read(MAX_BYTES))

"""Standing servers: finding one, and making sure that it is the deployment that a recipe describes."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.jobs import keys, staging
from srtslurm.jobs.status import Tracker, points_of
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.facts import Facts
from srtslurm.rundir.files import publish
from srtslurm.rundir.points import read_facts
from srtslurm.site.cluster import Cluster


@dataclass(frozen=True)
class StandingServer:
    url: str
    facts: Facts | None = None  # known if `srtslurm serve` started it
    key: str = field(default="", repr=False)  # likewise, if it is this user's


@dataclass(frozen=True)
class ListedModel:
    name: str
    simulated: bool


def register(url: str, run: Path, cluster: Cluster) -> None:
    """Note which run serves at a URL, so that `find` can tell its settings."""
    staging.root(cluster).mkdir(parents=True, exist_ok=True)
    publish(_pointer(cluster, url), os.fsencode(run))


def find(server: str, cluster: Cluster) -> StandingServer:
    """The server at a URL, or of the run in a folder."""
    if "://" not in server:
        if not Path(server).is_dir():
            raise UserError(f"--server {server}: give a URL that starts with http, or the folder that `serve` printed")
        found = _served_by(Path(server))
        if found is None:
            raise UserError(f"--server {server}: it is not serving; `srtslurm status` says why")
        register(found.url, Path(server).resolve(), cluster)
        return found
    url = _base_url(server)
    try:
        found = _served_by(Path(os.fsdecode(_pointer(cluster, url).read_bytes())))
    except (OSError, UserError):  # it is not ours, or its run has been removed
        found = None
    if found and found.url == url:
        return found
    return StandingServer(url)


def verify(points: Sequence[PlannedPoint], server: StandingServer, simulate: bool) -> list[PlannedPoint]:
    """Refuse points whose settings are not the server's, since its figures would be filed under them."""
    models = _list_models(server.url, server.key)
    simulated = any(model.simulated for model in models)
    if simulated and not simulate:
        raise UserError(f"{server.url} is a simulated server; add --simulate")
    if simulate and not simulated:
        raise UserError(f"{server.url} is not a simulated server; drop --simulate")
    for point in points:
        differences = _differences(point, server, models)
        if differences:
            heading = f"{point.facts.name} is not what {server.url} runs; use its recipe, or serve this one:"
            raise UserError("\n  ".join([heading, *differences]))
    if server.key:
        points = [keys.with_key(point, server.key) for point in points]
    verified = server.facts is not None
    return [replace(point, facts=replace(point.facts, server_verified=verified)) for point in points]


def _differences(point: PlannedPoint, server: StandingServer, models: list[ListedModel]) -> list[str]:
    if server.facts is None:
        names = [model.name for model in models]
        if point.served_name in names:
            return []
        return [f"served model name: the server has {', '.join(names)}, and the recipe {point.served_name}"]
    ours = json.loads(json.dumps(point.facts.deployment))  # as it would be read back
    theirs = server.facts.deployment
    return [
        f"{name}: the server has {theirs.get(name, 'none')}, and the recipe {ours.get(name, 'none')}"
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name)
    ]


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query:
        raise UserError("--server: write http://HOST:PORT, and put any key in OPENAI_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


def _list_models(url: str, key: str) -> list[ListedModel]:
    try:
        listed = json.loads(web.request(f"{url}/v1/models", timeout_s=15, key=key))["data"]
        return [ListedModel(str(model.get("id")), model.get("owned_by") == "simulator") for model in listed]
    except (UserError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{url}/v1/models does not list models: {error}; check the URL and OPENAI_API_KEY") from None


def _served_by(folder: Path) -> StandingServer | None:
    tracker = Tracker.open(folder)
    for name, point in points_of(tracker.poll()).items():
        if point.url:
            facts = read_facts(tracker.folder.point(name))
            if facts.benchmark == "manual":
                return StandingServer(point.url, facts, keys.stored(tracker.folder.path))
    return None


def _pointer(cluster: Cluster, url: str) -> Path:
    """The file that leads from a URL back to the run that serves it."""
    return staging.root(cluster) / "servers" / hashlib.sha256(url.encode()).hexdigest()[:16]

"""Standing servers: starting one, and making sure that a benchmark is aimed at the deployment its recipe describes."""

import hashlib
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from srtslurm import web
from srtslurm.errors import UserError
from srtslurm.jobs import control, display, staging
from srtslurm.jobs.status import Run
from srtslurm.planning.records import PlannedPoint
from srtslurm.rundir.files import publish, read_json
from srtslurm.site.cluster import Cluster


@dataclass(frozen=True)
class Server:
    url: str
    facts: dict[str, Any] | None = None  # its point.json, if `srtslurm serve` started it


def start(run: Run, cluster: Cluster) -> str:
    """Submits the run's one point, waits until it serves, and returns its URL."""
    control.submit_due(run, display.announce)
    shown = ""
    for jobs in control.follow(run, None):
        ((name, point),) = display.points_of(jobs).items()
        if url := _url(run, name, point.status):
            staging.root(cluster).mkdir(parents=True, exist_ok=True)
            publish(_pointer(cluster, url), os.fsencode(run.folder.path))
            return url
        if shown != (line := point.status + (f" ({point.detail})" if point.detail else "")):
            display.say(f"{time.strftime('%H:%M:%S')} {(shown := line)}")
    raise UserError("\n".join([*display.problems({name: point}), f"the server did not start: {point.status}"]))


def find(server: str, cluster: Cluster) -> Server:
    """From the folder of a run that serves, or from any URL."""
    if "://" not in server:
        if not Path(server).is_dir():
            raise UserError(f"--server {server}: give a URL that starts with http, or the folder that `serve` printed")
        if found := _standing(Path(server)):
            return found
        raise UserError(f"--server {server}: it is not serving; `srtslurm status` says why")
    url = _base(server)
    pointer = _pointer(cluster, url)
    folder = Path(os.fsdecode(pointer.read_bytes())) if pointer.exists() else None
    found = _standing(folder) if folder and folder.is_dir() else None
    return found if found and found.url == url else Server(url)


def aim(points: list[PlannedPoint], server: Server, simulate: bool) -> list[PlannedPoint]:
    """Refuses points whose settings are not the server's, since its figures would be filed under them."""
    models = _models(server.url)
    if simulate != any(model.get("owned_by") == "simulator" for model in models):
        truth, fix = ("is not", "drop") if simulate else ("is", "add")
        raise UserError(f"{server.url} {truth} a simulated server; {fix} --simulate")
    for point in points:
        if differences := _differences(point, server, models):
            heading = f"{point.facts.name} is not what {server.url} runs; use its recipe, or serve this one:"
            raise UserError("\n  ".join([heading, *differences]))
    label = {"server": server.url if server.facts else f"{server.url} (its settings are unverified)"}
    return [replace(point, facts=replace(point.facts, settings=point.facts.settings | label)) for point in points]


def _differences(point: PlannedPoint, server: Server, models: list[dict[str, Any]]) -> list[str]:
    ours = json.loads(json.dumps(point.facts.deployment))
    theirs = server.facts["deployment"] if server.facts else ours
    if not server.facts and point.served_name not in (names := [str(model.get("id")) for model in models]):
        ours, theirs = {"served model name": point.served_name}, {"served model name": ", ".join(names)}
    return [
        f"{name}: the server has {theirs.get(name, 'none')}, and the recipe {ours.get(name, 'none')}"
        for name in sorted(ours.keys() | theirs.keys())
        if ours.get(name) != theirs.get(name)
    ]


def _base(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query:
        raise UserError("--server: write http://HOST:PORT, and put any key in OPENAI_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


def _models(url: str) -> list[dict[str, Any]]:
    try:
        return [dict(model) for model in json.loads(web.request(f"{url}/v1/models", timeout_s=15))["data"]]
    except (UserError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{url}/v1/models does not list models: {error}; check the URL and OPENAI_API_KEY") from None


def _standing(folder: Path) -> Server | None:
    run = Run.open(folder)
    for name, point in display.points_of(run.survey()).items():
        facts = read_json(run.folder.point(name).facts)
        if facts["benchmark"] == "manual" and (url := _url(run, name, point.status)):
            return Server(url, facts)
    return None


def _url(run: Run, name: str, status: str) -> str:
    state = run.folder.point(name).state
    return str(read_json(state)["url"]) if status == "running" and state.exists() else ""


def _pointer(cluster: Cluster, url: str) -> Path:
    """Leads from a URL back to the run that serves it."""
    return staging.root(cluster) / "servers" / hashlib.sha256(url.encode()).hexdigest()[:16]

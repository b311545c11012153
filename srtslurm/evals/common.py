"""What the clients share: their entry point, requests to the endpoint, and other projects' programs."""

from __future__ import annotations

import fcntl
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from srtslurm.errors import UserError
from srtslurm.evals.spec import Destination, Spec
from srtslurm.rundir import records
from srtslurm.web import Refused, request

S = TypeVar("S", bound=Spec)
_ERROR = re.compile(r"\w(Error|Exception): \S|\berror:|^ERROR", re.I)


def main(kind: type[S], setup: Callable[[S], None], run: Callable[[S], None]) -> int:
    """`SPEC.json setup` does all that needs no server, and `SPEC.json run` the rest."""
    path, stage = sys.argv[1:]
    spec = records.read(kind, Path(path))
    # A site's proxy fetches packages and data sets, but cannot reach the job's nodes.
    direct = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(spec.to.url).hostname, "127.0.0.1")
    os.environ["no_proxy"] = ",".join(filter(None, direct))
    try:
        {"setup": setup, "run": run}[stage](spec)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def chat(to: Destination, question: str, **settings: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ask one question, and return the answering message and the usage."""
    body = {"model": to.model, "messages": [{"role": "user", "content": question}], **settings}
    text = request(f"{to.url}/v1/chat/completions", body)
    try:
        answer = json.loads(text)
        return dict(answer["choices"][0]["message"]), dict(answer.get("usage") or {})
    except (ValueError, LookupError, TypeError):
        raise Refused(f"not a chat completion: {text[:200]}") from None


def execute(argv: list[str], goal: str, fix: str, quiet: bool = False, cue: str | None = None) -> float | None:
    """Raise UserError with a program's last complaint if it fails. With `quiet`, only then is its output logged.

    Returns the time at which it printed `cue`, if it did.
    """
    complaint = ""
    held = []
    cued = None
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace") as child:
        for line in child.stdout or ():
            if cue and cue in line:
                cued = time.time()
            if quiet:
                held.append(line)
            else:
                print(line, end="", flush=True)
            if line.strip() and (_ERROR.search(line) or not _ERROR.search(complaint)):
                complaint = line.strip("│ \n")
    if child.returncode:
        print("".join(held), end="", flush=True)
        cause = complaint[:400] or f"exit status {child.returncode}"
        raise UserError(f"cannot {goal} ({cause}); {fix}")
    return cued


def program(name: str, chosen: str | None, usual: list[str], scratch: str) -> str:
    """Find a program on the PATH, unless a package was chosen; or else install it on this node, once for the job."""
    if not chosen and (found := shutil.which(name)):
        return found
    packages = [chosen, *usual[1:]] if chosen else usual
    home = Path(scratch, f"{name}-{zlib.crc32(repr((packages, sys.executable, sys.version)).encode()):08x}")
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            goal = f"install {' and '.join(packages)}"
            fix = f"without a package index, put {name} on the PATH, or name a container_image that has it"
            # Images often lack ensurepip, so the installer works from outside the environment.
            execute([sys.executable, "-m", "venv", "--without-pip", str(home)], goal, fix)
            execute([*_installer(str(home / "bin/python")), "--quiet", "--", *packages], goal, fix)
            (home / "installed").touch()
    return str(home / "bin" / name)


def _installer(python: str) -> list[str]:
    if importlib.util.find_spec("pip"):  # first, as a site's index is usually set up for it alone
        return [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    uv = ["uv"] if shutil.which("uv") else [sys.executable, "-m", "uv"]
    return [*uv, "pip", "install", "--python", python]

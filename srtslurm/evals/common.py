"""What the clients share: their entry point, requests to the endpoint, and other projects' programs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from srtslurm.errors import UserError
from srtslurm.evals.spec import Destination, Spec
from srtslurm.rundir import records
from srtslurm.rundir.steps import Call
from srtslurm.web import Refused, request

S = TypeVar("S", bound=Spec)
_KEPT_LINES = 2000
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
    output: deque[str] = deque(maxlen=_KEPT_LINES)
    cued = None
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,  # ours carries the supervisor's answers
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        for line in child.stdout or ():
            if cue and cue in line:
                cued = time.time()
            output.append(line)
            if not quiet:
                print(line, end="", flush=True)
    if child.returncode:
        if quiet:
            print("".join(output), end="", flush=True)
        cause = last_complaint(output) or f"exit status {child.returncode}"
        raise UserError(f"cannot {goal} ({cause}); {fix}")
    return cued


def last_complaint(output: Iterable[str]) -> str:
    """The last line that reads like an error, or else the last of all."""
    lines = [line.strip("│ \n") for line in output if line.strip()]
    complaints = [line for line in lines if _ERROR.search(line)] or lines
    return complaints[-1][:400] if complaints else ""


def post_all(calls: list[Call]) -> None:
    with ThreadPoolExecutor(len(calls) or 1) as pool:  # at once, so that every profiler covers the same time
        list(pool.map(lambda call: request(call.url, call.body or {}), calls))


def raise_file_limit() -> None:
    """Each request in flight holds a file."""
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

"""Single requests to the server under test. This travels with the clients, so it needs only Python 3.9."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from srtslurm.errors import UserError
from srtslurm.rundir.steps import API_KEY


class Refused(UserError):
    """The server is there, and answered with an error."""


def api_key(environment: Mapping[str, str] = os.environ) -> str:
    key = environment.get(API_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{API_KEY} holds a character that cannot be sent in a header; set it again")
    return key


def request(url: str, body: dict[str, Any] | None = None, timeout_s: float = 1800, key: str = "") -> str:
    """A POST of `body` as JSON, or a GET. The longest prompts take minutes to read, and a profiler to save."""
    import http.client
    import urllib.error
    import urllib.request

    data = None if body is None else json.dumps(body).encode()
    key = key or api_key()
    try:
        call = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if key:
            call.add_unredirected_header("Authorization", f"Bearer {key}")
        # A site's proxy cannot reach the job's nodes.
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call, timeout=timeout_s) as answer:
            return str(answer.read().decode(errors="replace"))
    except urllib.error.HTTPError as error:
        said = error.read(4096).decode(errors="replace")
        raise Refused(f"HTTP {error.code}: {(said.replace(key, '***') if key else said)[:400]}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"{url} did not answer ({error}); see the server's logs") from None

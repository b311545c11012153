"""A step that makes a job's etcd ask for a password. etcd has no flag for that: a client must turn it on.

srtslurm.pyz runtime.etcd URL      with the password in ETCD_AUTH_PASSWORD
"""

from __future__ import annotations

import http.client
import json
import os
import sys
import time
from typing import Any
from urllib.parse import urlsplit

USER = "root"  # etcd turns authentication on only once this user exists

_ELECTION_S = 30


class EtcdError(Exception):
    """etcd refused a request, or did not answer."""


def call(url: str, method: str, body: dict[str, Any]) -> dict[str, Any]:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=_ELECTION_S)
    try:
        connection.request("POST", f"/v3/{method}", json.dumps(body))
        answer = connection.getresponse()
        text = answer.read().decode(errors="replace")
        if answer.status != 200:
            raise EtcdError(f"{method}: {text.strip()}")
        return dict(json.loads(text))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise EtcdError(f"{method}: {error}") from None
    finally:
        connection.close()


def require_password(url: str, password: str) -> None:
    user = {"name": USER, "password": password}
    if _has_password(url, user):  # a packed job has kept this etcd from its last point
        return
    call(url, "auth/user/add", user)
    call(url, "auth/role/add", {"name": USER})
    call(url, "auth/user/grant", {"user": USER, "role": USER})
    users = call(url, "auth/user/list", {})["users"]
    call(url, "auth/enable", {})
    revision = int(call(url, "auth/authenticate", user)["header"]["revision"])
    if users != [USER] or revision != 1:
        raise EtcdError("someone wrote to it in the moment before it had a password")


def _has_password(url: str, user: dict[str, str]) -> bool:
    """Waits for etcd to elect itself, which it does after it has opened its port."""
    deadline = time.monotonic() + _ELECTION_S
    while True:
        try:
            call(url, "auth/authenticate", user)
            return True
        except EtcdError as error:
            if "authentication is not enabled" in str(error):
                return False
            if "authentication failed" in str(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


if __name__ == "__main__":
    try:
        require_password(sys.argv[1], os.environ["ETCD_AUTH_PASSWORD"])
    except EtcdError as error:
        sys.exit(f"error: etcd could not be given a password ({error}); it must be version 3.4.16 or later")

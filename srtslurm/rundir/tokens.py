"""Values that are known only once a job runs. A plan names them, and the supervisor fills them in, in one pass."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator

PATTERN = re.compile(r"<<(ip|host|nic|port|dir|job|secret|env|pin):([\w.-]+)>>")

# A step in a container sees these folders at /logs, /srtslurm/files and /srtslurm/scratch.
LOGS = "<<dir:logs>>"  # the point's logs and results
FILES = "<<dir:files>>"  # where the steps' generated files are written
SCRATCH = "<<dir:scratch>>"  # on the node's own disk, private to the job, and removed at its end
POINT = "<<dir:point>>"  # the point's folder; outside containers only
CACHE = "<<dir:cache>>"  # the site's cache on the host; a step that needs it mounts it at CACHE_INSIDE
CACHE_INSIDE = "/srtslurm/cache"

JOB_ID = "<<job:id>>"
ANY_ADDRESS = "<<job:any>>"  # 0.0.0.0 under Slurm, 127.0.0.1 under --local
ZIPAPP = "<<job:zipapp>>"  # our own code: `PYTHON ZIPAPP loadgen ...` runs srtslurm.loadgen; mounted in containers
HOST_PYTHON = "<<job:host-python>>"  # the supervisor's own interpreter, with only the standard library
PYTHON = "<<job:python>>"  # an interpreter with our dependencies, for the node's architecture; outside containers only


def used_in(value: object) -> Iterator[str]:
    """Every token in a record, such as a step or a plan, at any depth."""
    if isinstance(value, str):
        yield from (match[0] for match in PATTERN.finditer(value))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from used_in(item)
    elif isinstance(value, dict):
        yield from used_in([*value, *value.values()])
    elif dataclasses.is_dataclass(value):
        yield from used_in(list(vars(value).values()))


def port_numbers(value: object) -> list[int]:
    """The number of each port that a record names."""
    return [int(number) for kind, number in PATTERN.findall(" ".join(used_in(value))) if kind == "port"]


@functools.cache
def ip(node: int) -> str:
    return f"<<ip:{node}>>"


@functools.cache
def host(node: int) -> str:
    return f"<<host:{node}>>"


@functools.cache
def nic(node: int) -> str:
    """The name of the interface that holds the node's address."""
    return f"<<nic:{node}>>"


@functools.cache
def port(number: int) -> str:
    """That number under Slurm. `--local` moves a job's ports to a free range, keeping neighbours together."""
    return f"<<port:{number}>>"


def secret(name: str) -> str:
    """A value from the job's owner-only secrets file. Allowed in a step's environment and nowhere else."""
    return f"<<secret:{name}>>"


def from_environment(name: str) -> str:
    """A secret from the environment that the job was submitted in. Allowed where `secret` is."""
    return f"<<env:{name}>>"


GENERATED = "generated."


def generated_secret(name: str) -> str:
    """A random value that each job makes for itself, such as the password of its etcd. Allowed where `secret` is."""
    return secret(GENERATED + name)


@functools.lru_cache(maxsize=256)
def pin(name: str) -> str:
    """What a name that can move, such as an image's tag, meant when the run was submitted."""
    return f"<<pin:{hashlib.sha256(name.encode()).hexdigest()[:12]}>>"

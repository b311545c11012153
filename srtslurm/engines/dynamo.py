"""Dynamo's runtime, which wraps every engine's workers: its planes and its versions."""

import functools
import re
from typing import Literal

from pydantic import Field, model_validator

from srtslurm.fields import Flags, Model, Words
from srtslurm.rundir import tokens

_OWN_FLAG_PREFIXES = ("dyn-", "connector")

_BEFORE_1_0 = """\
import importlib.metadata, os, sys
argv = sys.argv[1:]
if any(found.version.startswith("0.") for found in importlib.metadata.distributions(name="ai-dynamo")):
    if "--disaggregation-mode" in argv:
        at = argv.index("--disaggregation-mode")
        argv[at : at + 2] = [f"--is-{argv[at + 1]}-worker"]
    if "dynamo.vllm" in argv:  # its own default connector would clash with --kv-transfer-config
        argv += ["--connector", "none"]
os.execvp(argv[0], argv)
"""

# Before 1.6 this variable takes only an interface's name, and Dynamo binds that interface's last address. Where that
# is a link-local one, as is usual, every request fails. Without the variable it takes the default route's address.
_STREAM_HOST = """\
grep -qs "^fe80.* $DYN_TCP_RESPONSE_STREAM_HOST\\$" /proc/net/if_inet6 && unset DYN_TCP_RESPONSE_STREAM_HOST
exec "$@"
"""


class DynamoSource(Model):
    pypi: str | None = Field(None, description="A released version.")
    wheel: str | None = Field(None, description="A nightly version, installed without its dependencies.")
    rev: str | None = Field(None, description="A commit, tag or `refs/pull/N/head` to build, once, into the cache.")
    git: str = Field("https://github.com/ai-dynamo/dynamo.git", description="The repository that has `rev`.")
    sha: str | None = Field(None, description="The commit that `rev` stands for.")
    patches: Words = Field((), description="Cargo dependency lines to swap in before building.")

    @model_validator(mode="after")
    def _one_form(self) -> "DynamoSource":
        if sum(map(bool, (self.pypi, self.wheel, self.rev))) != 1:
            raise ValueError("a source has one form; give just one of pypi, wheel and rev")
        if self.rev in ("main", "master", "HEAD"):
            raise ValueError(f"{self.rev} moves; give a commit or a tag, or set dynamo.top_of_tree")
        if self.patches and not self.rev:
            raise ValueError("patches need a build from source; give rev")
        return self


_DEFAULT = DynamoSource.model_construct(pypi="0.8.0")


class Dynamo(Model):
    install: bool = Field(True, description="Install Dynamo into the container, once on each node.")
    source: DynamoSource | None = Field(None, description="By default 0.8.0, or the release for a newer image.")
    top_of_tree: bool = Field(False, description="Build the newest commit instead.")
    request_plane: Literal["tcp", "nats", "http"] = Field("tcp", description="How requests reach workers.")
    event_plane: Literal["nats", "zmq"] | None = Field(None, description="How events travel; by default Dynamo's own.")

    @model_validator(mode="after")
    def _one_source(self) -> "Dynamo":
        if self.top_of_tree and self.source:
            raise ValueError("top_of_tree and source both say what to install; keep one")
        return self

    @property
    def to_install(self) -> DynamoSource:
        if self.top_of_tree:
            return DynamoSource.model_construct(rev="HEAD")
        return self.source or _DEFAULT

    @property
    def version(self) -> tuple[int, int] | None:
        """The major and minor version, known only if the recipe names a release or has the default one installed."""
        source = self.source
        if not source and self.install and not self.top_of_tree:
            source = _DEFAULT
        if not source:
            return None
        return _major_and_minor(source.pypi or source.wheel or "")

    def at_least(self, version: tuple[int, int]) -> bool:
        """Whether it is known to be that version or a later one."""
        return self.version is not None and self.version >= version

    def before(self, version: tuple[int, int]) -> bool:
        """Whether it is known to be older than that version."""
        return self.version is not None and self.version < version

    def installs_before(self, version: tuple[int, int]) -> bool:
        return self.install and self.before(version)

    @property
    def needs_nats(self) -> bool:
        if "nats" in (self.request_plane, self.event_plane):
            return True
        # Up to 1.1 events go through NATS unless told otherwise; 1.6 is the oldest seen to run without it.
        return self.event_plane is None and not self.at_least((1, 6))

    @property
    def profile_route(self) -> str:
        return "/engine/start_profile" if self.before((1, 3)) else "/engine/control/start_profile"

    @property
    def wrapper(self) -> tuple[str, ...]:
        """Fits the flags that changed in 1.0 to an older Dynamo. Often only the image knows which one it holds."""
        if self.install and self.at_least((1, 0)):
            return ()
        return ("python3", "-c", _BEFORE_1_0)

    @property
    def network_wrapper(self) -> tuple[str, ...]:
        """Goes round every process that is given `env`."""
        return () if self.at_least((1, 6)) else ("sh", "-c", _STREAM_HOST, "dynamo")

    def env(self, node: int) -> dict[str, str]:
        env = {
            "DYN_REQUEST_PLANE": self.request_plane,
            "DYN_SKIP_SGLANG_LOG_FORMATTING": "1",
            "DYN_SYSTEM_HOST": tokens.ip(node),
            "DYN_TCP_RPC_HOST": tokens.ip(node),
            "DYN_HTTP_RPC_HOST": tokens.ip(node),
            "DYN_EVENT_PLANE_HOST": tokens.ip(node),
            "DYN_TCP_RESPONSE_STREAM_HOST": tokens.nic(node),
        }
        if self.event_plane:
            env["DYN_EVENT_PLANE"] = self.event_plane
        return env


def without_dynamo_flags(args: Flags) -> Flags:
    """Drops the flags that Dynamo's workers take, and the engines' own parsers do not."""
    return {name: value for name, value in args.items() if not name.startswith(_OWN_FLAG_PREFIXES)}


@functools.cache
def _major_and_minor(release: str) -> tuple[int, int] | None:
    match = re.match(r"(\d+)\.(\d+)", release)
    return (int(match[1]), int(match[2])) if match else None

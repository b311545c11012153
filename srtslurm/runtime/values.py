"""Fills a plan's tokens in, as each step sees them from where it runs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from srtslurm.rundir import tokens
from srtslurm.rundir.steps import Container, Step
from srtslurm.runtime.failure import Failure
from srtslurm.runtime.launchers import Node

INSIDE = {
    tokens.LOGS: "/logs",
    tokens.FILES: "/srtslurm/files",
    tokens.SCRATCH: "/srtslurm/scratch",
    tokens.ZIPAPP: "/srtslurm/srtslurm.pyz",
}
_MOUNT_FIELD = re.compile(r"(?:<<\w+:[\w.-]+>>|[^:])+")
_JSON = re.compile(r'\s*\{\s*"')


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    flags: str = ""


@dataclass(frozen=True)
class Values:
    """What each token stands for, in one point of one job."""

    nodes: Sequence[Node]
    fixed: dict[str, str]  # token to value
    ports: dict[int, int]  # those that were moved
    pythons: dict[str, str]
    secrets: dict[str, str] = field(repr=False)  # token to value
    node: int = 0
    renamed: dict[str, str] = field(default_factory=dict)  # a path in the absent container, to that on the host

    def for_step(self, step: Step, contained: bool) -> Values:
        """The values as a step sees them: in its container, or on the host if the job has no runtime."""
        here = replace(self, node=step.nodes[0] if step.nodes else 0)
        if step.container is None:
            return here
        if contained:
            return replace(here, fixed={**self.fixed, **INSIDE})
        return replace(here, renamed={mount.target: mount.source for mount in self.mounts(step.container)})

    def mounts(self, container: Container) -> list[Mount]:
        """Our mounts and the container's own. Of two with one target, the later wins."""
        ours = [Mount(self.fixed[token], target) for token, target in INSIDE.items()]
        return list({mount.target: mount for mount in ours + self.own_mounts(container.mounts)}.values())

    def own_mounts(self, texts: Sequence[str]) -> list[Mount]:
        """Read mounts that are written SOURCE:TARGET[:FLAGS]."""
        inside = replace(self, fixed={**self.fixed, **INSIDE})
        mounts = []
        for text in texts:
            source, *rest = _MOUNT_FIELD.findall(text)
            target = inside.fill(rest[0] if rest else source).rstrip("/")
            flags = rest[1] if len(rest) > 1 else ""
            mounts.append(Mount(self.fill(source), target, flags))
        return mounts

    def fill(self, text: str, quote: Callable[[str], str] = str, secret: bool = False) -> str:
        """Replace the tokens in one pass, so that nothing in a value is taken for a token or a path to rename."""
        if quote is str and _JSON.match(text):
            quote = _json_escape
        pattern = tokens.PATTERN
        if self.renamed:
            targets = "|".join(map(re.escape, sorted(self.renamed, key=len, reverse=True)))
            pattern = re.compile(rf"""{pattern.pattern}|(?<![^\s=,:"'])(?:{targets})(?![^\s/,:;"'])""")
        return pattern.sub(lambda match: quote(self._value(match, secret)), text)

    def fill_json(self, value: Any) -> Any:
        return json.loads(self.fill(json.dumps(value), _json_escape))

    def fill_srun_options(self, step: Step) -> Step:
        return replace(step, srun_options={name: self.fill(text) for name, text in step.srun_options.items()})

    def _value(self, match: re.Match[str], secret: bool) -> str:
        token = match[0]
        kind, name = match.groups()
        if kind is None:
            return self.renamed[token]
        if kind == "port":
            return str(self.ports.get(int(name), name))
        if kind == "ip":
            return self.nodes[int(name)].ip
        if kind == "nic":
            return self.nodes[int(name)].nic
        if kind == "host":
            node = self.nodes[int(name)]
            return "localhost" if node.ip == "127.0.0.1" else node.name
        if kind in ("secret", "env"):
            if not secret:
                raise Failure(f"the secret {name} is used outside an environment", "pass it as a variable")
            if token not in self.secrets:
                fix = f"export {name} before submitting" if kind == "env" else "submit again: secrets.json has gone"
                raise Failure(f"the secret {name} has no value in this job", fix)
            return self.secrets[token]
        if token == tokens.PYTHON:
            return self._python()
        return self.fixed[token]

    def _python(self) -> str:
        node = self.nodes[self.node]
        if node.arch not in self.pythons:
            raise Failure(f"no Python is staged for {node.arch} nodes", setup_advice(node), node=node.name)
        return self.pythons[node.arch]


def setup_advice(node: Node) -> str:
    return f"run `srtslurm setup --arch {node.arch}` on the login node, then submit again"


def _json_escape(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1]

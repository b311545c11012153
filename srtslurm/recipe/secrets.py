"""Takes secrets out of a recipe, leaving `${env:NAME}` in their place, which is also how one is asked for."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from srtslurm.errors import Problem
from srtslurm.recipe.document import Key, dotted
from srtslurm.recipe.edits import apply, get

REFERENCE = re.compile(r"\$\{env:(\w+)\}")

_NAME = re.compile(r"(^|[_-])(token|secret|password|passwd|pass|credentials?|apikey|key|auth)$", re.IGNORECASE)
_FLAG = re.compile(r"(api|hf|auth|access|admin[_-]api)[_-]?(key|token)$|password$|secret$", re.IGNORECASE)
_VALUE = re.compile(
    r"\b(hf_\w{20,}|(sk|nvapi)-[\w-]{20,}|(gh[pso]|github_pat)_\w{20,})|(?<=://)[^/@\s:]+:[^/@\s$]+(?=@)"
)
# As in `export HF_TOKEN=...` or `--api-key ...`.
_ASSIGNED = re.compile(
    r"""((?:token|secret|password|api[_-]?key)[=:]|-(?:api[_-]key|hf[_-]token|password) )["']?"""
    r"(?!\d+\b|dummy|not[-_]|placeholder)[\w-]{8,}[^\s,;'\"]*",
    re.IGNORECASE,
)
_HARMLESS = re.compile(r"\d{0,6}|true|false|none|empty|dummy|\$\{env:\w+\}", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")


@functools.lru_cache(maxsize=4096)
def is_secret(name: str, text: str) -> bool:
    return bool(_NAME.search(name) or _VALUE.search(text)) and not _HARMLESS.fullmatch(text)


def extract(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    secrets: dict[str, str] = {}
    for key in _environments(data):
        env = get(data, key)
        for name, value in env.items() if isinstance(env, dict) else ():
            if value is None or not is_secret(name, str(value)):
                continue
            if variable := _VARIABLE.fullmatch(str(value)):  # nobody means the text "$HF_TOKEN" as their token
                label = variable[1]
            else:
                label = re.sub(r"\W", "_", name)
                while secrets.setdefault(label, str(value)) != str(value):
                    label += "_"
            data = apply(data, (*key, name), f"${{env:{label}}}")
    return data, secrets


def _environments(data: dict[str, Any]) -> Iterator[Key]:
    yield from (("environment",), ("frontend", "env"), ("benchmark", "env"))
    yield from (("roles", role, "env") for role in ("prefill", "decode", "agg"))
    for section in ("services", "evaluations"):
        items = data.get(section)
        yield from ((section, index, "env") for index in range(len(items) if isinstance(items, list) else 0))


def misplaced(data: Any, key: Key = ()) -> Iterator[Problem]:
    """Secrets outside an environment, which would end up in a script or an argument list that others can read."""
    for name, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, int) or name in ("env", "environment"):
            continue
        if type(value) is list and not any(isinstance(item, dict) for item in value):
            value = " ".join(map(str, value))
        if type(value) is str and exposes(str(name), value):
            path = dotted((*key, name))
            fix = "put it in the recipe's `environment`; a command can read it from there as $NAME"
            yield Problem(path, f"{path} holds a secret, which other users could read", fix)
        elif type(value) in (dict, list):
            yield from misplaced(value, (*key, name))


@functools.lru_cache(maxsize=4096)
def exposes(name: str, text: str) -> bool:
    return redact(text) != text or "${env:" in text or bool(_FLAG.search(name) and not _HARMLESS.fullmatch(text))


def redact(message: str) -> str:
    """For messages, which may quote a value that was typed in the wrong place."""
    return _ASSIGNED.sub(r"\1***", _VALUE.sub("***", message))

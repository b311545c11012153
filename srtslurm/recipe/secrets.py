"""Takes secrets out of a recipe, leaving `${env:NAME}` in their place, which is also how one is asked for."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from srtslurm.errors import Problem
from srtslurm.sweep.document import Key
from srtslurm.sweep.edits import apply, get

REFERENCE = re.compile(r"\$\{env:(\w+)\}")

_NAME = re.compile(r"(^|[_-])(token|secret|password|passwd|pass|credentials?|apikey|key|auth)$", re.IGNORECASE)
_FLAG = re.compile(r"(api|hf|auth|access|admin[_-]api)[_-]?(key|token)$|password$|secret$", re.IGNORECASE)
_VALUE = re.compile(
    r"\b(hf_\w{20}|sk-[\w-]{20}|gh[pso]_\w{20}|github_pat_\w{20}|nvapi-[\w-]{20})|://[^/@\s:]+:[^/@\s$]+@"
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


def misplaced(settings: dict[str, Any], prefix: str = "") -> Iterator[Problem]:
    """Secrets that would end up in an argument list, where other users of the node can read them."""
    fix = "put it in `env`; a command can read it from there as $NAME"
    for name, value in settings.items():
        if isinstance(value, (str, list)) and _exposes(prefix + name, str(value)):
            yield Problem(prefix + name, f"{name} holds a secret, which would show in an argument list", fix)


@functools.lru_cache(maxsize=4096)
def _exposes(key: str, text: str) -> bool:
    if ".env." in key or key.startswith("environment."):
        return False
    return bool(_VALUE.search(text) or "${env:" in text or (_FLAG.search(key) and not _HARMLESS.fullmatch(text)))

"""Takes secrets out of a recipe, leaving `${env:NAME}` in their place, which is also how one is asked for."""

import functools
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from srtslurm.errors import Problem
from srtslurm.fields import as_text
from srtslurm.recipe.document import Key, dotted, entries
from srtslurm.recipe.edits import apply, as_list, as_mapping, get
from srtslurm.recipe.findings import refusal
from srtslurm.recipe.scalars import is_text
from srtslurm.rundir import secrets

REFERENCE = re.compile(r"\$\{env:(\w+)\}")

_SHELL_VARIABLE = re.compile(r"\$\{?(\w+)\}?")


def recipe_environments(data: dict[str, Any]) -> list[Key]:
    """The keys of a recipe that hold variables."""
    keys: list[Key] = [("environment",), ("frontend", "env"), ("benchmark", "env")]
    keys += [("roles", role, "env") for role in as_mapping(data.get("roles"))]
    for section in ("services", "evaluations"):
        keys += [(section, index, "env") for index in range(len(as_list(data.get(section))))]
    for role in ("prefill", "decode"):
        keys += [("tune", role, shape, "env") for shape in as_mapping(get(data, ("tune", role)))]
    return keys


def hardware_environments(rows: Any, section: Key = ()) -> list[Key]:
    """The keys of a hardware table that hold variables."""
    keys: list[Key] = []
    for name in as_mapping(rows):
        keys.append((*section, name, "env"))
        keys += [(*section, name, "engines", engine, "env") for engine in as_mapping(get(rows, (name, "engines")))]
    return keys


def extract(
    data: dict[str, Any], environments: Iterable[Key], found: dict[str, str], prefix: str = ""
) -> dict[str, Any]:
    """The data with a reference in place of each secret variable. Their values are added to `found`, by label."""
    variables = [
        ((*key, name), name, as_text(value))
        for key in environments
        for name, value in as_mapping(get(data, key)).items()
        if not isinstance(value, dict | list)
    ]
    asked_for = {label for _, _, text in variables if "${env:" in text for label in REFERENCE.findall(text)}
    for key, name, text in variables:
        if "$" in text and (variable := _SHELL_VARIABLE.fullmatch(text)):
            if secrets.is_credential(name.upper(), "a value"):  # nobody means the text "$HF_TOKEN" as their token
                data = apply(data, key, f"${{env:{variable[1]}}}")
                asked_for.add(variable[1])
        elif secrets.is_secret(name, text):
            # References in it are still to be filled in, so then only the secrets beside them are taken out.
            for secret in secrets.find(text) if "${env:" in text else [text]:
                text = text.replace(secret, f"${{env:{_label(prefix + name, secret, found, asked_for)}}}")
            data = apply(data, key, text)
    return data


def _label(name: str, secret: str, found: dict[str, str], asked_for: Container[str]) -> str:
    label = re.sub(r"\W", "_", name)
    while label in asked_for or found.setdefault(label, secret) != secret:
        label += "_"
    return label


def misplaced(data: Any, environments: Container[Key], key: Key = ()) -> Iterator[Problem]:
    """Secrets outside an environment, which would end up in a script or an argument list that others can read."""
    for name, value in entries(data):
        if isinstance(value, dict):
            if (*key, name) not in environments:
                yield from misplaced(value, environments, (*key, name))
        elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            yield from misplaced(value, environments, (*key, name))
        elif isinstance(value, str | list):
            text = value if isinstance(value, str) else " ".join(map(as_text, value))
            if exposes(str(name), text):
                path = dotted((*key, name))
                fix = "put it in the recipe's `environment`; a command can read it from there as $NAME"
                yield Problem(path, f"{path} holds a secret, which other users could read", fix)


def refuse_to_print(data: Any, file: str, key: Key = ()) -> None:
    """Raises InvalidRecipeError if a recipe that is about to be written out holds a secret."""
    for name, value in entries(data):
        if isinstance(value, dict | list):
            refuse_to_print(value, file, (*key, name))
            continue
        text = as_text(value)
        label = str(name).upper() if is_text(key) else str(name)
        if secrets.is_credential(label, text) or secrets.find(text):
            cause = f"{dotted((*key, name))} holds a secret, which would be printed"
            raise refusal(file, cause, "write ${env:NAME} in its place, in an environment")


@functools.lru_cache(maxsize=4096)
def exposes(name: str, text: str) -> bool:
    """Whether a setting that is not a variable holds a secret, or asks for what may be one."""
    return "${env:" in text or secrets.is_credential(name, text) or bool(secrets.find(text))

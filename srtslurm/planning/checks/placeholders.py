"""Placeholders that nothing fills in: a grid's own, and those of other tools."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from srtslurm.errors import Problem, did_you_mean, nearest
from srtslurm.recipe.document import Key, dotted, entries
from srtslurm.recipe.points import RawPoint

_FILLED_LATER = ("node", "node_id", "job_id", "port")
_OF_AN_EVALUATION = ("endpoint", "infmax_workspace")  # filled in each word of its command
_OF_ANOTHER_TOOL = re.compile(
    r"^@(?!fabric\.|dram\.)[a-z]+\.(?!txt$|json$|ya?ml$)[\w-]+$"  # like InferenceX's
    r"|\$?\{\{\s*[A-Za-z_][\w.]*\s*(\|[^{}]{0,80})?\}\}"  # Jinja's, Helm's and GitHub's
    r"|\$\{oc\.\w+:[^}]{0,80}\}"  # OmegaConf's
)
_TO_REPLACE = re.compile(r"(?<!<)<([A-Z]{2,}(?:[_-][A-Z]+)*|(?:your|path)[\w /-]{1,40})>")
_SHELL_VARIABLE = re.compile(r"\$(?:\{(?!env:)[A-Za-z_]\w*[^}]{0,80}\}|[A-Z_][A-Z0-9_]+)")
_IS_SHELL = ("command", "commands", "teardown", "preamble")


def of_the_grid(point: RawPoint) -> Iterator[Problem]:
    for key, name, form in point.strays:
        if form == "key" and name in point.parameters:
            yield Problem(dotted(key), f"{{{name}}} is in a key, and only values are filled in", "use a zip group")
        elif not _is_filled_later(key, name):
            fix = "add it to a `sweep`, or write its value"
            if point.parameters:
                fix = did_you_mean(name, point.parameters)
            if form == "whole" or nearest(name, point.parameters):
                yield Problem(dotted(key), f"{{{name}}} is not a parameter of the sweep", fix)
    for name in point.unused:
        cause = f"nothing uses the parameter {name}, so its points are all the same"
        yield Problem(f"sweep.{name}", cause, f'write "{{{name}}}" where its value belongs', "warning")


def _is_filled_later(key: Key, name: str) -> bool:
    if name in _OF_AN_EVALUATION and key[-2:-1] == ("command",):
        return True
    return name in _FILLED_LATER or key[0] in ("services", "container_mounts")


def of_other_tools(data: Any, key: Key = ()) -> Iterator[Problem]:
    for name, value in entries(data):
        if isinstance(value, dict | list):
            yield from of_other_tools(value, (*key, name))
        elif isinstance(value, str) and (problem := _in_text((*key, name), value)):
            yield problem


@functools.lru_cache(maxsize=4096)
def _in_text(key: Key, text: str) -> Problem | None:
    path = dotted(key)
    if re.search("template|token|prompt", path, re.IGNORECASE) and "tokenizer" not in path:
        return None  # a model's own text has such forms
    is_shell = any(name in _IS_SHELL for name in key)
    if match := _OF_ANOTHER_TOOL.search(text):
        level = "warning" if is_shell else "error"  # a command may hand it on to that tool
        return Problem(path, f"{match[0]} is another tool's placeholder", "write its value", level)
    if match := _TO_REPLACE.search(text):
        return Problem(path, f"{match[0]} looks like a placeholder", "write its value", "warning")
    if not is_shell and (match := _SHELL_VARIABLE.search(text)):
        if "env" in key or "environment" in key:
            fix = "write its value, or ${env:NAME} to take it from the shell that submits"
            return Problem(path, f"no shell expands {match[0]} in {key[-1]}", fix, "warning")
        if "args" in key or "extra_args" in key:
            return Problem(path, f"no shell expands {match[0]} in a flag", "write its value", "warning")
    return None

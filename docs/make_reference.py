"""Writes reference.md from the models, and commands.md from the command line: `make docs`."""

import inspect
import json
from pathlib import Path
from typing import get_args

import typer

from srtslurm.benchmarks import BENCHMARKS
from srtslurm.benchmarks.base import Benchmark
from srtslurm.cli.app import build
from srtslurm.engines import ENGINES
from srtslurm.frontends import FRONTENDS
from srtslurm.frontends.base import Frontend
from srtslurm.recipe.model import Recipe
from srtslurm.registry import models_in
from srtslurm.site.cluster import Cluster

NOTICE = "<!-- Written by make_reference.py; run `make docs` after changing the source. -->\n"


def rows(model, prefix="", skip=(), seen=None):
    seen = {} if seen is None else seen
    for name, field in model.model_fields.items():
        if name in skip:
            continue
        key, inner = prefix + (field.alias or name), models_in(field.annotation)
        text = field.description or ""
        if len(inner) == 1 and inner[0] in seen:
            text, inner = f"{text} Keys as for `{seen[inner[0]]}`.".strip(), []
        choices = [f"`{value}`" for value in get_args(field.annotation) if isinstance(value, str)]
        plain = isinstance(field.default, str | int | float) and field.default != ""
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`" if plain else ""
        if text or not inner:
            text += f" One of {', '.join(choices)}." if len(choices) > 1 else ""
            yield f"| `{key}` | {default.replace('Infinity', 'inf').replace(chr(34), '')} | {text.strip()} |"
        if len(inner) == 1:
            seen[inner[0]] = key
            item = {dict: ".NAME", tuple: "[]"}.get(getattr(field.annotation, "__origin__", None), "")
            yield from rows(inner[0], f"{key}{item}.", seen=seen)


def section(title, model, **options):
    lines = list(rows(model, **options))
    return [f"{title}\n", "| Key | Default | Meaning |", "|---|---|---|", *lines, ""] if lines else []


def reference():
    lines = ["# Every key\n", NOTICE, *section("## Recipe", Recipe, skip=("frontend", "benchmark"))]
    for key, base, registry in (
        ("engine", None, ENGINES),
        ("frontend", Frontend, FRONTENDS),
        ("benchmark", Benchmark, BENCHMARKS),
    ):
        lines += [f"## `{key}`\n", f"`type` is one of {', '.join(f'`{name}`' for name in registry)}.\n"]
        lines += section("### Every type", base, skip=("type",)) if base else []
        for name, model in registry.items():
            lines += section(f"### `{name}`", model, skip=("type", *(base.model_fields if base else ())))
    return "\n".join([*lines, *section("## Cluster file", Cluster)])


def commands():
    lines = [
        "# Commands\n",
        NOTICE,
        "The exit status is 0 when all is well, 1 when a point failed, a file is invalid or a regression was found,",
        "and 2 for wrong usage. Data goes to standard output and messages to standard error.",
        "`srtslurm --install-completion` sets up shell completion.\n",
    ]
    for name, command in typer.main.get_command(build()).commands.items():
        summary, _, examples = inspect.cleandoc(command.help).partition("\b\n")
        lines += [f"## `srtslurm {name}`\n", summary.strip() + "\n"]
        lines += ["```sh", inspect.cleandoc("\n" + examples), "```\n"] if examples else []
        lines += ["| | |", "|---|---|"]
        for parameter in command.params:
            names = [word for word in parameter.opts + parameter.secondary_opts if word.startswith("-")]
            label = (
                ", ".join(names) + f" {parameter.metavar or ''}"
                if names
                else parameter.metavar or parameter.name.upper()
            )
            if not getattr(parameter, "hidden", False):
                lines.append(f"| `{label.strip()}` | {parameter.help or ''} |")
        lines.append("")
    return "\n".join(lines)


PAGES = {"reference.md": reference, "commands.md": commands}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write())

"""The manual says what the product does."""

import re
import runpy
import shlex

import pytest
import typer

from srtslurm.cli.app import build
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = [
    pytest.param(text, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, text in enumerate(re.findall(r"```yaml\n(schema: 2\n.*?)```", page.read_text(), re.S))
]


def test_the_generated_pages_are_current():
    for page, write in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / page).read_text() == write(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]


def test_the_commands_shown_have_those_options():
    commands = typer.main.get_command(build()).commands
    shown = [line for page in PAGES for line in re.findall(r"^\s*srtslurm ([a-z].*)", page.read_text(), re.M)]
    assert len(shown) > 20
    for line in shown:
        name, *words = shlex.split(line.removesuffix("\\").partition(" | ")[0], comments=True)
        if name in commands:
            known = {
                option for parameter in commands[name].params for option in parameter.opts + parameter.secondary_opts
            }
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("text", RECIPES)
def test_recipes_shown_pass_every_check(cli, tmp_path, text):
    (tmp_path / "shown.yaml").write_text(text)
    assert "0 errors, 0 warnings" in cli("check", "--strict", "shown.yaml").stderr


@pytest.mark.slow
@pytest.mark.parametrize("text", RECIPES)
def test_recipes_shown_run(cli, tmp_path, text):
    (tmp_path / "shown.yaml").write_text(text)
    run = cli("submit", "shown.yaml", "--local", "--simulate", "--set", "simulation.speed=10").stdout.strip()
    assert "going on without it" not in cli("logs", run).stdout

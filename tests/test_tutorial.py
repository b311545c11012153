"""Follows the tutorial as a reader would. `make tutorial` writes the output that it gets into the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

PAGE = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r'^```(\w+)(?: title="([\w.]+)(, changed)?")?\n(.*?)^```', re.M | re.S)
REPEATABLE = ("srtslurm check", "srtslurm dry-run first.yaml\n", "srtslurm submit", "srtslurm report")


def change_lines(path, lines):
    text = path.read_text()
    for line in lines.splitlines():
        text, count = re.subn(rf"(?m)^{line.partition(':')[0]}:.*", line, text)
        assert count == 1, line
    path.write_text(text)


def run_command(command, folder):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "120"}
    env.pop("SRTSLURM_CONFIG", None)
    done = subprocess.run(["bash", "-c", f"exec 2>&1; {command}"], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == (1 if "# exits with 1" in command else 0), f"{command}{done.stdout}"
    return done.stdout.replace(f"{folder}/", "")


def follow(block, folder, rewrite):
    """Does what a block says, and returns it with the output that it had here."""
    language, file, changed, text = block.groups()
    if changed:
        change_lines(folder / file, text)
    elif file:
        (folder / file).write_text(text)
    elif language == "python":
        assert "ok" in subprocess.check_output([sys.executable, "-c", text], cwd=folder, text=True)
    if language != "console":
        return block[0]
    transcript = ""
    for command, shown in re.findall(r"(?m)^\$ (.*\n)((?:(?!\$ ).*\n)*)", text):
        printed = run_command(command, folder)
        transcript += f"$ {command}{printed}"
        if not rewrite and command.startswith(REPEATABLE):
            assert printed == shown, "run `make tutorial`"
    return f"```console\n{transcript}```"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_tutorial_works_as_it_is_written(tmp_path):
    rewrite = bool(os.environ.get("REWRITE_TUTORIAL"))
    followed = BLOCK.sub(lambda block: follow(block, tmp_path, rewrite), PAGE.read_text())
    assert (tmp_path / "report.html").stat().st_size > 100_000
    if rewrite:
        PAGE.write_text(followed)


@pytest.mark.slow
def test_the_nightly_gate_passes_a_steady_night_and_fails_a_slow_one(tmp_path):
    recipe = next(block[4] for block in BLOCK.finditer(PAGE.read_text()) if block[2] == "first.yaml")
    (tmp_path / "nightly.yaml").write_text(recipe.replace("[4, 16]", "[4]"))
    baseline, script, _ = (block[4] for block in BLOCK.finditer((ROOT / "docs/nightly.md").read_text()))
    here = ("submit nightly.yaml", "submit nightly.yaml --local --simulate")
    run_command(baseline.replace(*here), tmp_path)
    script = script.replace(*here).replace("$(date +%F)", "$2").replace("compare ", "compare --threshold 25 ")
    (tmp_path / "nightly.sh").write_text(script.replace("trend ", "trend --threshold 25 "))
    run_command("sh nightly.sh lmsysorg/sglang:v0.5.11 monday", tmp_path)
    with (tmp_path / "nightly.yaml").open("a") as file:
        file.write("simulation: {speed: 0.4}\n")
    run_command("sh nightly.sh lmsysorg/sglang:v0.5.11 tuesday  # exits with 1", tmp_path)
    assert "regression" in (tmp_path / "compare.md").read_text().lower()

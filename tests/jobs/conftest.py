import os
import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_site(tmp_path, monkeypatch):
    """Nothing staged."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    """command(NAME, SHELL) puts a stand-in first on PATH, for answers that the test cluster cannot be made to give."""
    folder = tmp_path / "stand-ins"
    folder.mkdir()
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]]))  # noqa: PTH120

    def install(name, shell):
        (folder / name).write_text(f"#!/bin/sh\n{shell}\n")
        (folder / name).chmod(0o755)

    return install

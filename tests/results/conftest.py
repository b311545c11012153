import pytest

from tests.results.builders import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def other(tmp_path):
    return Run(tmp_path / "other")


@pytest.fixture
def corpus(shared):
    return shared / "corpus/results"


@pytest.fixture
def invoke():
    """The command in this process, which saves importing pandas for each call."""
    from typer.testing import CliRunner

    from srtslurm.cli.app import build

    def call(*args, status=0, columns=120):
        argv = list(map(str, args))
        result = CliRunner().invoke(build(argv[0]), argv, env={"COLUMNS": str(columns)}, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return call

import pytest

from tests.planning.recipes import Planner


@pytest.fixture
def plan(tmp_path):
    return Planner(tmp_path)

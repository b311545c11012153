import json
from pathlib import Path

import pytest

from srtslurm import sweep
from srtslurm.recipe import document
from srtslurm.recipe.expand import expand
from srtslurm.site.cluster import Cluster

CONFIGS = Path(__file__).parents[2] / "configs"
FILES = [file for file in sorted(CONFIGS.glob("*.yaml")) if not file.name.startswith("srtslurm.")]
SEARCHES = [file for file in FILES if "tune" in document.read(str(file)).data]


def test_every_config_passes_check(cli):
    *findings, total = cli("check", CONFIGS).stderr.splitlines()
    assert total.startswith(f"{len(FILES)} files") and " 0 errors" in total
    # The published TensorRT-LLM recipes measure that way, and ours must give their figures.
    assert all("-trtllm-" in line and "without the chat template" in line for line in findings)


@pytest.mark.parametrize("file", SEARCHES, ids=lambda file: file.stem)
def test_a_search_is_previewed_by_dry_run_and_left_to_tune(cli, tmp_path, file):
    assert "the first round of a search" in cli("dry-run", file).stdout
    assert "srtslurm tune" in cli("submit", file, "--local", "--simulate", "--output", "run", status=1).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("file", [file for file in FILES if file not in SEARCHES], ids=lambda file: file.stem)
def test_the_smallest_point_runs_simulated(cli, file):
    facts = min((point.facts for point in sweep.plan([file], cluster=Cluster())), key=lambda facts: facts.nodes)
    alone = len(list(expand(document.read(str(file))))) == 1
    target = file if alone else f"{file}:{facts.group}[{facts.zip_index}]"
    cli("submit", target, "--local", "--simulate", "--wait", "--output", "run")
    rows = json.loads(cli("results", "run", "--format", "json").stdout)
    assert rows and all(row["status"] == "ok" and row["simulated"] for row in rows)

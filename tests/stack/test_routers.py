"""The real routers and real PMIx. The engines' commands start simulated workers."""

import json
import re

import pytest
import yaml

from srtslurm import load_results
from tests.stack.conftest import STAND_INS

pytestmark = pytest.mark.slurm


def write(tmp_path, tool, roles, **sections):
    for name, role in roles.items():
        role["env"] = {"TEST_ROLE": name, "PYTHONPATH": str(STAND_INS)}
    # The simulator counts words, so the client could not check its prompts' length against a real tokenizer.
    client = '"$TEST_PYTHON" -m srtslurm.loadgen /dev/stdin <<END\n%s\nEND'
    load = {
        "url": "http://localhost:$SRT_FRONTEND_PORT",
        "model": "tokenizer",
        "isl": 32,
        "osl": 8,
        "concurrencies": [4],
    }
    benchmark = {
        "type": "custom",
        "command": client % json.dumps({**load, "output": "$SRT_LOG_DIR/load", "simulated": True}),
    }
    recipe = {
        "schema": 2,
        "name": "r",
        "model": {"path": str(tool("tokenizer"))},
        "roles": roles,
        "benchmark": benchmark,
    }
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe | {"health_check": {"max_attempts": 12}} | sections))


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_disaggregated_job_through_the_engines_router(run_on_cluster, tool, tmp_path, engine):
    frontend = {"type": f"{engine}-router", "enable_multiple_frontends": False, "args": {"policy": "round_robin"}}
    write(tmp_path, tool, {"prefill": {}, "decode": {"gpus": 2}}, topology="1p3d", engine=engine, frontend=frontend)
    run = run_on_cluster("r.yaml", path=[STAND_INS, tool("routers") / "bin"])
    row = load_results(run).iloc[0]
    assert (row.status, row.completed, row.failed) == ("ok", 40, 0)


def test_trtllm_ranks_meet_through_pmix(run_on_cluster, tool, tmp_path):
    roles = {"agg": {"args": {"tensor_parallel_size": 8}}}
    write(tmp_path, tool, roles, engine="trtllm", frontend={"type": "trtllm_serve"})
    run = run_on_cluster("r.yaml", path=[STAND_INS])
    ranks = re.findall(r"PMIx rank (\d) on (\w+)", (run / "points/r/logs/agg-0.log").read_text())
    assert sorted(int(rank) for rank, _ in ranks) == list(range(8))
    assert len({node for _, node in ranks}) == 2
    assert load_results(run).iloc[0].status == "ok"

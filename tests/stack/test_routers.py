"""The real routers and real PMIx. The engines' commands start simulated workers."""

import re

import pytest

from srtslurm import load_results
from tests.stack.conftest import STAND_INS, write_recipe

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_disaggregated_job_through_the_engines_router(run_on_cluster, tool, tmp_path, engine):
    frontend = {"type": f"{engine}-router", "enable_multiple_frontends": False, "args": {"policy": "round_robin"}}
    write_recipe(tmp_path, {"prefill": {}, "decode": {"gpus": 2}}, topology="1p3d", engine=engine, frontend=frontend)
    run = run_on_cluster("r.yaml", path=[STAND_INS, tool("routers") / "bin"])
    row = load_results(run).iloc[0]
    assert (row.status, row.completed, row.failed) == ("ok", 40, 0)


def test_the_vllm_router_routes_to_each_rank_of_a_worker(run_on_cluster, tool, tmp_path):
    roles = {name: {"args": {"data-parallel-size": 2}} for name in ("prefill", "decode")}
    frontend = {"type": "vllm-router", "enable_multiple_frontends": False, "args": {"policy": "round_robin"}}
    write_recipe(tmp_path, roles, topology="1p2d", engine="vllm", frontend=frontend)
    run = run_on_cluster("r.yaml", path=[STAND_INS, tool("routers") / "bin"])
    assert "--intra-node-data-parallel-size 2" in (run / "points/r/logs/frontend-0.log").read_text()
    row = load_results(run).iloc[0]
    assert (row.status, row.completed, row.failed) == ("ok", 40, 0)


def test_trtllm_ranks_meet_through_pmix(run_on_cluster, tmp_path):
    roles = {"agg": {"args": {"tensor_parallel_size": 8}}}
    write_recipe(tmp_path, roles, engine="trtllm", frontend={"type": "trtllm_serve"})
    run = run_on_cluster("r.yaml", path=[STAND_INS])
    ranks = re.findall(r"PMIx rank (\d) on (\w+)", (run / "points/r/logs/agg-0.log").read_text())
    assert sorted(int(rank) for rank, _ in ranks) == list(range(8))
    assert len({node for _, node in ranks}) == 2
    assert load_results(run).iloc[0].status == "ok"

"""The real AgentX client, against real Dynamo with mocker workers and KV routing, on the test cluster."""

import json
import os
import shutil
import time

import pytest
import yaml

import srtslurm
from srtslurm.evals.agentx.cliff import CLIFF_SHARE
from tests.evals.sessions import BLOCK, write_traces

pytestmark = [pytest.mark.engines, pytest.mark.slurm, pytest.mark.timeout(1800)]

FEW_PROCESSES = {"workers-max": 1, "record-processors": 1}


def shrink(entry):
    """A corpus trace with every eighth block, an eighth of the output and a fortieth of the time."""
    small = {key: value for key, value in entry.items() if key not in ("totals", "total_tokens", "ttft")}
    for key in small.keys() & {"t", "api_time", "think_time"}:
        small[key] = small[key] and small[key] / 40
    for key in small.keys() & {"tool_tokens", "system_tokens", "out"}:
        small[key] = max(2, small[key] // 8)
    if small.get("duration_ms"):
        small["duration_ms"] //= 40
    if "hash_ids" in small:
        small["hash_ids"] = small["hash_ids"][::8]
        small["in"] = BLOCK * len(small["hash_ids"]) or 8
    if "requests" in small:
        small["requests"] = [shrink(each) for each in small["requests"]]
    return small


@pytest.fixture
def submit(cli, slurm, tool, shared, tmp_path):
    """Submits a recipe of mocker workers, and gives the run and the environment to resume it in."""
    model = shutil.copytree(tool("tokenizer"), tmp_path / "model")
    for name, key in (("config.json", "max_position_embeddings"), ("tokenizer_config.json", "model_max_length")):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | {key: 65536}))
    # Those with sub-agents are last in the corpus, and first here.
    files = sorted((shared / "corpus/agentic-traces").glob("*.json"), reverse=True)
    traces = [shrink(json.loads(path.read_text())) | {"id": f"trace_{n}"} for n, path in enumerate(files)]
    write_traces(tmp_path / "traces", traces)
    (tmp_path / "srtslurm.yaml").write_text("container_runtime: none\nnetwork_interface: eth0\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/agentx").symlink_to(tool("agentx") / "bin/agentx")
    path = os.pathsep.join([str(tool("dynamo") / "bin"), str(tmp_path / "bin"), os.environ["PATH"], "/usr/sbin"])
    env = {"PATH": path, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}

    def start(topology, blocks, **settings):
        benchmark = {"type": "agentx", "traces": str(tmp_path / "traces"), "agentx_args": FEW_PROCESSES, **settings}
        recipe = {
            "schema": 2,
            "name": "mock",
            "model": {"path": str(model)},
            "topology": topology,
            "engine": {"type": "mocker", "speedup_ratio": 20, "block_size": BLOCK, "num_gpu_blocks_override": blocks},
            "frontend": {"type": "dynamo", "args": {"router-mode": "kv"}},
            "benchmark": benchmark,
        }
        (tmp_path / "mock.yaml").write_text(yaml.safe_dump(recipe))
        cli("submit", "mock.yaml", "--output", "run", env=env)
        return tmp_path / "run", env

    return start


def test_sessions_are_measured_through_a_kill_and_resume(submit, cli, slurm):
    run, env = submit("2a", 16384, concurrencies=[2, 4], duration_s=20, warmup_calls=1)
    point = run / "points/mock"
    while not list(point.glob("logs/agentx/concurrency_4/aiperf_artifacts/profile_export.jsonl")):
        assert slurm.run("squeue", "-h"), (point / "state.json").read_text()
        time.sleep(0.5)
    first = (point / "logs/agentx/concurrency_2/agentx_result.json").read_bytes()
    slurm.run("scancel", "--signal=KILL", "--full", *slurm.run("squeue", "-h", "-o", "%A").split())
    slurm.drain()
    cli("resume", "run", "--wait", env=env, timeout=900)

    frame = srtslurm.load_results(run).reset_index()
    assert list(frame["concurrency"]) == [2, 4] and (frame["status"] == "ok").all()
    assert (point / "logs/agentx/concurrency_2/agentx_result.json").read_bytes() == first
    assert frame["local_traces"].all() and not frame["submission_valid"].any() and not frame["workers_reused"].any()
    assert (frame["cache_hit_rate"] > 0.8 * frame["theoretical_cache_hit_rate"]).all()
    for row in frame.itertuples():
        lines = (point / f"logs/agentx/concurrency_{row.concurrency}/aiperf_artifacts/profile_export.jsonl").read_text()
        calls = [each for each in map(json.loads, lines.splitlines()) if each["metadata"]["phase_kind"] == "profiling"]
        assert row.completed == len(calls)
    assert any(each["metadata"]["agent_depth"] for each in calls)


@pytest.mark.parametrize(("blocks", "lanes"), [(1200, [4, 13, 19]), (2400, [4, 30, 48])])
def test_the_predicted_cliff_is_near_the_measured_one(submit, cli, blocks, lanes):
    run, _ = submit("1a", blocks, concurrencies=lanes, duration_s=25, warmup_calls=1)
    cli("wait", "run", timeout=1500)
    frame = srtslurm.load_results(run).reset_index()
    kept = list(frame["cache_hit_rate"] / frame["theoretical_cache_hit_rate"])
    print(
        frame[["concurrency", "completed", "cache_hit_rate", "predicted_cache_hit_rate", "theoretical_cache_hit_rate"]]
    )
    past = next(index for index, share in enumerate(kept) if share < CLIFF_SHARE)
    assert past > 0
    between = (kept[past - 1] - CLIFF_SHARE) / (kept[past - 1] - kept[past])
    measured = lanes[past - 1] + between * (lanes[past] - lanes[past - 1])
    # The first row's prediction knows the cache's size. The later ones know the deployment's pace too.
    predicted = list(frame["predicted_cliff_concurrency"])
    print(f"measured {measured:.1f}, predicted {predicted}")
    assert predicted[1] == pytest.approx(measured, rel=0.25)

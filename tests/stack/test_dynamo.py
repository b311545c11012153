"""The real Dynamo frontend, etcd, NATS and nginx, over mocker workers."""

import json
import re

import pytest
import yaml

from srtslurm import load_results

pytestmark = pytest.mark.slurm

# The workers' own counters, read while they are still up.
COUNT = """for worker in ${SRT_DECODE_ENDPOINTS//,/ }; do
    curl -s "http://$worker/metrics" | grep '^dynamo_component_requests_total.*generate'
done"""


@pytest.mark.parametrize("decode", [3, 17])
def test_every_decode_worker_serves(run_on_cluster, tool, tmp_path, decode):
    recipe = {
        "schema": 2,
        "name": "mock",
        "model": {"path": str(tool("tokenizer"))},
        "topology": f"1p{decode}d",
        "engine": {"type": "mocker", "speedup_ratio": 10},
        "frontend": {"num_additional_frontends": 1},
        "dynamo": {"event_plane": "nats"},
        "health_check": {"max_attempts": 24},
        "benchmark": {"type": "sa-bench", "isl": 128, "osl": 16, "concurrencies": 8, "num_prompts_mult": 12},
        "evaluations": [{"type": "custom", "command": COUNT}],
    }
    (tmp_path / "mock.yaml").write_text(yaml.safe_dump(recipe))
    run = run_on_cluster("mock.yaml", path=[tool("dynamo") / "bin"])

    row = load_results(run).iloc[0]
    assert (row.status, row.completed, row.topology, row.simulated) == ("ok", 96, f"1p{decode}d", True)
    assert {"etcd", "nats", "nginx", "frontend-1"} <= json.loads((run / "points/mock/state.json").read_text())[
        "steps"
    ].keys()
    served = re.findall(
        r"^dynamo_component_requests_total.* (\d+)$", (run / "points/mock/logs/custom.log").read_text(), re.M
    )
    assert len(served) == decode
    assert all(map(int, served))

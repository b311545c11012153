"""Seconds from a ready deployment to AgentX's first request: `type: agentx`, against its client started by a command.

Both run the real client against Dynamo's mocker. Ours has 45 s of model loading to prepare in. The client is
already installed for both, and neither has prepared data.
It needs `make .tools/agentx .tools/dynamo .tools/tokenizer`, and etcd.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
SRTSLURM = Path(sys.executable).with_name("srtslurm")
LOAD_S = 45
MOST_SHARE = 0.25
FLAGS = {"workers-max": 1, "record-processors": 1}
COMMAND = (
    "env -u HF_HUB_OFFLINE AIPERF_DATASET_MMAP_CACHE_DIR={folder}/cold {tools}/agentx/bin/agentx profile"
    " --url http://127.0.0.1:$SRT_FRONTEND_PORT --model {folder}/model --tokenizer {folder}/model --concurrency 2"
    " --input-file {folder}/traces --custom-dataset-type weka_trace --unsafe-override --benchmark-duration 5"
    " --warmup-requests-per-lane 1 --ui none --workers-max 1 --record-processors 1"
    " --output-artifact-dir $SRT_LOG_DIR/cold"
)


def write_inputs(folder: Path) -> None:
    """Eight sessions of 30 calls, which grow from 32,000 to 61,000 tokens."""
    model = shutil.copytree(TOOLS / "tokenizer", folder / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    (folder / "traces").mkdir()
    for number in range(8):
        sizes = enumerate(range(500, 980, 16))
        calls = [
            {"type": "n", "t": t, "model": "m", "in": 64 * n, "out": 16, "hash_ids": [*range(n)]} for t, n in sizes
        ]
        trace = {"id": f"t{number}", "models": ["m"], "block_size": 64, "hash_id_scope": "local", "requests": calls}
        (folder / f"traces/{number}.json").write_text(json.dumps(trace))
    (folder / "srtslurm.yaml").write_text("container_runtime: none\n")
    (folder / "bin").mkdir()
    (folder / "bin/agentx").symlink_to(TOOLS / "agentx/bin/agentx")


def delay_s(folder: Path, benchmark: dict, load_s: float) -> float:
    name = benchmark["type"]
    recipe = {
        "schema": 2,
        "name": name,
        "model": {"path": str(folder / "model")},
        "topology": "1a",
        "engine": {"type": "mocker", "startup_time": load_s},
        "benchmark": benchmark,
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    path = os.pathsep.join([str(TOOLS / "dynamo/bin"), str(folder / "bin"), os.environ["PATH"], "/usr/sbin"])
    env = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    argv = [SRTSLURM, "submit", "recipe.yaml", "--local", "--wait", "--output", name]
    try:
        done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    finally:
        subprocess.run([SRTSLURM, "cancel", name], cwd=folder, env=env, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr)
    point = folder / name / "points" / name
    ready = json.loads((point / "state.json").read_text())["steps"]["agg-0"]["ready"]
    calls = next(point.rglob("profile_export.jsonl")).read_text().splitlines()
    return min(json.loads(line)["metadata"]["request_start_ns"] for line in calls) / 1e9 - ready


def main() -> int:
    if missing := [name for name in ("agentx", "dynamo", "tokenizer") if not (TOOLS / name).exists()]:
        print(f"skipped: run `make {' '.join(f'.tools/{name}' for name in missing)}` first")
        return 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        settings = {"concurrencies": 2, "duration_s": 5, "warmup_calls": 1, "agentx_args": FLAGS}
        ours = delay_s(folder, {"type": "agentx", "traces": str(folder / "traces"), **settings}, LOAD_S)
        cold = delay_s(folder, {"type": "custom", "command": COMMAND.format(folder=folder, tools=TOOLS)}, 0)
    print(f"ready to first request: {ours:.2f} s, against {cold:.2f} s for the client started cold ({ours / cold:.0%})")
    return int(ours > MOST_SHARE * cold)


if __name__ == "__main__":
    sys.exit(main())
